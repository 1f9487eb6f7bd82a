// Device and pinned memory. An allocation starts as NaNs and lies between two guard pages, as close
// to the second as its alignment allows; the bytes left over are checked after all work.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "cuda_double/double.hpp"
#include "lockstep/core/shape.hpp"

namespace cuda_double {
namespace {

using lockstep::round_up;

constexpr int64_t alignment = 256;
constexpr char fill = -1;
constexpr int64_t max_filled = 1 << 20;  // from each end: every touched page slows mprotect down
const int64_t page = sysconf(_SC_PAGESIZE);

struct Allocation {
  Memory kind;
  char* start;
  int64_t bytes;

  char* end() const { return start + bytes; }
  char* upper_guard() const { return start + round_up(bytes, alignment); }
  int64_t usable_bytes() const { return round_up(bytes, page); }
  char* first_page() const { return upper_guard() - usable_bytes(); }
  char* lower_guard() const { return first_page() - page; }
  void protect(int access) const { mprotect(first_page(), usable_bytes(), access); }
};

std::map<const void*, Allocation> allocations;  // by lower guard
int64_t device_bytes = 0;
bool device_is_running = false;

// Guard pages count as part of the allocation.
const Allocation* allocation_around(const void* address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) {
    return nullptr;
  }
  const Allocation& found = (--after)->second;
  return address < found.upper_guard() + page ? &found : nullptr;
}

void explain_signal(int signal, siginfo_t* info, void* /*context*/) {
  const bool ours = allocation_around(info->si_addr) != nullptr;
  if (device_is_running) {
    require(signal == SIGSEGV, "a kernel made a misaligned access or left an array");
    require(!ours, "a kernel ran over the edge of an allocation");
    end_with_fault("a kernel touched an address that is not device memory");
  }
  require(!ours, "the host touched device memory");
  std::signal(signal, SIG_DFL);
}

void watch_signals() {
  struct sigaction action = {};
  action.sa_sigaction = explain_signal;
  action.sa_flags = SA_SIGINFO;
  for (const int signal : {SIGSEGV, SIGILL, SIGTRAP}) {
    sigaction(signal, &action, nullptr);
  }
}

cudaError_t allocate(Memory kind, void** pointer, int64_t bytes) {
  const auto held = lock();
  current_gpu();
  require_no_capture("an allocation");
  require(bytes > 0, "an allocation of no bytes gives a null pointer");
  if (kind == Memory::device && device_bytes + bytes > gpu_capacity()) {
    return cudaErrorMemoryAllocation;
  }
  watch_signals();
  const int64_t usable = round_up(bytes, page);
  void* mapping = mmap(nullptr, usable + 2 * page, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapping != MAP_FAILED, "the host has no room for {} bytes", bytes);
  char* start = static_cast<char*>(mapping) + page + usable - round_up(bytes, alignment);
  const Allocation allocation = {kind, start, bytes};
  allocation.protect(PROT_READ | PROT_WRITE);
  const int64_t filled = std::min(usable, only_counts() ? page : max_filled);
  std::memset(allocation.first_page(), fill, filled);
  std::memset(allocation.upper_guard() - filled, fill, filled);
  if (kind == Memory::device) {
    allocation.protect(PROT_NONE);
    device_bytes += bytes;
  }
  allocations.emplace(mapping, allocation);
  ++counters().allocations;
  *pointer = start;
  return cudaSuccess;
}

// A real runtime may wait for the GPU first. This one does not, and never uses the addresses again,
// so work that is still queued finds its memory gone.
cudaError_t release(Memory kind, void* pointer) {
  const auto held = lock();
  require_no_capture("freeing memory");
  require_no_hang("freeing memory");
  const Allocation* found = allocation_around(pointer);
  require(found != nullptr && found->start == pointer && found->kind == kind,
          "freeing a pointer that the matching call did not allocate");
  device_bytes -= kind == Memory::device ? found->bytes : 0;
  char* mapping = found->lower_guard();
  found->protect(PROT_NONE);
  madvise(found->first_page(), found->usable_bytes(), MADV_DONTNEED);
  allocations.erase(mapping);
  return cudaSuccess;
}

bool is_mapped(uintptr_t address) {
  unsigned char resident = 0;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return mincore(reinterpret_cast<void*>(address / page * page), 1, &resident) == 0;
}

}  // namespace

