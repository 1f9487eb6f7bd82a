#include "lockstep/compiler/schedule.hpp"

namespace lockstep {

std::vector<int> accumulated_parameters(const Instruction& instruction) {
  std::vector<int> parameters;
  const auto note = [&](const Op& op) {
    if (const auto* add = std::get_if<AddGradient>(&op)) {
      parameters.push_back(add->parameter);
    }
  };
  note(instruction.op);
  for (const Epilogue& epilogue : instruction.epilogues) {
    note(epilogue.op);
  }
  return parameters;
}

std::vector<float> to_floats(const TensorType& operand, const std::byte* storage) {
  std::vector<float> values(operand.size());
  const bool is_dense = operand.is_dense(operand.format());
  visit_dtype(operand.dtype, [&]<class Stored>() {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t index =
          is_dense ? i : operand.first + strided_index(operand.shape, operand.strides, i);
      values[i] = static_cast<float>(reinterpret_cast<const Stored*>(storage)[index]);
    }
  });
  return values;
}

}  // namespace lockstep
