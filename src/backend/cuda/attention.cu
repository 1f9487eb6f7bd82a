// Attention as stacks of cuBLAS products around a softmax kernel. Queries, keys and values are
// first copied to {N * heads, length, depth}. The scores exist only in the scratch, for a bounded
// number of heads at a time, and the backward pass computes them again. Causal attention
// goes in strips, which leave out most of the masked half.

#include "backend/cuda/attention.hpp"
#include "backend/cuda/heads.hpp"
#include "backend/cuda/rows.cuh"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

// The rows are the queries of some heads, and the columns their keys.
struct Scores {
  Attention op;
  int64_t queries;
  int64_t strip_length;
  int64_t first_row;  // among those of all samples and heads
  const GrainConstants* grain;
  AnyArray products;
  AnyArray bias;  // may be empty
  int64_t bias_stride[4];
};

struct Query {
  int64_t seen;          // the number of keys that the query attends to
  int64_t end_of_strip;  // the products read no weight from this key on
  int64_t bias_start;
  int64_t sample;
  int64_t mask_start;  // in the sample's dropout mask

  __device__ Query(const Scores& scores, const Row& row) {
    const int64_t index = scores.first_row + row.index;
    const int64_t place = index % scores.queries;
    const int64_t head = index / scores.queries;
    seen = scores.op.causal && !row.idle ? place + row.end - scores.queries + 1 : row.end;
    const int64_t strip_end = round_up(place + 1, scores.strip_length);
    end_of_strip = strip_end < row.end ? strip_end : row.end;
    bias_start = head / scores.op.heads * scores.bias_stride[0] +
                 head % scores.op.heads * scores.bias_stride[1] + place * scores.bias_stride[2];
    sample = head / scores.op.heads;
    mask_start = (head % scores.op.heads * scores.queries + place) * row.end;
  }

  // -Inf for masked keys.
  template <int Width>
  __device__ Pack<Width> scores_at(const Scores& scores, const Row& row, int64_t key) const {
    Pack<Width> pack = key < seen ? load<Width>(scores.products, row.start + key) : Pack<Width>{};
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      pack[i] *= scores.op.scale;
      if (scores.bias.data != nullptr) {
        pack[i] += load_one(scores.bias, bias_start + (key + i) * scores.bias_stride[3]);
      }
      pack[i] = key + i < seen ? pack[i] : -INFINITY;
    }
    return pack;
  }

  // Multiplies by the dropout mask. A wide pack is one draw, since rows are then whole packs.
  template <int Width>
  __device__ Pack<Width> dropped(const Scores& scores, int64_t key, Pack<Width> pack) const {
    if (scores.op.dropout == 0) {
      return pack;
    }
    const int64_t element = mask_start + key;
    const RandomWords words = random_words(scores.op.dropout_key, scores.grain->step,
                                           static_cast<uint32_t>(scores.grain->position + sample),
                                           static_cast<uint32_t>(element / wide));
#pragma unroll
    for (int i = 0; i < wide; ++i) {
      if (Width == wide || i == element % wide) {
        pack[i % Width] *= dropout_factor(words.word[i], scores.op.dropout);
      }
    }
    return pack;
  }
};

template <int Width>
KERNEL attention_softmax(Rows rows, Scores scores, AnyArray weights, AnyArray normalisers) {
  const Row row(rows);
  const Query query(scores, row);
  const auto values = [&](int64_t key) { return query.scores_at<Width>(scores, row, key); };
  const Normaliser normaliser = normaliser_of<Width>(row, query.seen, values);
  const float inverse_sum = 1 / normaliser.sum;
  for (int64_t key = row.first; key < query.end_of_strip; key += row.step) {
    Pack<Width> pack = values(key);
    for (int i = 0; i < Width; ++i) {
      pack[i] = expf(pack[i] - normaliser.largest) * inverse_sum;
    }
    store(weights, row.start + key, query.dropped(scores, key, pack));
  }
  if (row.leads()) {
    store_one(normalisers, 2 * (scores.first_row + row.index), normaliser.largest);
    store_one(normalisers, 2 * (scores.first_row + row.index) + 1, normaliser.sum);
  }
}