Memory memory_kind(const void* start, int64_t bytes, std::string_view user) {
  const Allocation* found = allocation_around(start);
  if (found == nullptr) {
    return Memory::pageable;
  }
  const int64_t offset = static_cast<const char*>(start) - found->start;
  require(offset >= 0 && offset + bytes <= found->bytes,
          "{} covers bytes {} to {} of an allocation of {}", user, offset, offset + bytes,
          found->bytes);
  return found->kind;
}

void require_device_memory(const void* start, int64_t bytes, std::string_view user) {
  require(memory_kind(start, bytes, user) == Memory::device, "{} is not in device memory", user);
}

// Pointers hide in structs, so every word that is the address of host memory counts as one.
void require_no_host_pointer(const void* argument, size_t bytes) {
  for (size_t offset = 0; offset + sizeof(void*) <= bytes; offset += sizeof(void*)) {
    const void* word = nullptr;
    std::memcpy(&word, static_cast<const char*>(argument) + offset, sizeof word);
    const auto address = reinterpret_cast<uintptr_t>(word);
    require(address >> 32 == 0 || allocation_around(word) != nullptr || !is_mapped(address),
            "a kernel was given a host pointer");
  }
}

int64_t array_bytes_in(const void* argument, size_t bytes) {
  struct {
    const char* start;
    int64_t bytes;
  } array = {};
  int64_t sum = 0;
  for (size_t offset = 0; offset + sizeof array <= bytes; offset += sizeof(void*)) {
    std::memcpy(&array, static_cast<const char*>(argument) + offset, sizeof array);
    const Allocation* found = allocation_around(array.start);
    if (found != nullptr && array.bytes > 0 && array.bytes <= found->end() - array.start) {
      sum += array.bytes;
    }
  }
  return sum;
}

void open_device_memory(bool open) {
  if (std::exchange(device_is_running, open) == open) {
    return;
  }
  for (const auto& [mapping, allocation] : allocations) {
    if (allocation.kind == Memory::device) {
      allocation.protect(open ? PROT_READ | PROT_WRITE : PROT_NONE);
    }
  }
}

void require_intact_guards(std::string_view culprit) {
  static const std::vector<char> untouched(alignment, fill);
  for (const auto& [mapping, allocation] : allocations) {
    char* before = std::max(allocation.first_page(), allocation.start - alignment);
    require(std::equal(allocation.end(), allocation.upper_guard(), untouched.data()) &&
                std::equal(before, allocation.start, untouched.data()),
            "{} ran over the edge of an allocation of {} bytes", culprit, allocation.bytes);
  }
}

}  // namespace cuda_double

using namespace cuda_double;

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return allocate(Memory::device, devPtr, size);
}

cudaError_t cudaMallocHost(void** ptr, size_t size) {
  return allocate(Memory::pinned, ptr, size);
}

cudaError_t cudaFree(void* devPtr) {
  return release(Memory::device, devPtr);
}

cudaError_t cudaFreeHost(void* ptr) {
  return release(Memory::pinned, ptr);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto held = lock();
  current_gpu();
  *total = gpu_capacity();
  *free = gpu_capacity() - device_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  const auto held = lock();
  require_device_memory(devPtr, count, "the target of cudaMemsetAsync");
  return enqueue(stream, "cudaMemsetAsync", [=] {
    std::memset(devPtr, value, only_counts() ? 0 : count);
    counters().bytes_on_device += count;
    return true;
  });
}

// A real runtime may or may not make the host wait for a copy with pageable memory. Here it never
// does, so that a program which counts on it gets the wrong bytes.
cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const auto held = lock();
  const Memory target = memory_kind(dst, count, "the target of cudaMemcpyAsync");
  const Memory source = memory_kind(src, count, "the source of cudaMemcpyAsync");
  const bool to_device = target == Memory::device;
  const bool from_device = source == Memory::device;
  require(to_device == (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice) &&
              from_device == (kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice),
          "the direction of cudaMemcpyAsync does not fit its pointers");
  require(!is_capturing(stream) || (target != Memory::pageable && source != Memory::pageable),
          "a copy with pageable memory is illegal during capture");
  return enqueue(stream, "cudaMemcpyAsync", [=] {
    if (only_counts()) {
      std::memset(dst, 0, to_device ? 0 : count);
    } else {
      std::memcpy(dst, src, count);
    }
    counters().bytes_to_device += from_device ? 0 : count;
    counters().bytes_to_host += to_device ? 0 : count;
    return true;
  });
}
