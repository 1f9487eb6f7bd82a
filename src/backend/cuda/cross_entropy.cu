// Cross-entropy: the plain kernels, and the classifier, which does the work of both.

#include <cfloat>

#include "backend/cuda/kernel.hpp"
#include "backend/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

// What the logits are compared with. Columns from `classes` on are padding.
struct Targets {
  Array<int32_t> labels;
  int32_t classes;
  float smoothing;
};

struct LossOutputs {
  AnyArray loss;
  AnyArray correct;
  AnyArray counted;
  AnyArray plain_loss;
  AnyArray normaliser;
};

// A row's reductions.
struct LogitSummary {
  Peak peak;
  float sum;   // of exp(logit - peak)
  float mean;  // of logit - peak; used only with smoothing
};

__device__ void write_loss(const Row& row, const LogitSummary& summary, const AnyArray& logits,
                           const Targets& targets, const LossOutputs& outputs) {
  const int32_t label = targets.labels[row.index];
  const bool counts = label >= 0;
  const bool is_class = counts && label < targets.classes;
  const float own = is_class ? load_one(logits, row.start + label) - summary.peak.value : NAN;
  const float spread = targets.smoothing > 0 ? targets.smoothing * summary.mean : 0;
  const float log_sum = logf(summary.sum);
  const float loss = log_sum - (1 - targets.smoothing) * own - spread;
  store_one(outputs.loss, row.index, counts ? loss : 0.0F);
  store_one(outputs.correct, row.index, summary.peak.index == label ? 1.0F : 0.0F);
  store_one(outputs.counted, row.index, counts ? 1.0F : 0.0F);
  store_one(outputs.plain_loss, row.index, counts ? log_sum - own : 0.0F);
  store<2>(outputs.normaliser, 2 * row.index, {{summary.peak.value, summary.sum}});
}

// Turns one row's logits into their gradients.
struct LogitGradient {
  int32_t label;
  int32_t end;  // of the columns that get a gradient
  float dloss;
  float largest;
  float inverse_sum;
  float floor;
  float label_target;

  __device__ LogitGradient(const Row& row, const Targets& targets, float loss_gradient,
                           const Normaliser& normaliser)
      : label(targets.labels[row.index]),
        end(label >= 0 ? targets.classes : 0),
        dloss(loss_gradient),
        largest(normaliser.largest),
        inverse_sum(1 / normaliser.sum),
        floor(targets.smoothing / static_cast<float>(targets.classes)),
        label_target(1 - targets.smoothing + floor) {}

  template <int Width>
  __device__ Pack<Width> operator()(int32_t column, const Pack<Width>& logits) const {
    Pack<Width> gradients;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      const float probability = expf(logits[i] - largest) * inverse_sum;
      const float target = column + i == label ? label_target : floor;
      gradients[i] = column + i < end ? dloss * (probability - target) : 0.0F;
    }
    return gradients;
  }
};

template <int Width>
KERNEL cross_entropy(Rows rows, AnyArray logits, Targets targets, LossOutputs outputs) {
  const Row row(rows);
  Peak peak = {-INFINITY, 0};
  for (int64_t c = row.first; c < row.end; c += row.step) {
    const Pack<Width> values = load<Width>(logits, row.start + c);
    for (int i = 0; i < Width; ++i) {
      if (c + i < targets.classes) {
        peak = Higher{}(peak, {values[i], static_cast<int32_t>(c + i)});
      }
    }
  }
  peak = row.reduce(peak, Higher{});
  Pack<2> sums = {};  // of the powers, and of the logits, less the peak
  for (int64_t c = row.first; c < row.end; c += row.step) {
    const Pack<Width> values = load<Width>(logits, row.start + c);
    for (int i = 0; i < Width; ++i) {
      if (c + i < targets.classes) {
        sums = sums + Pack<2>{{expf(values[i] - peak.value), values[i] - peak.value}};
      }
    }
  }
  sums = row.reduce(sums, Plus{});
  if (row.leads()) {
    const float mean = sums[1] / static_cast<float>(targets.classes);
    write_loss(row, {peak, sums[0], mean}, logits, targets, outputs);
  }
}

template <int Width>
KERNEL cross_entropy_grad(Rows rows, AnyArray dloss, AnyArray logits, Targets targets,
                          AnyArray normalisers, AnyArray dlogits) {
  const Row row(rows);
  const Pack<2> normaliser = load<2>(normalisers, 2 * row.index);
  const LogitGradient gradient(row, targets, load_one(dloss, row.index),
                               {normaliser[0], normaliser[1]});
  for (int64_t c = row.first; c < row.end; c += row.step) {
    store(dlogits, row.start + c,
          gradient(static_cast<int32_t>(c), load<Width>(logits, row.start + c)));
  }
}

