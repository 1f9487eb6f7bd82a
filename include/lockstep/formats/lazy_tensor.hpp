#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "lockstep/core/tensor.hpp"

namespace lockstep {

// A named dense row-major array that is fetched in pieces: from a file, a device or another rank.
struct LazyTensor {
  // Fills `out` with the bytes from `first` on. Both ends lie between elements.
  using Reader = std::function<void(int64_t first, std::span<std::byte> out)>;

  std::string name;
  DType dtype = DType::f32;
  Shape shape;
  Reader read;

  int64_t bytes() const { return element_count(shape) * byte_size(dtype); }
  // Visits all the bytes in order, a few MiB at a time.
  void for_each_piece(const std::function<void(std::span<const std::byte>)>& visit) const;
  Tensor load() const;
};

// The view's memory must outlive the result.
LazyTensor lazy(const TensorView& view);

}  // namespace lockstep
