// Attention by cuDNN's fused kernels, which read and write the operands where they lie. Both this
// path and the plain one save and take the op's own normalisers, so each pass chooses for itself.

#include <algorithm>
#include <array>

#include "backend/cuda/attention.hpp"
#include "backend/cuda/attention_operands.hpp"
#include "backend/cuda/copies.hpp"
#include "lockstep/core/format.hpp"

namespace lockstep::cuda {
namespace {

// The inputs of an AttentionGrad before those of its attention: dy, y and the normalisers.
constexpr size_t gradient_inputs = 3;

AttentionProblem attention_problem(const Attention& op, bool backward, const Setup& setup) {
  const auto inputs = std::span(setup.instruction.inputs).subspan(backward ? gradient_inputs : 0);
  const auto sources = inputs.first(op.sources());
  const auto is_like_q = [&](const Operand& source) { return source.dtype == sources[0].dtype; };
  const Shape& y = backward ? setup.in(0).shape : setup.out(0).shape;
  return {.backward = backward,
          .dtype = std::ranges::all_of(sources, is_like_q) ? sources[0].dtype : DType::f32,
          .samples = y[0],
          .heads = op.heads,
          .key_heads = op.heads / op.group,
          .queries = y[1],
          .keys = sources.back().shape[1],
          .depth = y[2] / op.heads,
          .scale = op.scale,
          .causal = op.causal,
          .packed = op.packed,
          .dropout = op.dropout,
          .bias_shape = inputs.size() > sources.size() ? inputs.back().shape : Shape{}};
}

// What cuDNN is not asked to plan; null if there is no such reason.
const char* unfusable_attention(const AttentionProblem& problem) {
  if (!is_half(problem.dtype)) {
    return "fused attention needs --precision bf16 or fp16";
  }
  if (problem.depth % 8 != 0 || problem.depth > 256) {
    return "fused attention needs heads whose depth is a multiple of 8, up to 256";
  }
  if (problem.queries == 1 || problem.keys == 1) {
    return "fused attention needs sequences of more than one token";
  }
  if (!problem.bias_shape.empty() && problem.bias_shape[3] != problem.keys) {
    return "fused attention needs a bias that has a value for each key";
  }
  return nullptr;
}

// Records the choice, and returns null for the plain path.
std::shared_ptr<const CudnnPlan> choose_attention_plan(const AttentionProblem& problem,
                                                       Setup& setup) {
  const auto plain = [&](const char* reason) {
    setup.plans.push_back({problem.text(), "plain", reason});
    return nullptr;
  };
  if (!setup.paths.attention) {
    return plain("");
  }
  if (const char* reason = unfusable_attention(problem)) {
    return plain(reason);
  }
  std::shared_ptr<const CudnnPlan> plan = setup.planner.plan(problem, setup.cudnn);
  if (!plan) {
    return plain("cuDNN has no repeatable engine for this kind of attention");
  }
  // Both grow with the number of scores, whereas the plain path takes a few heads at a time.
  constexpr int64_t max_scratch_bytes = int64_t{4} << 30;
  const std::optional<CudnnTensor> mask = problem.tensor(AttentionProblem::kept);
  const int64_t mask_bytes = mask ? element_count(mask->shape) * byte_size(mask->dtype) : 0;
  if (plan->workspace_bytes() + mask_bytes > max_scratch_bytes) {
    return plain("fused attention would need over 4 GiB for one grain; lower --grain");
  }
  setup.plans.push_back(
      {problem.text(), fmt::format("{}, workspace {}", plan->engine(), plan->workspace_bytes())});
  return plan;
}

class FusedAttention {
 public:
  FusedAttention(const Attention& op, AttentionProblem problem,
                 std::shared_ptr<const CudnnPlan> plan, Setup& setup)
      : problem_(std::move(problem)),
        dropout_key_(op.dropout_key),
        plan_(std::move(plan)),
        workspace_(setup.scratch_for<std::byte>(plan_->workspace_bytes())) {
    const auto bind = [&](Role role, const Operand& operand) {
      return Bound{role, {operand, problem_.tensor(role)->dtype, MemoryFormat::row_major, setup}};
    };
    const size_t first = problem_.backward ? gradient_inputs : 0;
    for (int i = 0; i < op.sources(); ++i) {
      inputs_.push_back(bind(Role(q + i), setup.in(first + i)));
      if (problem_.backward) {
        outputs_.push_back(bind(Role(dq + i), setup.out(i)));
      }
    }
    if (problem_.backward) {
      inputs_.push_back(bind(dy, setup.in(0)));
      inputs_.push_back(bind(y, setup.in(1)));
    } else {
      outputs_.push_back(bind(y, setup.out(0)));
    }
    if (!problem_.bias_shape.empty()) {
      inputs_.push_back(bind(bias, setup.instruction.inputs.back()));
    }
    for (const Role role : {shift, kept, largest, sum, log_sum}) {
      if (const std::optional<CudnnTensor> tensor = problem_.tensor(role)) {
        scratch_.emplace_back(role, setup.scratch(tensor->shape, tensor->dtype));
      }
    }
  }

