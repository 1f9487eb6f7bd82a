// The search for the nearest code. A block of rows is transposed, so that each row has a lane and
// is compared with the codes first to last.

#include <algorithm>
#include <cmath>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/kernel.hpp"
#include "backend/cpu/lanes.hpp"

namespace lockstep::cpu {
namespace {

constexpr int64_t code_block_rows = 32;
template <class V>
constexpr int block_vectors = code_block_rows / lanes_of<V>;

struct CodeSearch {
  int64_t rows;
  int64_t codes;
  int64_t depth;
  const float* x;
  const float* table;
  float* block;  // {depth, block rows}, twice

  CodeSearch(const Context& ctx, const Operand& points, const Operand& code_table)
      : rows(points.shape[0]),
        codes(code_table.shape[0]),
        depth(points.shape[1]),
        x(ctx.at(points)),
        table(ctx.at(code_table)),
        block(reinterpret_cast<float*>(ctx.scratch)) {}

  // Returns the number of rows; the other lanes get zeros.
  int64_t load_block(int64_t first) const {
    const int64_t count = std::min(code_block_rows, rows - first);
    std::fill_n(block, 2 * depth * code_block_rows, 0.0F);
    copy_block({x + first * depth, 1, depth}, depth, count, block, code_block_rows);
    return count;
  }

  template <class V>
  LOCKSTEP_INLINE V difference(int vector, int64_t code, int64_t d) const {
    return load<V>(block + (d * block_vectors<V> + vector) * lanes_of<V>) -
           splat<V>(table[code * depth + d]);
  }