// Calls visit(column, pack) for a thread's packs of a row. Each round starts several loads before
// it uses any, to hide the memory's latency.
template <int Width, class Visit>
__device__ void visit_packs(const Row& row, const AnyArray& x, bool last_round_first,
                            const Visit& visit) {
  constexpr int packs_per_round = 4;
  const auto step = static_cast<int32_t>(row.step);
  const auto end = static_cast<int32_t>(row.end);
  const int32_t rounds = (end + packs_per_round * step - 1) / (packs_per_round * step);
  for (int32_t done = 0; done < rounds; ++done) {
    const int32_t round = last_round_first ? rounds - 1 - done : done;
    const int32_t first = static_cast<int32_t>(row.first) + round * packs_per_round * step;
    Pack<Width> packs[packs_per_round];
#pragma unroll
    for (int i = 0; i < packs_per_round; ++i) {
      const int32_t column = first + i * step;
      packs[i] = load<Width>(x, row.start + (column < end ? column : 0));
    }
#pragma unroll
    for (int i = 0; i < packs_per_round; ++i) {
      if (const int32_t column = first + i * step; column < end) {
        visit(column, packs[i]);
      }
    }
  }
}

// An online softmax: one pass, in which a thread rescales its sum whenever its peak rises.
template <int Width>
__device__ LogitSummary summarise_logits(const Row& row, const AnyArray& logits,
                                         const Targets& targets) {
  Peak own = {-FLT_MAX, 0};  // finite, so that a logit of -Inf has the power 0
  float sum = 0;
  double total = 0;  // of the logits; in double, because the peak is subtracted only at the end
  visit_packs<Width>(row, logits, false, [&](int32_t column, const Pack<Width>& pack) {
    Pack<Width> values;
    Peak peak = own;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      values[i] = column + i < targets.classes ? pack[i] : -INFINITY;
      peak = values[i] > peak.value ? Peak{values[i], column + i} : peak;
    }
    sum *= expf(own.value - peak.value);
    own = peak;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      sum += expf(values[i] - peak.value);
    }
    if (targets.smoothing > 0) {
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        total += column + i < targets.classes ? pack[i] : 0.0F;
      }
    }
  });
  const Peak peak = row.reduce(own, Higher{});
  sum = row.reduce(sum * expf(own.value - peak.value), Plus{});
  total = row.reduce(total, Plus{});
  return {peak, sum, static_cast<float>(total / targets.classes - peak.value)};
}

// Reads the logits once for the loss, and once more if `dlogits` is not empty. The second pass goes
// backwards, so that it starts with what is still in the cache.
template <int Width, DType Stored>
KERNEL classifier(Rows rows, AnyArray logits, Targets targets, const GrainConstants* grain,
                  LossOutputs outputs, AnyArray dlogits) {
  // With a constant dtype, no branch separates the loads.
  const AnyArray x = {logits.data, logits.bytes, Stored};
  const AnyArray dx = {dlogits.data, dlogits.bytes, Stored};
  const Row row(rows);
  const LogitSummary summary = summarise_logits<Width>(row, x, targets);
  if (row.leads()) {
    write_loss(row, summary, x, targets, outputs);
  }
  if (dx.data != nullptr) {
    const LogitGradient gradient(row, targets, grain->loss_seed, {summary.peak.value, summary.sum});
    visit_packs<Width>(row, x, true, [&](int32_t column, const Pack<Width>& pack) {
      store(dx, row.start + column, gradient(column, pack));
    });
  }
}

template <class LossOp>
Targets targets_of(const LossOp& op, const Rows& rows, const AnyArray& labels) {
  return {labels.as<int32_t>(), static_cast<int32_t>(rows.columns - op.padding), op.smoothing};
}

LossOutputs loss_outputs(const Context& ctx) {
  return {ctx.out(0), ctx.out(1), ctx.out(2), ctx.out(3), ctx.out(4)};
}

template <DType Stored>
Kernel classifier_kernel(const CrossEntropy& op, const Shape& logits) {
  constexpr int in_16_bytes = Stored == DType::f32 ? 4 : 8;
  const bool is_aligned = logits[1] % in_16_bytes == 0;
  const Rows rows = split_rows(logits[0], logits[1], is_aligned ? in_16_bytes : 1);
  const auto kernel = is_aligned ? classifier<in_16_bytes, Stored> : classifier<1, Stored>;
  return {[=](const Context& ctx) {
    launch_blocks(kernel, ctx.stream, rows.blocks(), rows, ctx.in(0),
                  targets_of(op, rows, ctx.in(1)), ctx.grain, loss_outputs(ctx), ctx.out(5));
  }};
}

}  // namespace

template <>
Kernel make_kernel(const CrossEntropy& op, Setup& setup) {
  const Operand& logits = setup.in(0);
  if (setup.paths.classifier || op.gives_gradient) {
    switch (logits.dtype) {
      case DType::bf16:
        return classifier_kernel<DType::bf16>(op, logits.shape);
      case DType::f16:
        return classifier_kernel<DType::f16>(op, logits.shape);
      default:
        return classifier_kernel<DType::f32>(op, logits.shape);
    }
  }
  const Rows rows = last_axis_rows(logits.shape);
  return {[=](const Context& ctx) {
    LAUNCH_ON(cross_entropy, ctx.stream, rows, ctx.in(0), targets_of(op, rows, ctx.in(1)),
              loss_outputs(ctx));
  }};
}

template <>
Kernel make_kernel(const CrossEntropyGrad& op, Setup& setup) {
  const Rows rows = last_axis_rows(setup.in(1).shape);
  return {[=](const Context& ctx) {
    LAUNCH_ON(cross_entropy_grad, ctx.stream, rows, ctx.in(0), ctx.in(1),
              targets_of(op, rows, ctx.in(2)), ctx.in(3), ctx.out(0));
  }};
}

}  // namespace lockstep::cuda
