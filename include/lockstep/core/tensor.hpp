#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "lockstep/core/dtype.hpp"
#include "lockstep/core/shape.hpp"

namespace lockstep {

// A dense row-major array in host memory.
struct Tensor {
  DType dtype = DType::f32;
  Shape shape;
  std::vector<std::byte> bytes;

  static Tensor zeros(DType dtype, Shape shape);

  template <class T>
  std::span<T> as() {
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  template <class T>
  std::span<const T> as() const {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
};

// A named dense row-major array in memory that someone else owns.
struct TensorView {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;
  std::span<const std::byte> bytes;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;

  TensorView view() const { return {name, tensor.dtype, tensor.shape, tensor.bytes}; }
};

std::vector<TensorView> views_of(const std::vector<NamedTensor>& tensors);

}  // namespace lockstep
