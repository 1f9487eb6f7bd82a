// Matrix products by cuBLASLt, and separate kernels for the epilogues that it lacks.

#include "backend/cuda/products.hpp"

#include <numeric>

#include "backend/cuda/copies.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::cuda {

template <>
Kernel make_kernel(const MatMul& op, Setup& setup);
template <>
Kernel make_kernel(const Elementwise& op, Setup& setup);
template <>
Kernel make_kernel(const Sum& op, Setup& setup);

namespace {

using Fused = MatMul::Fused;

// Records the plan, if there is one.
const CublasPlan* find_product_plan(const ProductProblem& problem, Setup& setup) {
  const CublasPlan* plan = setup.cublas.plan(problem);
  if (plan != nullptr) {
    setup.plans.push_back({problem.text(), plan->text()});
  }
  return plan;
}

const CublasPlan* require_product_plan(const ProductProblem& problem, Setup& setup) {
  const CublasPlan* plan = find_product_plan(problem, setup);
  if (plan == nullptr) {
    fail(
        "cuBLASLt has no algorithm that sums in fp32 for {} in layer {}; CUBLASLT_LOG_LEVEL=4 "
        "shows more",
        problem.text(), setup.instruction.layer);
  }
  return plan;
}

ProductProblem problem_of_operands(const Product& product, const Operand& a, const Operand& b,
                                   const Setup& setup) {
  const DType dtype = common_dtype(a, b);
  return {product, dtype, is_half(setup.out(0).dtype) ? dtype : DType::f32, setup.tf32};
}

// The operands of an epilogue are the MatMul's third input and second output.
Kernel planned_product_kernel(const ProductProblem& problem, const CublasPlan* plan,
                              const Operand& a, const Operand& b, Setup& setup) {
  const Converted first(a, problem.factor_dtype, a.format(), setup);
  const Converted second(b, problem.factor_dtype, b.format(), setup);
  const Converted result(setup.out(0), problem.result_dtype, setup.out(0).format(), setup);
  std::optional<Converted> bias;
  if (problem.has_bias) {
    bias.emplace(setup.in(2), problem.result_dtype, MemoryFormat::row_major, setup);
  }
  const auto enqueue = [=, fused = problem.product.op.fused](const Context& ctx) {
    ProductArrays arrays = {first.fetch(ctx).data, second.fetch(ctx).data, result.array(ctx).data};
    if (bias) {
      arrays.bias = bias->fetch(ctx).data;
    }
    if (fused == Fused::gelu_and_input) {
      arrays.gelu_input = ctx.out(1).data;
    } else if (fused == Fused::gelu_gradient) {
      arrays.gelu_input = ctx.in(2).data;
    } else if (fused == Fused::sums_of_a || fused == Fused::sums_of_b) {
      arrays.bias = ctx.out(1).data;
    }
    plan->enqueue(arrays, ctx.cublas_workspace, ctx.stream);
    result.put_back(ctx);
  };
  return {enqueue, true};
}

// The instructions that a fused MatMul replaced, with their intermediate values in the scratch.
std::vector<Instruction> unfused_instructions(const MatMul& op, bool has_bias, Setup& setup) {
  const Operand& y = setup.out(0);
  const std::string& layer = setup.instruction.layer;
  std::vector<Instruction> steps = {
      {MatMul{op.transpose_a, op.transpose_b}, {setup.in(0), setup.in(1)}, {y}, layer}};
  // Makes `next` write y, and the step before it write `between`.
  const auto append = [&](const Elementwise& next, const Operand& between) {
    steps.back().outputs = {between};
    steps.push_back({next, {between}, {y}, layer});
  };
  if (has_bias) {
    append({Add{}}, setup.scratch(y.shape, y.dtype));
    steps.back().inputs.push_back(setup.in(2));
  }
  if (op.fused == Fused::gelu) {
    append({TanhGelu{}}, setup.scratch(y.shape, y.dtype));
  } else if (op.fused == Fused::gelu_and_input) {
    append({TanhGelu{}}, setup.out(1));
  } else if (op.fused == Fused::gelu_gradient) {
    append({.function = TanhGelu{}, .backward = true}, setup.scratch(y.shape, y.dtype));
    Operand& gelu_input = steps.back().inputs.emplace_back(setup.in(2));
    gelu_input.shape = y.shape;
    gelu_input.strides = y.strides;
  } else if (op.fused != Fused::nothing) {
    steps.push_back(
        {Sum{0, 1}, {setup.in(op.fused == Fused::sums_of_a ? 0 : 1)}, {setup.out(1)}, layer});
  }
  return steps;
}

// A MatMul, an Elementwise or a Sum as a step of another instruction, whose scratch it extends.
Kernel unfused_step_kernel(const Instruction& step, Setup& setup) {
  Setup own = setup.for_instruction(step);
  Kernel kernel;
  if (const auto* product = std::get_if<MatMul>(&step.op)) {
    kernel = make_kernel(*product, own);
  } else if (const auto* sum = std::get_if<Sum>(&step.op)) {
    kernel = make_kernel(*sum, own);
  } else {
    kernel = make_kernel(std::get<Elementwise>(step.op), own);
  }
  setup.end_of_scratch = own.end_of_scratch;
  setup.plans.insert(setup.plans.end(), own.plans.begin(), own.plans.end());
  return {[step, kernel](const Context& ctx) { kernel.enqueue(ctx.for_instruction(step)); }};
}

Kernel unfused_product_kernel(const ProductProblem& problem, Setup& setup) {
  setup.plans.push_back({problem.text(), "separate kernels",
                         "cuBLASLt lacks the epilogue of a matrix product, so a bias, a GELU or "
                         "their gradient runs as a separate kernel"});
  std::vector<Kernel> steps;
  for (const Instruction& step :
       unfused_instructions(problem.product.op, problem.has_bias, setup)) {
    steps.push_back(unfused_step_kernel(step, setup));
  }
  return in_sequence(steps);
}

}  // namespace