  void operator()(const Context& ctx) const {
    const Arrays arrays = fetch(ctx);
    if (!problem_.bias_shape.empty()) {
      find_shifts(ctx, problem_, arrays[bias], arrays[shift]);
    }
    if (problem_.dropout > 0) {
      draw_kept(ctx, problem_, dropout_key_, arrays[kept]);
    }
    if (problem_.backward) {
      find_log_sums(ctx, problem_, arrays[shift], ctx.in(2), arrays[log_sum]);
    }
    plan_->execute(ctx.cudnn, addresses(arrays), ctx.array(workspace_).data);
    if (!problem_.backward) {
      join_normalisers(ctx, problem_, arrays[shift], arrays[largest], arrays[sum], ctx.out(1));
    }
    for (const Bound& output : outputs_) {
      output.operand.put_back(ctx);
    }
  }

 private:
  using Role = AttentionProblem::Role;
  using enum AttentionProblem::Role;
  using Arrays = std::array<AnyArray, roles>;

  struct Bound {
    Role role;
    Converted operand;
  };

  Arrays fetch(const Context& ctx) const {
    Arrays arrays;
    for (const Bound& input : inputs_) {
      arrays[input.role] = input.operand.fetch(ctx);
    }
    for (const Bound& output : outputs_) {
      arrays[output.role] = output.operand.array(ctx);
    }
    for (const auto& [role, operand] : scratch_) {
      arrays[role] = ctx.array(operand);
    }
    return arrays;
  }

  std::array<void*, roles> addresses(const Arrays& arrays) const {
    std::array<void*, roles> all = {};
    std::ranges::transform(arrays, all.begin(), &AnyArray::data);
    const int64_t head_bytes = problem_.depth * byte_size(problem_.dtype);
    for (const Role first : {q, dq}) {
      if (problem_.packed && arrays[first].data != nullptr) {
        all[first + 1] = arrays[first].data + problem_.heads * head_bytes;
        all[first + 2] = arrays[first].data + (problem_.heads + problem_.key_heads) * head_bytes;
      }
    }
    return all;
  }

  AttentionProblem problem_;
  uint64_t dropout_key_;
  std::shared_ptr<const CudnnPlan> plan_;
  Operand workspace_;
  std::vector<Bound> inputs_;
  std::vector<Bound> outputs_;
  std::vector<std::pair<Role, Operand>> scratch_;
};

}  // namespace

template <>
Kernel make_kernel(const Attention& op, Setup& setup) {
  const AttentionProblem problem = attention_problem(op, false, setup);
  const auto plan = choose_attention_plan(problem, setup);
  return plan ? Kernel{FusedAttention(op, problem, plan, setup), true} : plain_attention(op, setup);
}

template <>
Kernel make_kernel(const AttentionGrad& op, Setup& setup) {
  const AttentionProblem problem = attention_problem(op.attention, true, setup);
  const auto plan = choose_attention_plan(problem, setup);
  return plan ? Kernel{FusedAttention(op.attention, problem, plan, setup), true}
              : plain_attention_grad(op, setup);
}

}  // namespace lockstep::cuda
