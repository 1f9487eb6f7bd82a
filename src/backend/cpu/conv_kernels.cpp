// The choice among the methods of convolution, and the simplest of them.

#include "backend/cpu/conv.hpp"
#include "backend/cpu/gemm.hpp"

namespace lockstep::cpu {
namespace {

// With a window of one pixel, each pass is one matrix product over all pixels of the grain.
bool is_pointwise(const ConvSizes& sizes) {
  return Conv{sizes.window, sizes.groups}.is_pointwise();
}

// output {pixels, n} = input {pixels, k} times the weights
Kernel times_weights(const ConvSizes& /*sizes*/, bool forward, const Instruction& instruction,
                     PackedWeights& packed) {
  const Operand& input = instruction.inputs[0];
  const Operand& output = instruction.outputs[0];
  const int64_t k = input.shape[1];
  const int64_t n = output.shape[1];
  const auto pack = [=](const float* weights, float* copy, int /*part*/) {
    pack_panels(forward ? Matrix{weights, 1, k} : Matrix{weights, n}, k, n, copy);
  };
  const auto weights = packed.add(instruction.inputs[1], forward ? "transposed" : "panels",
                                  packed_floats(k, n), pack);
  const auto run = [=, &input, &output](const Context& ctx) {
    multiply(ctx, {input.size() / k, n, k, ctx.at(output), n}, {ctx.at(input), k},
             packed_panels(weights.find(ctx), k));
  };
  return {run, weights.scratch_bytes, multiply_scratch_bytes};
}

Kernel pointwise_weight_grad(const ConvSizes& sizes, const Instruction& instruction) {
  const auto run = [=, &instruction](const Context& ctx) {
    const Matrix x = {ctx.at(instruction.inputs[0]), sizes.x.channels};
    const Matrix dy = {ctx.at(instruction.inputs[1]), sizes.y.channels};
    multiply(ctx,
             {sizes.y.channels, sizes.x.channels, sizes.x.samples * sizes.x.pixels(),
              ctx.at(instruction.outputs[0]), sizes.x.channels},
             dy.transposed(), x);
  };
  return {run, 0, multiply_scratch_bytes};
}

const ConvMethod pointwise_conv = {is_pointwise, times_weights, pointwise_weight_grad};

ConvSizes conv_sizes(const Conv& op, const Operand& x, const Operand& y) {
  return {op.window, op.groups, MapSizes(x.shape), MapSizes(y.shape)};
}

const ConvMethod& method_for(const ConvSizes& sizes) {
  for (const ConvMethod* method :
       {&pointwise_conv, &depthwise3_conv, &depthwise_conv, &winograd_conv}) {
    if (method->suits(sizes)) {
      return *method;
    }
  }
  return patch_conv;
}

}  // namespace

Kernel make_kernel(const Conv& op, const Instruction& instruction, PackedWeights& packed) {
  const ConvSizes sizes = conv_sizes(op, instruction.inputs[0], instruction.outputs[0]);
  return method_for(sizes).apply_weights(sizes, true, instruction, packed);
}

Kernel make_kernel(const ConvInputGrad& op, const Instruction& instruction, PackedWeights& packed) {
  const ConvSizes sizes = conv_sizes(op.conv, instruction.outputs[0], instruction.inputs[0]);
  return method_for(sizes).apply_weights(sizes, false, instruction, packed);
}

template <>
Kernel make_kernel(const ConvWeightGrad& op, const Instruction& instruction) {
  const ConvSizes sizes = conv_sizes(op.conv, instruction.inputs[0], instruction.inputs[1]);
  return method_for(sizes).weight_grad(sizes, instruction);
}

}  // namespace lockstep::cpu
