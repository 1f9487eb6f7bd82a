#include "backend/cpu/aligned_memory.hpp"

#include <sys/mman.h>

#include <cstring>
#include <new>

namespace lockstep::cpu {
namespace {

constexpr std::align_val_t heap_alignment{alignment_bytes};
constexpr size_t min_mapped_bytes = 1 << 18;
constexpr size_t huge_page_bytes = 1 << 21;

size_t mapped_length(size_t bytes) {
  return (bytes + huge_page_bytes - 1) / huge_page_bytes * huge_page_bytes;
}

// On huge pages, a pass over an arena or over the sums does not miss the TLB every 4 KiB.
void* map_on_huge_pages(size_t bytes) {
  const size_t length = mapped_length(bytes);
  void* mapping = mmap(nullptr, length + huge_page_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) {
    throw std::bad_alloc();
  }
  const size_t skipped = -reinterpret_cast<uintptr_t>(mapping) % huge_page_bytes;
  std::byte* start = static_cast<std::byte*>(mapping) + skipped;
  if (skipped > 0) {
    munmap(mapping, skipped);
  }
  munmap(start + length, huge_page_bytes - skipped);
  // Only a hint. A last, partly used page stays small, or each block would waste up to 2 MiB.
  const size_t whole = bytes - bytes % huge_page_bytes;
  madvise(start, whole, MADV_HUGEPAGE);
  madvise(start + whole, length - whole, MADV_NOHUGEPAGE);
  return start;
}

}  // namespace

std::unique_ptr<void, FreeAligned> allocate_zeroed(size_t bytes) {
  if (bytes >= min_mapped_bytes) {
    return {map_on_huge_pages(bytes), {bytes}};
  }
  return {std::memset(::operator new(bytes, heap_alignment), 0, bytes), {bytes}};
}

void FreeAligned::operator()(void* memory) const {
  if (bytes >= min_mapped_bytes) {
    munmap(memory, mapped_length(bytes));
  } else {
    ::operator delete(memory, heap_alignment);
  }
}

}  // namespace lockstep::cpu