// dscore = scale * weight * (dweight - the weighted mean of dweight)
template <int Width>
KERNEL attention_softmax_grad(Rows rows, Scores scores, AnyArray normalisers, AnyArray dweights,
                              AnyArray weights, AnyArray dscores) {
  const Row row(rows);
  const Query query(scores, row);
  const float largest = load_one(normalisers, 2 * (scores.first_row + row.index));
  const float inverse_sum = 1 / load_one(normalisers, 2 * (scores.first_row + row.index) + 1);
  float mean = 0;
  for (int64_t key = row.first; key < query.seen; key += row.step) {
    const Pack<Width> pack = query.scores_at<Width>(scores, row, key);
    const Pack<Width> gradients =
        query.dropped(scores, key, load<Width>(dweights, row.start + key));
    for (int i = 0; i < Width; ++i) {
      mean += expf(pack[i] - largest) * inverse_sum * gradients[i];
    }
  }
  mean = row.reduce(mean, Plus{});
  for (int64_t key = row.first; key < query.end_of_strip; key += row.step) {
    Pack<Width> pack = query.scores_at<Width>(scores, row, key);
    Pack<Width> gradients = key < query.seen
                                ? query.dropped(scores, key, load<Width>(dweights, row.start + key))
                                : Pack<Width>{};
    for (int i = 0; i < Width; ++i) {
      pack[i] = expf(pack[i] - largest) * inverse_sum;
      gradients[i] = scores.op.scale * pack[i] * (gradients[i] - mean);
    }
    store(weights, row.start + key, query.dropped(scores, key, pack));
    store(dscores, row.start + key, gradients);
  }
}

// What both passes share. The instruction's inputs from `first_input` on are the attention's.
class AttentionPlan {
 public:
  AttentionPlan(const Attention& op, size_t first_input, Setup& setup)
      : dtype(common_dtype(setup.in(first_input), setup.in(first_input + op.sources() - 1))),
        sources(op, &setup.in(first_input), dtype, dtype, setup),
        op_(op),
        bias_input_(first_input + op.sources()),
        all_heads_(setup.in(first_input).shape[0] * op.heads),
        queries_(setup.in(first_input).shape[1]),
        keys_(setup.in(bias_input_ - 1).shape[1]),
        depth_(op.depth(setup.in(first_input).shape)) {
    constexpr int64_t max_scores = 1 << 26;
    constexpr int64_t max_heads = 4096;
    constexpr int64_t causal_strip = 256;
    const int64_t rounds = std::max(ceil_div(all_heads_ * queries_ * keys_, max_scores),
                                    ceil_div(all_heads_, max_heads));
    heads_at_once_ = ceil_div(all_heads_, rounds);
    strip_length_ = op.causal && queries_ == keys_ ? causal_strip : std::max(queries_, keys_);
    products_ = square(DType::f32, setup);
  }

  // The heads of y and dy.
  HeadColumns result_columns() const { return {0, op_.heads, 1, depth_}; }

  // Scratch of shape {heads of a round, queries, keys}, called a square below.
  Operand square(DType of, Setup& setup) const {
    return setup.scratch({heads_at_once_, queries_, keys_}, of);
  }

  std::vector<Round> rounds() const {
    std::vector<Round> all;
    for (int64_t first = 0; first < all_heads_; first += heads_at_once_) {
      all.push_back({first, std::min(heads_at_once_, all_heads_ - first)});
    }
    return all;
  }

  Rows rows(const Round& round) const { return last_axis_rows({round.count * queries_, keys_}); }

  // {queries, depth} x {keys, depth}' -> a square
  void dot_products(const Context& ctx, const Round& round, const Matrices& of_queries,
                    const Matrices& of_keys, const Operand& square) const {
    for (int64_t first = 0; first < queries_; first += strip_length_) {
      const Product product = {
          {false, true}, round.count, strip(first, queries_), depth_, first + strip(first, keys_)};
      multiply(ctx, product, of_queries.from(first), of_keys, matrices(ctx, square).from(first));
    }
  }

  // a square x {keys, depth} -> {queries, depth}
  void sum_over_keys(const Context& ctx, const Round& round, const Operand& square,
                     const Matrices& of_keys, const Matrices& result) const {
    for (int64_t first = 0; first < queries_; first += strip_length_) {
      const Product product = {
          {}, round.count, strip(first, queries_), first + strip(first, keys_), depth_};
      multiply(ctx, product, matrices(ctx, square).from(first), of_keys, result.from(first));
    }
  }

  // a square' x {queries, depth} -> {keys, depth}
  void sum_over_queries(const Context& ctx, const Round& round, const Operand& square,
                        const Matrices& of_queries, const Matrices& result) const {
    for (int64_t first = 0; first < keys_; first += strip_length_) {
      const Product product = {
          {true, false}, round.count, strip(first, keys_), queries_ - first, depth_};
      multiply(ctx, product, matrices(ctx, square).from(first, first), of_queries.from(first),
               result.from(first));
    }
  }

