#include "lockstep/formats/lazy_tensor.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"

namespace lockstep {

void LazyTensor::for_each_piece(
    const std::function<void(std::span<const std::byte>)>& visit) const {
  constexpr int64_t piece_bytes = 4 << 20;
  std::vector<std::byte> piece;
  for (int64_t first = 0; first < bytes(); first += piece_bytes) {
    piece.resize(std::min(piece_bytes, bytes() - first));
    read(first, piece);
    visit(piece);
  }
}

Tensor LazyTensor::load() const {
  Tensor tensor = Tensor::zeros(dtype, shape);
  if (!tensor.bytes.empty()) {
    read(0, tensor.bytes);
  }
  return tensor;
}

LazyTensor lazy(const TensorView& view) {
  const auto read = [bytes = view.bytes](int64_t first, std::span<std::byte> out) {
    std::ranges::copy(bytes.subspan(first, out.size()), out.begin());
  };
  LazyTensor tensor = {view.name, view.dtype, view.shape, read};
  if (std::ssize(view.bytes) != tensor.bytes()) {
    fail("tensor '{}' of shape {} cannot have {} bytes", view.name, shape_text(view.shape),
         view.bytes.size());
  }
  return tensor;
}

}  // namespace lockstep