Kernel in_sequence(const std::vector<Kernel>& steps) {
  const auto enqueue = [steps](const Context& ctx) {
    for (const Kernel& step : steps) {
      step.enqueue(ctx);
    }
  };
  return {enqueue, true};
}

Kernel block_product_kernel(const Product& product, const Matrices& a, const Matrices& b,
                            const Matrices& result, Setup& setup) {
  // Every operand starts at a multiple of alignment_bytes, on every worker.
  const auto layout = [](const Matrices& blocks) {
    const int64_t first_byte = blocks.first * byte_size(blocks.storage.dtype);
    return MatrixLayout{blocks.row_length, blocks.stride, std::gcd(first_byte, alignment_bytes)};
  };
  ProductProblem problem(product, a.storage.dtype, result.storage.dtype, setup.tf32);
  problem.a = layout(a);
  problem.b = layout(b);
  problem.result = layout(result);
  const auto enqueue = [=, plan = require_product_plan(problem, setup)](const Context& ctx) {
    const auto start = [&](const Matrices& blocks) {
      return ctx.array(blocks.storage).part(blocks.first, 0).data;
    };
    plan->enqueue({start(a), start(b), start(result)}, ctx.cublas_workspace, ctx.stream);
  };
  return {enqueue, true};
}

Kernel product_kernel(const Product& product, const Operand& a, const Operand& b, Setup& setup) {
  const ProductProblem problem = problem_of_operands(product, a, b, setup);
  return planned_product_kernel(problem, require_product_plan(problem, setup), a, b, setup);
}

template <>
Kernel make_kernel(const MatMul& op, Setup& setup) {
  const Operand& a = setup.in(0);
  const Operand& b = setup.in(1);
  const Shape& shape = setup.out(0).shape;
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  const int64_t stack = setup.out(0).size() / (rows * columns);
  const Product product = {op, stack, rows, a.size() / (stack * rows), columns};
  const bool has_bias = setup.instruction.inputs.size() > 2 && op.fused != Fused::gelu_gradient;
  if (!has_bias && op.fused == Fused::nothing) {
    return product_kernel(product, a, b, setup);
  }
  ProductProblem problem = problem_of_operands(product, a, b, setup);
  problem.has_bias = has_bias;
  const CublasPlan* plan = find_product_plan(problem, setup);
  return plan != nullptr ? planned_product_kernel(problem, plan, a, b, setup)
                         : unfused_product_kernel(problem, setup);
}

}  // namespace lockstep::cuda