  // The part of a square that a round uses.
  AnyArray used(const Context& ctx, const Round& round, const Operand& square) const {
    return ctx.array(square).part(0, round.count * queries_ * keys_);
  }

  Scores score(const Context& ctx, const Round& round) const {
    Scores scores = {.op = op_,
                     .queries = queries_,
                     .strip_length = strip_length_,
                     .first_row = round.first * queries_,
                     .grain = ctx.grain,
                     .products = used(ctx, round, products_),
                     .bias = ctx.in(bias_input_)};
    int64_t stride = 1;
    for (int axis = 3; axis >= 0 && scores.bias.data != nullptr; --axis) {
      const int64_t extent = ctx.instruction.inputs[bias_input_].shape[axis];
      scores.bias_stride[axis] = extent == 1 ? 0 : stride;
      stride *= extent;
    }
    dot_products(ctx, round, sources.of(ctx, round, query_part), sources.of(ctx, round, key_part),
                 products_);
    return scores;
  }

  DType dtype;  // of all factors
  Triple sources;

 private:
  int64_t strip(int64_t first, int64_t all) const { return std::min(strip_length_, all - first); }

  Matrices matrices(const Context& ctx, const Operand& square) const {
    return {ctx.array(square), keys_, queries_ * keys_};
  }

  Attention op_;
  size_t bias_input_;
  int64_t all_heads_;
  int64_t queries_;
  int64_t keys_;
  int64_t depth_;
  int64_t heads_at_once_;
  int64_t strip_length_;
  Operand products_;
};

}  // namespace

Kernel plain_attention(const Attention& op, Setup& setup) {
  const AttentionPlan plan(op, 0, setup);
  const Heads y(setup.out(0), plan.result_columns(), plan.dtype, setup);
  const Operand weights = plan.square(plan.dtype, setup);
  const auto enqueue = [=](const Context& ctx) {
    for (const Heads& source : plan.sources.arrays()) {
      source.split(ctx);
    }
    for (const Round& round : plan.rounds()) {
      const Rows rows = plan.rows(round);
      LAUNCH_ON(attention_softmax, ctx.stream, rows, plan.score(ctx, round),
                plan.used(ctx, round, weights), ctx.out(1));
      plan.sum_over_keys(ctx, round, weights, plan.sources.of(ctx, round, value_part),
                         y.of(ctx, round));
    }
    y.merge(ctx);
  };
  return {enqueue, true};
}

Kernel plain_attention_grad(const AttentionGrad& op, Setup& setup) {
  const AttentionPlan plan(op.attention, 3, setup);
  const Heads dy(setup.in(0), plan.result_columns(), plan.dtype, setup);
  // The terms of a group's sum are not rounded.
  const DType key_dtype = op.attention.group > 1 ? DType::f32 : plan.dtype;
  const Triple gradients(op.attention, &setup.out(0), plan.dtype, key_dtype, setup);
  const Operand dweights = plan.square(DType::f32, setup);
  const Operand weights = plan.square(plan.dtype, setup);
  const Operand dscores = plan.square(plan.dtype, setup);
  const auto enqueue = [=](const Context& ctx) {
    for (const Heads& source : plan.sources.arrays()) {
      source.split(ctx);
    }
    dy.split(ctx);
    for (const Round& round : plan.rounds()) {
      const auto source = [&](Part part) { return plan.sources.of(ctx, round, part); };
      const auto gradient = [&](Part part) { return gradients.of(ctx, round, part); };
      const Rows rows = plan.rows(round);
      plan.dot_products(ctx, round, dy.of(ctx, round), source(value_part), dweights);
      LAUNCH_ON(attention_softmax_grad, ctx.stream, rows, plan.score(ctx, round), ctx.in(2),
                plan.used(ctx, round, dweights), plan.used(ctx, round, weights),
                plan.used(ctx, round, dscores));
      plan.sum_over_keys(ctx, round, dscores, source(key_part), gradient(query_part));
      plan.sum_over_queries(ctx, round, dscores, source(query_part), gradient(key_part));
      plan.sum_over_queries(ctx, round, weights, dy.of(ctx, round), gradient(value_part));
    }
    for (const Heads& array : gradients.arrays()) {
      array.merge(ctx);
    }
  };
  return {enqueue, true};
}

}  // namespace lockstep::cuda
