#include "lockstep/core/tensor.hpp"

#include <utility>

namespace lockstep {

Tensor Tensor::zeros(DType dtype, Shape shape) {
  const int64_t size = element_count(shape) * byte_size(dtype);
  return {dtype, std::move(shape), std::vector<std::byte>(size)};
}

}  // namespace lockstep
