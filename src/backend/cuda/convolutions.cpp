// Convolutions by cuDNN, by cuBLAS where they are one matrix product, or by the plain kernels.
//
// Channels are not padded here. cuDNN pads an image of 3 channels to 8 in its workspace, and then
// takes the same tensor-core engine as for 8.

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/cudnn_plan.hpp"
#include "backend/cuda/plain_convolution.hpp"
#include "backend/cuda/products.hpp"
#include "lockstep/core/format.hpp"

namespace lockstep::cuda {
namespace {

// A convolution relates three arrays, and each of its passes computes one from the other two.
using ConvRole = ConvProblem::Role;
using ConvOperands = std::array<Operand, 3>;  // by ConvRole
using ConvArrays = std::array<AnyArray, 3>;

// cuDNN takes all three arrays in one dtype. A filter's gradient may be rounded like its factors.
// Any other fp32 result has to be exact, and factors of two dtypes have only fp32 in common.
DType cudnn_dtype(ConvRole result, const Setup& setup) {
  const bool may_round = result == ConvProblem::filter || is_half(setup.out(0).dtype);
  return may_round && setup.in(0).dtype == setup.in(1).dtype ? setup.in(0).dtype : DType::f32;
}

// The operands channels-last, in `dtype` or else in their own.
class ChannelsLast {
 public:
  ChannelsLast(const ConvOperands& operands, ConvRole result, std::optional<DType> dtype,
               Setup& setup)
      : result_(result) {
    for (const Operand& operand : operands) {
      converted_.emplace_back(operand, dtype.value_or(operand.dtype), MemoryFormat::channels_last,
                              setup);
    }
  }

  ConvArrays fetch(const Context& ctx) const {
    ConvArrays arrays;
    for (size_t role = 0; role < arrays.size(); ++role) {
      arrays[role] = role == result_ ? converted_[role].array(ctx) : converted_[role].fetch(ctx);
    }
    return arrays;
  }

  void put_back(const Context& ctx) const { converted_[result_].put_back(ctx); }

 private:
  size_t result_;
  std::vector<Converted> converted_;
};

Kernel cudnn_convolution(const ConvProblem& problem, const std::shared_ptr<const CudnnPlan>& plan,
                         const ConvOperands& operands, Setup& setup) {
  const ChannelsLast converted(operands, problem.result, problem.dtype, setup);
  const Operand workspace = setup.scratch_for<std::byte>(plan->workspace_bytes());
  const auto enqueue = [=](const Context& ctx) {
    const auto [image, filter, features] = converted.fetch(ctx);
    const std::array<void*, 3> pointers = {image.data, filter.data, features.data};
    plan->execute(ctx.cudnn, pointers, ctx.array(workspace).data);
    converted.put_back(ctx);
  };
  return {enqueue, true};
}

Kernel plain_convolution(const ConvProblem& problem, const ConvOperands& operands, Setup& setup) {
  const ChannelsLast converted(operands, problem.result, std::nullopt, setup);
  const PlainConvolution convolution(problem, setup);
  return {[=](const Context& ctx) {
    const auto [image, filter, features] = converted.fetch(ctx);
    convolution.enqueue(ctx, image, filter, features);
    converted.put_back(ctx);
  }};
}

// As matrices: image {pixels, channels}, filter {filters, channels}, features {pixels, filters}.
Kernel pointwise_convolution(ConvRole result, const ConvOperands& operands, Setup& setup) {
  const auto& [image, filter, features] = operands;
  const int64_t filters = filter.shape[0];
  const int64_t channels = filter.shape[1];
  const int64_t pixels = image.size() / channels;
  if (result == ConvProblem::features) {
    return product_kernel({{false, true}, 1, pixels, channels, filters}, image, filter, setup);
  }
  if (result == ConvProblem::image) {
    return product_kernel({{}, 1, pixels, filters, channels}, features, filter, setup);
  }
  return product_kernel({{true, false}, 1, filters, pixels, channels}, features, image, setup);
}

Kernel convolution_kernel(const Conv& conv, ConvRole result, const ConvOperands& operands,
                          Setup& setup) {
  if (conv.is_pointwise()) {
    return pointwise_convolution(result, operands, setup);
  }
  const auto& [image, filter, features] = operands;
  ConvProblem problem = {.result = result, .conv = conv, .dtype = cudnn_dtype(result, setup)};
  problem.tf32 = setup.tf32 && problem.dtype == DType::f32;
  problem.shapes[ConvProblem::image] = image.shape;
  problem.shapes[ConvProblem::filter] = filter.shape;
  problem.shapes[ConvProblem::features] = features.shape;
  if (!setup.paths.convolutions) {
    return plain_convolution(problem, operands, setup);
  }
  const std::shared_ptr<const CudnnPlan> plan = setup.planner.plan(problem, setup.cudnn);
  if (plan == nullptr) {
    setup.plans.push_back({problem.text(), "plain",
                           "cuDNN has no engine that repeats its bits for some convolutions, so "
                           "they run on the slower plain kernels"});
    return plain_convolution(problem, operands, setup);
  }
  setup.plans.push_back(
      {problem.text(), fmt::format("{}, workspace {}", plan->engine(), plan->workspace_bytes())});
  return cudnn_convolution(problem, plan, operands, setup);
}

}  // namespace

template <>
Kernel make_kernel(const Conv& op, Setup& setup) {
  return convolution_kernel(op, ConvProblem::features, {setup.in(0), setup.in(1), setup.out(0)},
                            setup);
}

template <>
Kernel make_kernel(const ConvInputGrad& op, Setup& setup) {
  return convolution_kernel(op.conv, ConvProblem::image, {setup.out(0), setup.in(1), setup.in(0)},
                            setup);
}

template <>
Kernel make_kernel(const ConvWeightGrad& op, Setup& setup) {
  return convolution_kernel(op.conv, ConvProblem::filter, {setup.in(0), setup.out(0), setup.in(1)},
                            setup);
}

}  // namespace lockstep::cuda
