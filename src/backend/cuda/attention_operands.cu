#include "backend/cuda/attention_operands.hpp"
#include "backend/cuda/rows.cuh"
#include "lockstep/backend/op_math.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep::cuda {
namespace {

// The rows are those of {bias's samples, bias's heads, queries}.
KERNEL negate_largest_bias(Rows rows, int64_t queries, bool bias_for_each_query, bool causal,
                           Array<float> bias, Array<float> shifts) {
  const Row row(rows);
  const int64_t start = bias_for_each_query ? row.start : row.index / queries * rows.columns;
  const int64_t seen = causal ? row.end - (queries - 1 - row.index % queries) : row.end;
  float largest = -INFINITY;
  for (int64_t key = row.first; key < seen; key += row.step) {
    largest = Larger{}(largest, bias[start + key]);
  }
  largest = row.reduce(largest, Larger{});
  if (row.leads()) {
    shifts[row.index] = -largest;
  }
}

// A thread makes one draw, for four weights, as dropout_factor() lays down.
KERNEL draw_kept_weights(int64_t draws, int64_t sample_size, uint64_t key, float probability,
                         const GrainConstants* grain, AnyArray kept) {
  if (thread_index() >= draws) {
    return;
  }
  const int64_t sample = thread_index() / ceil_div(sample_size, wide);
  const int64_t first = thread_index() % ceil_div(sample_size, wide) * wide;
  const RandomWords words =
      random_words(key, grain->step, static_cast<uint32_t>(grain->position + sample),
                   static_cast<uint32_t>(first / wide));
  Pack<wide> flags;
  for (int i = 0; i < wide; ++i) {
    flags[i] = dropout_factor(words.word[i], probability) == 0 ? 0 : 1;
  }
  if (sample_size % wide == 0) {
    store(kept, sample * sample_size + first, flags);
    return;
  }
#pragma unroll
  for (int i = 0; i < wide; ++i) {
    if (first + i < sample_size) {
      store_one(kept, sample * sample_size + first + i, flags[i]);
    }
  }
}

// The shifts, broadcast to the rows of {samples, heads, queries}.
struct RowShifts {
  Array<float> shifts;  // may be empty
  int64_t heads;
  int64_t queries;
  int64_t sample_stride;
  int64_t head_stride;

  __device__ float operator[](int64_t row) const {
    if (shifts.data == nullptr) {
      return 0;
    }
    const int64_t head = row / queries;
    return shifts[head / heads * sample_stride + head % heads * head_stride + row % queries];
  }
};

RowShifts broadcast_shifts(const AttentionProblem& problem, const AnyArray& shifts) {
  const Shape& bias = problem.bias_shape;
  if (bias.empty()) {
    return {};
  }
  return {shifts.as<float>(), problem.heads, problem.queries,
          bias[0] == 1 ? 0 : bias[1] * problem.queries, bias[1] == 1 ? 0 : problem.queries};
}

KERNEL unshift_statistics(int64_t rows, RowShifts shifts, Array<float> largest, Array<float> sums,
                          AnyArray normalisers) {
  if (const int64_t row = thread_index(); row < rows) {
    store<2>(normalisers, 2 * row, {{largest[row] - shifts[row], sums[row]}});
  }
}

KERNEL shift_normalisers(int64_t rows, RowShifts shifts, AnyArray normalisers,
                         Array<float> log_sums) {
  if (const int64_t row = thread_index(); row < rows) {
    const Pack<2> normaliser = load<2>(normalisers, 2 * row);
    log_sums[row] = (normaliser[0] + shifts[row]) + logf(normaliser[1]);
  }
}

}  // namespace

void find_shifts(const Context& ctx, const AttentionProblem& problem, const AnyArray& bias,
                 const AnyArray& shifts) {
  const Shape& shape = problem.bias_shape;
  const Rows rows = split_rows(shape[0] * shape[1] * problem.queries, problem.keys, 1);
  launch_blocks(negate_largest_bias, ctx.stream, rows.blocks(), rows, problem.queries, shape[2] > 1,
                problem.causal, bias.as<float>(), shifts.as<float>());
}

void draw_kept(const Context& ctx, const AttentionProblem& problem, uint64_t key,
               const AnyArray& kept) {
  const int64_t sample_size = problem.heads * problem.queries * problem.keys;
  launch_threads(draw_kept_weights, ctx.stream, problem.samples * ceil_div(sample_size, wide),
                 sample_size, key, problem.dropout, ctx.grain, kept);
}

void join_normalisers(const Context& ctx, const AttentionProblem& problem, const AnyArray& shifts,
                      const AnyArray& largest, const AnyArray& sums, const AnyArray& normalisers) {
  launch_threads(unshift_statistics, ctx.stream, problem.samples * problem.heads * problem.queries,
                 broadcast_shifts(problem, shifts), largest.as<float>(), sums.as<float>(),
                 normalisers);
}

void find_log_sums(const Context& ctx, const AttentionProblem& problem, const AnyArray& shifts,
                   const AnyArray& normalisers, const AnyArray& log_sums) {
  launch_threads(shift_normalisers, ctx.stream, problem.samples * problem.heads * problem.queries,
                 broadcast_shifts(problem, shifts), normalisers, log_sums.as<float>());
}

}  // namespace lockstep::cuda
