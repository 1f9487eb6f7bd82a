// Attention, one block of queries at a time, so that memory grows only with the number of keys.
// A block's scores lie as {keys, queries}: each query has a lane, and its softmax adds the keys
// first to last. Blocks are taken first to last, and a causal one stops at its last key.

#include <algorithm>
#include <cmath>
#include <span>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/dropout.hpp"
#include "backend/cpu/kernel.hpp"
#include "backend/cpu/lanes.hpp"

namespace lockstep::cpu {
namespace {

// With this many keys or more, a head's keys and values are packed, and blocks are longer.
constexpr int64_t long_context = 256;

// Queries at a time: a multiple of any vector. Short blocks skip more of the causal half.
int64_t block_for(int64_t queries, int64_t keys) {
  const int64_t limit = keys < long_context ? 32 : 64;
  return std::min(round_up(queries, 16), limit);
}

struct AttentionSizes {
  Attention op;
  int64_t samples;
  int64_t queries;
  int64_t keys;
  int64_t stride;      // between the rows of q
  int64_t key_stride;  // between the rows of k and v
  int64_t depth;
  int64_t width;  // between the rows of y
  int64_t block;
  bool has_bias;
  int64_t bias_strides[4] = {};

  AttentionSizes(const Attention& attention, std::span<const Operand> in)
      : op(attention),
        samples(in[0].shape[0]),
        queries(in[0].shape[1]),
        keys(in[op.sources() - 1].shape[1]),
        stride(in[0].shape[2]),
        key_stride(in[op.sources() - 1].shape[2]),
        depth(op.depth(in[0].shape)),
        width(op.heads * depth),
        block(block_for(queries, keys)),
        has_bias(std::ssize(in) > op.sources()) {
    for (int64_t axis = 3, size = 1; has_bias && axis >= 0; --axis) {
      bias_strides[axis] = in.back().shape[axis] == 1 ? 0 : size;
      size *= in.back().shape[axis];
    }
  }

  // Where a query head's part starts in q (0), k (1) or v (2), or in their gradients.
  float* head_of(int source, const Context& ctx, std::span<const Operand> operands, int64_t sample,
                 int64_t head) const {
    float* all = ctx.at(operands[op.packed ? 0 : source]) + op.first_head(source) * depth;
    return source == 0 ? all + sample * queries * stride + head * depth
                       : all + sample * keys * key_stride + head / op.group * depth;
  }

  int64_t head_cost() const { return queries * keys * (product_cost(depth) + 2); }

  int64_t scratch_bytes() const {
    const int64_t floats = (2 * keys + depth + 3) * block + packed_floats(keys + block, depth) +
                           2 * keys * round_up(depth, 16) +
                           (op.dropout > 0 ? 2 * keys * block + 3 : 0);
    return floats * byte_size(DType::f32);
  }
};

struct QueryBlock {
  int64_t first;
  int64_t count;
  int64_t keys;  // that any of these queries attends to
};

// One head of one sample.
class AttentionHead {
 public:
  AttentionHead(const AttentionSizes& sizes, const Context& ctx, std::span<const Operand> in,
                int64_t sample, int64_t head, std::byte* scratch)
      : s_(sizes),
        head_(head),
        dropout_{s_.op.dropout_key, s_.op.dropout, static_cast<uint64_t>(ctx.constants->step),
                 static_cast<uint32_t>(ctx.span.position + sample)},
        q_{s_.head_of(0, ctx, in, sample, head), s_.stride},
        k_{s_.head_of(1, ctx, in, sample, head), s_.key_stride},
        v_{s_.head_of(2, ctx, in, sample, head), s_.key_stride},
        weights_(reinterpret_cast<float*>(scratch)),
        dweights_(weights_ + s_.keys * s_.block),
        transposed_(dweights_ + s_.keys * s_.block),
        per_query_(transposed_ + s_.depth * s_.block),
        key_panels_(per_query_ + 3 * s_.block),
        query_panels_(key_panels_ + packed_floats(s_.keys, s_.depth)),
        sums_(query_panels_ + packed_floats(s_.block, s_.depth)),
        mask_(sums_ + 2 * s_.keys * round_up(s_.depth, 16)) {
    if (s_.has_bias) {
      const int64_t* strides = s_.bias_strides;
      bias_ = {ctx.at(in.back()) + sample * strides[0] + head * strides[1], strides[3], strides[2]};
    }
  }

  void forward(float* y, float* normalisers) {
    const Panels values = panels_of(v_, s_.keys, key_panels_);
    for (int64_t first = 0; first < s_.queries; first += s_.block) {
      const QueryBlock block = block_at(first);
      write_scores(block);
      softmax(block, normalisers + 2 * first);
      draw_mask(block);
      apply_mask(block, weights_);
      multiply_small({block.count, s_.depth, block.keys, y + first * s_.width, s_.width},
                     {weights_, 1, s_.block}, values);
    }
  }

