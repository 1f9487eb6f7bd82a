#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "lockstep/graph/model_spec.hpp"

namespace lockstep::cpu {

struct FreeAligned {
  size_t bytes;
  void operator()(void* memory) const;
};

// A large block takes no memory until it is touched, and then lies near the core that touched it.
std::unique_ptr<void, FreeAligned> allocate_zeroed(size_t bytes);

// A zeroed array that starts on a multiple of alignment_bytes.
template <class T>
class AlignedArray {
 public:
  AlignedArray() = default;

  explicit AlignedArray(int64_t size) : items_(allocate_zeroed(size * sizeof(T))), size_(size) {}

  T* data() const { return static_cast<T*>(items_.get()); }
  int64_t size() const { return size_; }
  std::span<T> span() const { return {data(), static_cast<size_t>(size_)}; }

 private:
  std::unique_ptr<void, FreeAligned> items_;
  int64_t size_ = 0;
};

}  // namespace lockstep::cpu
