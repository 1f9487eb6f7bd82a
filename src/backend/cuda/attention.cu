// Attention as stacks of cuBLAS products around a softmax kernel. Queries, keys and values are
// first copied to {N * heads, length, depth}. The scores exist only in the scratch, for a bounded
// number of heads at a time, and the backward pass computes them again. Causal attention
// goes in strips, which leave out most of the masked half.

#include "backend/cuda/attention.hpp"
#include "backend/cuda/dropout.cuh"
#include "backend/cuda/heads.hpp"
#include "backend/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

// The rows are the queries of some heads, and the columns their keys.
struct Scores {
  Attention op;
  int64_t queries;
  int64_t strip_length;
  int64_t first_row;  // among those of all samples and heads
  InlineDropout dropout;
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

  template <int Width>
  __device__ Pack<Width> dropped(const Scores& scores, int64_t key, const Pack<Width>& pack) const {
    return scores.dropout.apply(sample, mask_start + key, pack);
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
  Kernel dot_products(Setup& setup, const Round& round, const Matrices& of_queries,
                      const Matrices& of_keys, const Operand& square) const {
    std::vector<Kernel> strips;
    for (int64_t first = 0; first < queries_; first += strip_length_) {
      const Product product = {
          {false, true}, round.count, strip(first, queries_), depth_, first + strip(first, keys_)};
      strips.push_back(block_product_kernel(product, of_queries.from(first), of_keys,
                                            matrices(square).from(first), setup));
    }
    return in_sequence(strips);
  }

  // a square x {keys, depth} -> {queries, depth}
  Kernel sum_over_keys(Setup& setup, const Round& round, const Operand& square,
                       const Matrices& of_keys, const Matrices& result) const {
    std::vector<Kernel> strips;
    for (int64_t first = 0; first < queries_; first += strip_length_) {
      const Product product = {
          {}, round.count, strip(first, queries_), first + strip(first, keys_), depth_};
      strips.push_back(block_product_kernel(product, matrices(square).from(first), of_keys,
                                            result.from(first), setup));
    }
    return in_sequence(strips);
  }

  // a square' x {queries, depth} -> {keys, depth}
  Kernel sum_over_queries(Setup& setup, const Round& round, const Operand& square,
                          const Matrices& of_queries, const Matrices& result) const {
    std::vector<Kernel> strips;
    for (int64_t first = 0; first < keys_; first += strip_length_) {
      const Product product = {
          {true, false}, round.count, strip(first, keys_), queries_ - first, depth_};
      strips.push_back(block_product_kernel(product, matrices(square).from(first, first),
                                            of_queries.from(first), result.from(first), setup));
    }
    return in_sequence(strips);
  }

  // The part of a square that a round uses.
  AnyArray used(const Context& ctx, const Round& round, const Operand& square) const {
    return ctx.array(square).part(0, round.count * queries_ * keys_);
  }

  // Computes the products that scores() then refers to.
  Kernel queries_times_keys(Setup& setup, const Round& round) const {
    return dot_products(setup, round, sources.of(round, query_part), sources.of(round, key_part),
                        products_);
  }

  Scores scores(const Context& ctx, const Round& round) const {
    Scores scores = {.op = op_,
                     .queries = queries_,
                     .strip_length = strip_length_,
                     .first_row = round.first * queries_,
                     .dropout = {op_.dropout, op_.dropout_key, ctx.grain},
                     .products = used(ctx, round, products_),
                     .bias = ctx.in(bias_input_)};
    int64_t stride = 1;
    for (int axis = 3; axis >= 0 && scores.bias.data != nullptr; --axis) {
      const int64_t extent = ctx.instruction.inputs[bias_input_].shape[axis];
      scores.bias_stride[axis] = extent == 1 ? 0 : stride;
      stride *= extent;
    }
    return scores;
  }

  DType dtype;  // of all factors
  Triple sources;

 private:
  int64_t strip(int64_t first, int64_t all) const { return std::min(strip_length_, all - first); }

  Matrices matrices(const Operand& square) const { return {square, keys_, queries_ * keys_}; }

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
  std::vector<Kernel> steps;
  for (const Round& round : plan.rounds()) {
    const auto softmax = [=, rows = plan.rows(round)](const Context& ctx) {
      LAUNCH_ON(attention_softmax, ctx.stream, rows, plan.scores(ctx, round),
                plan.used(ctx, round, weights), ctx.out(1));
    };
    steps.push_back(plan.queries_times_keys(setup, round));
    steps.push_back({softmax});
    steps.push_back(
        plan.sum_over_keys(setup, round, weights, plan.sources.of(round, value_part), y.of(round)));
  }
  const auto enqueue = [=, rounds = in_sequence(steps)](const Context& ctx) {
    for (const Heads& source : plan.sources.arrays()) {
      source.split(ctx);
    }
    rounds.enqueue(ctx);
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
  std::vector<Kernel> steps;
  for (const Round& round : plan.rounds()) {
    const auto source = [&](Part part) { return plan.sources.of(round, part); };
    const auto gradient = [&](Part part) { return gradients.of(round, part); };
    const auto softmax_grad = [=, rows = plan.rows(round)](const Context& ctx) {
      LAUNCH_ON(attention_softmax_grad, ctx.stream, rows, plan.scores(ctx, round), ctx.in(2),
                plan.used(ctx, round, dweights), plan.used(ctx, round, weights),
                plan.used(ctx, round, dscores));
    };
    steps.push_back(plan.dot_products(setup, round, dy.of(round), source(value_part), dweights));
    steps.push_back(plan.queries_times_keys(setup, round));
    steps.push_back({softmax_grad});
    steps.push_back(
        plan.sum_over_keys(setup, round, dscores, source(key_part), gradient(query_part)));
    steps.push_back(
        plan.sum_over_queries(setup, round, dscores, source(query_part), gradient(key_part)));
    steps.push_back(
        plan.sum_over_queries(setup, round, weights, dy.of(round), gradient(value_part)));
  }
  const auto enqueue = [=, rounds = in_sequence(steps)](const Context& ctx) {
    for (const Heads& source : plan.sources.arrays()) {
      source.split(ctx);
    }
    dy.split(ctx);
    rounds.enqueue(ctx);
    for (const Heads& array : gradients.arrays()) {
      array.merge(ctx);
    }
  };
  return {enqueue, true};
}

}  // namespace lockstep::cuda