  // Call it for a group's heads in order: the scratch carries their sums for dk and dv.
  void backward(Matrix dy, Matrix y, const float* normalisers, float* dq, float* dk, float* dv) {
    const Panels keys = panels_of(k_, s_.keys, key_panels_);
    const int64_t sum_stride = round_up(s_.depth, 16);
    float* key_sums = sums_;
    float* value_sums = sums_ + s_.keys * sum_stride;
    if (head_ % s_.op.group == 0) {
      std::fill_n(sums_, 2 * s_.keys * sum_stride, 0.0F);
    }
    for (int64_t first = 0; first < s_.queries; first += s_.block) {
      const QueryBlock block = block_at(first);
      write_scores(block);
      multiply_by_queries(block, v_, dy, dweights_);
      draw_mask(block);
      apply_mask(block, dweights_);
      softmax_gradient(block, dy, y, normalisers + 2 * first);
      apply_mask(block, weights_);
      multiply_small({block.count, s_.depth, block.keys, dq + first * s_.stride, s_.stride},
                     {dweights_, 1, s_.block}, keys);
      multiply_small({block.keys, s_.depth, block.count, key_sums, sum_stride, true},
                     {dweights_, s_.block},
                     panels_of(q_.from(first, 0), block.count, query_panels_));
      multiply_small({block.keys, s_.depth, block.count, value_sums, sum_stride, true},
                     {weights_, s_.block},
                     panels_of(dy.from(first, 0), block.count, query_panels_));
    }
    if ((head_ + 1) % s_.op.group == 0) {
      copy_block({key_sums, sum_stride}, s_.keys, s_.depth, dk, s_.key_stride);
      copy_block({value_sums, sum_stride}, s_.keys, s_.depth, dv, s_.key_stride);
    }
  }

 private:
  QueryBlock block_at(int64_t first) const {
    const int64_t count = std::min(s_.block, s_.queries - first);
    return {first, count, s_.op.causal ? first + count + s_.keys - s_.queries : s_.keys};
  }

  Panels panels_of(Matrix rows, int64_t count, float* room) const {
    return s_.keys < long_context && s_.depth % simd_lanes() == 0
               ? panels_in_place(rows.data, rows.row_stride)
               : pack_panels(rows, count, s_.depth, room);
  }

  // products {keys, queries}. The lanes past the last query get zeros.
  void multiply_by_queries(const QueryBlock& block, Matrix per_key, Matrix per_query,
                           float* products) {
    if (block.count < s_.block) {
      std::fill_n(transposed_, s_.depth * s_.block, 0.0F);
    }
    copy_block(per_query.from(block.first, 0).transposed(), s_.depth, block.count, transposed_,
               s_.block);
    multiply_small({block.keys, round_up(block.count, simd_lanes()), s_.depth, products, s_.block},
                   per_key, panels_in_place(transposed_, s_.block));
  }

  // Scaled, with the bias, and -Inf for the keys that are masked for a query.
  void write_scores(const QueryBlock& block) {
    multiply_by_queries(block, k_, q_, weights_);
    Matrix bias = bias_.from(0, block.first);
    if (bias.column_stride != 0) {
      std::fill_n(dweights_, block.keys * s_.block, 0.0F);
      copy_block(bias, block.keys, block.count, dweights_, s_.block);
      bias = {dweights_, s_.block};
    }
    const int64_t never_masked = s_.op.causal ? block.keys - block.count + 1 : block.keys;
    with_simd([=, scores = weights_, stride = s_.block, scale = s_.op.scale]<class V>() {
      for (int64_t query = 0; query < block.count; query += lanes_of<V>) {
        for (int64_t key = 0; key < block.keys; ++key) {
          float* at = scores + key * stride + query;
          const float* shift = bias.from(key, query).data;
          V values = mul_add(scale, load<V>(at),
                             bias.column_stride == 0 ? splat<V>(*shift) : load<V>(shift));
          if (const int64_t masked = key + 1 - never_masked - query; masked > 0) {
            values = first_lanes(masked, splat<V>(-INFINITY), values);
          }
          store(at, values);
        }
      }
    });
  }

  // The dropout's factors are drawn as {queries, keys}, and then transposed.
  void draw_mask(const QueryBlock& block) {
    if (s_.op.dropout == 0) {
      return;
    }
    float* drawn = mask_ + s_.keys * s_.block;
    const int64_t first = (head_ * s_.queries + block.first) * s_.keys;
    const int64_t skipped = first % 4;
    dropout_.draw(first - skipped, skipped + block.count * s_.keys, drawn);
    copy_block({drawn + skipped, 1, s_.keys}, block.keys, block.count, mask_, s_.block);
  }

  void apply_mask(const QueryBlock& block, float* values) const {
    if (s_.op.dropout == 0) {
      return;
    }
    vectorised([=, mask = mask_, stride = s_.block] {
      for (int64_t row = 0; row < block.keys * stride; row += stride) {
        for (int64_t at = row; at < row + block.count; ++at) {
          values[at] *= mask[at];
        }
      }
    });
  }