  template <Distance norm, class V>
  LOCKSTEP_INLINE void measure(int64_t code, V (&distances)[block_vectors<V>]) const {
    std::fill_n(distances, block_vectors<V>, V{});
    for (int64_t d = 0; d < depth; ++d) {
      for (int i = 0; i < block_vectors<V>; ++i) {
        const V gap = difference<V>(i, code, d);
        if constexpr (norm == Distance::two) {
          distances[i] = mul_add(gap, gap, distances[i]);
        } else if constexpr (norm == Distance::one) {
          distances[i] += magnitudes(gap);
        } else {  // as integers, so that a NaN is the largest
          distances[i] =
              reinterpret_cast<V>(larger(bits_of(magnitudes(gap)), bits_of(distances[i])));
        }
      }
    }
    for (int i = 0; norm == Distance::two && i < block_vectors<V>; ++i) {
      take_roots(distances[i]);
    }
  }
};

// Calls a lambda of the form [=]<Distance norm, class V>() { ... }.
template <class Body>
void with_norm(Distance norm, Body body) {
  switch (norm) {
    case Distance::one:
      return with_simd([=]<class V>() { body.template operator()<Distance::one, V>(); });
    case Distance::two:
      return with_simd([=]<class V>() { body.template operator()<Distance::two, V>(); });
    case Distance::infinity:
      return with_simd([=]<class V>() { body.template operator()<Distance::infinity, V>(); });
  }
}

// For each row of a block: the least distance, the sum of all distances, and the nearest code.
struct CodeChoices {
  float least[code_block_rows];
  float sum[code_block_rows];
  int32_t code[code_block_rows];
};

// Row i of the block cannot choose code own + i.
template <Distance norm, class V>
LOCKSTEP_INLINE void choose_codes(const CodeSearch& search, int64_t own, CodeChoices& choices) {
  const V far = splat<V>(INFINITY);
  V least[block_vectors<V>];
  V sums[block_vectors<V>] = {};
  Words<V> chosen[block_vectors<V>] = {};
  std::fill_n(least, block_vectors<V>, far);
  for (int64_t code = 0; code < search.codes; ++code) {
    V distances[block_vectors<V>];
    search.measure<norm>(code, distances);
    const int64_t barred = code - own;
    const bool bars = barred >= 0 && barred < code_block_rows;
    for (int i = 0; i < block_vectors<V>; ++i) {
      sums[i] += distances[i];
      if (bars) {
        const V lane = splat<V>(static_cast<float>(barred - i * lanes_of<V>));
        distances[i] = lane_numbers<V>() == lane ? far : distances[i];
      }
      chosen[i] = distances[i] < least[i] ? Words<V>{} + static_cast<uint32_t>(code) : chosen[i];
      least[i] = distances[i] < least[i] ? distances[i] : least[i];
    }
  }
  std::memcpy(choices.least, least, sizeof(least));
  std::memcpy(choices.sum, sums, sizeof(sums));
  std::memcpy(choices.code, chosen, sizeof(chosen));
}

// The weighted derivative of the distance along one axis. For the infinity norm, the first largest
// difference takes the whole gradient, and `weight` then becomes 0.
template <Distance norm, class V>
LOCKSTEP_INLINE V distance_slope(const V& gap, const V& distance, V& weight) {
  const V zero = {};
  if constexpr (norm == Distance::two) {
    return weight * gap;
  } else {
    const V flipped = reinterpret_cast<V>(bits_of(weight) ^ (bits_of(gap) & 0x80000000U));
    const V slope = gap == zero ? zero : flipped;
    if constexpr (norm == Distance::one) {
      return slope;
    }
    weight = magnitudes(gap) < distance ? weight : zero;
    return magnitudes(gap) < distance ? zero : slope;
  }
}

// `gradients` holds those of the least distances and of the sums. The rows' gradient goes to the
// second half of the block. Each code adds the blocks first to last.
template <Distance norm, class V>
LOCKSTEP_INLINE void add_code_gradients(const CodeSearch& search, const CodeChoices& gradients,
                                        float* dcodes) {
  const V zero = {};
  float* dx = search.block + search.depth * code_block_rows;
  Words<V> chosen[block_vectors<V>];
  std::memcpy(chosen, gradients.code, sizeof(chosen));
  for (int64_t code = 0; code < search.codes; ++code) {
    V distances[block_vectors<V>] = {};
    if constexpr (norm != Distance::one) {
      search.measure<norm>(code, distances);
    }
    V weights[block_vectors<V>];
    for (int i = 0; i < block_vectors<V>; ++i) {
      const V own = load<V>(gradients.least + i * lanes_of<V>);
      weights[i] = load<V>(gradients.sum + i * lanes_of<V>) +
                   (chosen[i] == static_cast<uint32_t>(code) ? own : zero);
      if constexpr (norm == Distance::two) {
        weights[i] = distances[i] == zero ? zero : weights[i] / distances[i];
      }
    }
    for (int64_t d = 0; d < search.depth; ++d) {
      SixteenSums<V> sums;
      for (int i = 0; i < block_vectors<V>; ++i) {
        const V slope =
            distance_slope<norm>(search.difference<V>(i, code, d), distances[i], weights[i]);
        float* at = dx + (d * block_vectors<V> + i) * lanes_of<V>;
        store(at, load<V>(at) + slope);
        sums.parts[i % SixteenSums<V>::vectors] += slope;
      }
      dcodes[code * search.depth + d] -= sums.total();
    }
  }
}

int64_t search_scratch_bytes(const Operand& x) {
  return 2 * x.shape[1] * code_block_rows * byte_size(DType::f32);
}

}  // namespace

template <>
Kernel make_kernel(const NearestCode& op, const Instruction& instruction) {
  const auto run = [&op, &in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    const CodeSearch search(ctx, in[0], in[1]);
    float* usage = ctx.at(out[2]);
    std::fill_n(usage, search.codes, 0.0F);
    for (int64_t first = 0; first < search.rows; first += code_block_rows) {
      const int64_t count = search.load_block(first);
      const int64_t own = op.skips_own ? first : search.codes;
      CodeChoices choices;
      with_norm(op.norm, [=, &choices]<Distance norm, class V>() {
        choose_codes<norm, V>(search, own, choices);
      });
      for (int64_t i = 0; i < count; ++i) {
        float* distances = ctx.at(out[0]) + 2 * (first + i);
        distances[0] = std::isnan(choices.sum[i]) ? NAN : choices.least[i];
        distances[1] = choices.sum[i];
        ctx.at<int32_t>(out[1])[first + i] = choices.code[i];
        usage[choices.code[i]] += 1;
      }
    }
  };
  return {run, search_scratch_bytes(instruction.inputs[0])};
}

template <>
Kernel make_kernel(const NearestCodeGrad& op, const Instruction& instruction) {
  const auto run = [&op, &in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    const CodeSearch search(ctx, in[1], in[2]);
    float* dcodes = ctx.at(out[1]);
    std::fill_n(dcodes, out[1].size(), 0.0F);
    for (int64_t first = 0; first < search.rows; first += code_block_rows) {
      const int64_t count = search.load_block(first);
      CodeChoices gradients = {};
      for (int64_t i = 0; i < count; ++i) {
        gradients.least[i] = ctx.at(in[0])[2 * (first + i)];
        gradients.sum[i] = ctx.at(in[0])[2 * (first + i) + 1];
        gradients.code[i] = ctx.at<int32_t>(in[3])[first + i];
      }
      with_norm(op.norm, [=, &gradients]<Distance norm, class V>() {
        add_code_gradients<norm, V>(search, gradients, dcodes);
      });
      copy_block({search.block + search.depth * code_block_rows, 1, code_block_rows}, count,
                 search.depth, ctx.at(out[0]) + first * search.depth, search.depth);
    }
  };
  return {run, search_scratch_bytes(instruction.inputs[1])};
}

}  // namespace lockstep::cpu
