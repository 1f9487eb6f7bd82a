// Grains' outputs travel as bytes: for each grain its count of tensors, and for each tensor its
// dtype, rank, shape and elements.

#include <cstring>

#include "lockstep/runtime/grain_runner.hpp"

namespace lockstep {
namespace {

void put_number(std::string& message, int64_t number) {
  message.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void take_bytes(std::string_view& message, void* to, size_t count) {
  std::memcpy(to, message.data(), count);
  message.remove_prefix(count);
}

int64_t take_number(std::string_view& message) {
  int64_t number = 0;
  take_bytes(message, &number, sizeof number);
  return number;
}

Tensor take_tensor(std::string_view& message) {
  const auto type = static_cast<DType>(take_number(message));
  Shape shape(take_number(message));
  for (int64_t& extent : shape) {
    extent = take_number(message);
  }
  Tensor tensor = Tensor::zeros(type, shape);
  take_bytes(message, tensor.bytes.data(), tensor.bytes.size());
  return tensor;
}

}  // namespace

GrainOutputs gather_outputs(World& world, const GrainOutputs& own) {
  std::string sent;
  for (const std::vector<Tensor>& tensors : own) {
    put_number(sent, std::ssize(tensors));
    for (const Tensor& tensor : tensors) {
      put_number(sent, static_cast<int64_t>(tensor.dtype));
      put_number(sent, std::ssize(tensor.shape));
      for (const int64_t extent : tensor.shape) {
        put_number(sent, extent);
      }
      sent.append(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
    }
  }
  // Ranks hold consecutive grains, so their order is the batch's.
  GrainOutputs all;
  for (std::string_view message : world.gather(sent)) {
    while (!message.empty()) {
      for (Tensor& tensor : all.emplace_back(take_number(message))) {
        tensor = take_tensor(message);
      }
    }
  }
  return all;
}

}  // namespace lockstep