  // Turns the scores into weights.
  void softmax(const QueryBlock& block, float* normalisers) {
    float* largest = per_query_;
    float* sums = per_query_ + s_.block;
    with_simd([=, scores = weights_, stride = s_.block]<class V>() {
      for (int64_t query = 0; query < block.count; query += lanes_of<V>) {
        const int64_t end = block.keys * stride;
        V best = splat<V>(-INFINITY);
        for (int64_t at = query; at < end; at += stride) {
          best = larger(load<V>(scores + at), best);
        }
        V sum = {};
        for (int64_t at = query; at < end; at += stride) {
          const V powers = weight_exp(load<V>(scores + at) - best);
          store(scores + at, powers);
          sum += powers;
        }
        const V inverse = 1 / sum;
        for (int64_t at = query; at < end; at += stride) {
          store(scores + at, load<V>(scores + at) * inverse);
        }
        store(largest + query, best);
        store(sums + query, sum);
      }
      for (int64_t query = 0; query < block.count; ++query) {
        normalisers[2 * query] = largest[query];
        normalisers[2 * query + 1] = sums[query];
      }
    });
  }

  // Turns the scores into weights, and the weights' gradient into that of the unscaled scores.
  void softmax_gradient(const QueryBlock& block, Matrix dy, Matrix y, const float* normalisers) {
    float* largest = per_query_;
    float* inverse_sums = per_query_ + s_.block;
    float* expected = per_query_ + 2 * s_.block;
    with_simd([=, weights = weights_, dweights = dweights_, stride = s_.block, depth = s_.depth,
               scale = s_.op.scale]<class V>() {
      for (int64_t query = 0; query < block.count; ++query) {
        largest[query] = normalisers[2 * query];
        inverse_sums[query] = 1 / normalisers[2 * query + 1];
        const float* gradient = dy.from(block.first + query, 0).data;
        const float* result = y.from(block.first + query, 0).data;
        expected[query] = row_sum<V>(
            depth, [&](auto columns) { return columns.of(gradient) * columns.of(result); });
      }
      for_columns<V>(0, block.count, [&](auto queries) {
        const V best = queries.of(largest);
        const V inverse = queries.of(inverse_sums);
        const V mean = queries.of(expected);
        for (int64_t at = queries.first; at < block.keys * stride; at += stride) {
          const V weight = weight_exp(load<V>(weights + at) - best) * inverse;
          store(weights + at, weight);
          store(dweights + at, weight * scale * (load<V>(dweights + at) - mean));
        }
      });
    });
  }

  static constexpr float no_bias = 0;

  const AttentionSizes& s_;
  int64_t head_;
  SampleDropout dropout_;
  Matrix q_;
  Matrix k_;
  Matrix v_;
  Matrix bias_ = {&no_bias, 0, 0};  // {keys, queries}
  float* weights_;                  // {keys, block}
  float* dweights_;                 // {keys, block}
  float* transposed_;               // {depth, block}
  float* per_query_;                // {3, block}
  float* key_panels_;
  float* query_panels_;
  float* sums_;  // the gradients of the keys, then of the values
  float* mask_;  // with dropout: {keys, block}, then room for the draws
};

}  // namespace

template <>
Kernel make_kernel(const Attention& op, const Instruction& instruction) {
  const AttentionSizes s(op, instruction.inputs);
  const auto run = [s, &in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    ctx.share(s.samples * s.op.heads, s.head_cost(), [&](Piece heads) {
      for (int64_t at = heads.first; at < heads.end; ++at) {
        const int64_t sample = at / s.op.heads;
        const int64_t head = at % s.op.heads;
        float* y = ctx.at(out[0]) + sample * s.queries * s.width + head * s.depth;
        AttentionHead(s, ctx, in, sample, head, heads.scratch)
            .forward(y, ctx.at(out[1]) + at * s.queries * 2);
      }
    });
  };
  return {run, 0, s.scratch_bytes()};
}

template <>
Kernel make_kernel(const AttentionGrad& op, const Instruction& instruction) {
  const std::span<const Operand> sources = std::span(instruction.inputs).subspan(3);
  const AttentionSizes s(op.attention, sources);
  const auto run = [=, &in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    const int64_t group = s.op.group;
    ctx.share(s.samples * s.op.heads / group, 2 * group * s.head_cost(), [&](Piece groups) {
      for (int64_t at = groups.first * group; at < groups.end * group; ++at) {
        const int64_t sample = at / s.op.heads;
        const int64_t head = at % s.op.heads;
        const int64_t first = sample * s.queries * s.width + head * s.depth;
        const auto gradient = [&](int source) { return s.head_of(source, ctx, out, sample, head); };
        AttentionHead(s, ctx, sources, sample, head, groups.scratch)
            .backward({ctx.at(in[0]) + first, s.width}, {ctx.at(in[1]) + first, s.width},
                      ctx.at(in[2]) + at * s.queries * 2, gradient(0), gradient(1), gradient(2));
      }
    });
  };
  return {run, 0, s.scratch_bytes()};
}

}  // namespace lockstep::cpu
