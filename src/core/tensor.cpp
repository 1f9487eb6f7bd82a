#include "lockstep/core/tensor.hpp"

#include <fmt/ranges.h>

#include <functional>
#include <numeric>
#include <utility>

namespace lockstep {
namespace {

struct Description {
  const char* name;
  int64_t bytes;
};

// In the order of DType.
constexpr Description descriptions[] = {
    {"bool", 1},     {"uint8", 1},   {"uint16", 2}, {"uint32", 4}, {"uint64", 8},
    {"int8", 1},     {"int16", 2},   {"int32", 4},  {"int64", 8},  {"float16", 2},
    {"bfloat16", 2}, {"float32", 4}, {"float64", 8}};

}  // namespace

int64_t byte_size(DType dtype) {
  return descriptions[static_cast<int>(dtype)].bytes;
}

std::string dtype_name(DType dtype) {
  return descriptions[static_cast<int>(dtype)].name;
}

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::string shape_text(const Shape& shape) {
  return shape.empty() ? "scalar" : fmt::format("{}", fmt::join(shape, "x"));
}

Shape batched(int64_t count, const Shape& sample) {
  Shape shape = sample;
  shape.insert(shape.begin(), count);
  return shape;
}

Tensor Tensor::zeros(DType dtype, Shape shape) {
  const int64_t size = element_count(shape) * byte_size(dtype);
  return {dtype, std::move(shape), std::vector<std::byte>(size)};
}

std::vector<TensorView> views_of(const std::vector<NamedTensor>& tensors) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const NamedTensor& tensor : tensors) {
    views.push_back(tensor.view());
  }
  return views;
}

}  // namespace lockstep
