// The nearest code of each vector. Distances are computed where they are used, and never stored.

#include "backend/cuda/kernel.hpp"
#include "backend/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

struct Gap {
  float distance;
  int64_t widest;  // the first of the largest differences
};

struct CodeSpace {
  Distance norm;
  int64_t depth;
  AnyArray x;
  AnyArray codes;

  __device__ float difference(int64_t vector, int64_t code, int64_t d) const {
    return load_one(x, vector * depth + d) - load_one(codes, code * depth + d);
  }

  __device__ Gap gap(int64_t vector, int64_t code) const {
    float sum = 0;
    Gap widest = {0, 0};
    for (int64_t d = 0; d < depth; ++d) {
      const float size = fabsf(difference(vector, code, d));
      sum += norm == Distance::two ? size * size : size;
      widest = size > widest.distance ? Gap{size, d} : widest;
    }
    if (norm == Distance::infinity) {
      return {std::isnan(sum) ? sum : widest.distance, widest.widest};
    }
    return {norm == Distance::two ? sqrtf(sum) : sum, 0};
  }

  // Of the distance, along difference d.
  __device__ float slope(int64_t vector, int64_t code, const Gap& gap, int64_t d) const {
    const float own = difference(vector, code, d);
    if (norm == Distance::two) {
      return gap.distance > 0 ? own / gap.distance : 0.0F;
    }
    return norm == Distance::one || d == gap.widest ? Abs{}.derivative(own) : 0.0F;
  }
};

// The rows are the vectors, and the columns the codes.
KERNEL find_nearest(Rows rows, CodeSpace space, bool skips_own, AnyArray distances,
                    Array<int32_t> nearest) {
  const Row row(rows);
  Peak best = {-INFINITY, 0};  // of the negated distances
  float sum = 0;
  for (int64_t code = row.first; code < row.end; code += row.step) {
    const float distance = space.gap(row.index, code).distance;
    sum += distance;
    if (!skips_own || code != row.index) {
      best = Higher{}(best, {-distance, static_cast<int32_t>(code)});
    }
  }
  best = row.reduce(best, Higher{});
  sum = row.reduce(sum, Plus{});
  if (row.leads()) {
    store<2>(distances, 2 * row.index, {{-best.value, sum}});
    nearest[row.index] = best.index;
  }
}

// The rows are the codes, and the columns the vectors.
KERNEL count_usage(Rows rows, Array<int32_t> nearest, AnyArray usage) {
  const Row row(rows);
  int64_t count = 0;
  for (int64_t vector = row.first; vector < row.end; vector += row.step) {
    count += nearest[vector] == row.index ? 1 : 0;
  }
  count = row.reduce(count, Plus{});
  if (row.leads()) {
    store_one(usage, row.index, static_cast<float>(count));
  }
}

constexpr int axes_at_once = 8;

// The rows are the vectors and the columns the codes, or with `of_codes` the other way round.
KERNEL distance_gradient(Rows rows, bool of_codes, CodeSpace space, AnyArray ddistances,
                         Array<int32_t> nearest, AnyArray gradient) {
  const Row row(rows);
  for (int64_t first = 0; first < space.depth; first += axes_at_once) {
    Pack<axes_at_once> sums = {};
    for (int64_t other = row.first; other < row.end; other += row.step) {
      const int64_t vector = of_codes ? other : row.index;
      const int64_t code = of_codes ? row.index : other;
      const Pack<2> weights = load<2>(ddistances, 2 * vector);
      const float weight = weights[1] + (nearest[vector] == code ? weights[0] : 0.0F);
      if (weight == 0) {
        continue;
      }
      const Gap gap = space.gap(vector, code);
#pragma unroll
      for (int i = 0; i < axes_at_once; ++i) {
        if (first + i < space.depth) {
          sums[i] += (of_codes ? -weight : weight) * space.slope(vector, code, gap, first + i);
        }
      }
    }
    sums = row.reduce(sums, Plus{});
#pragma unroll
    for (int i = 0; i < axes_at_once; ++i) {
      if (row.leads() && first + i < space.depth) {
        store_one(gradient, row.index * space.depth + first + i, sums[i]);
      }
    }
  }
}

}  // namespace

template <>
Kernel make_kernel(const NearestCode& op, Setup& setup) {
  const int64_t depth = setup.in(0).shape[1];
  const Rows vectors = split_rows(setup.in(0).shape[0], setup.in(1).shape[0], 1);
  const Rows codes = split_rows(vectors.columns, vectors.rows, 1);
  return {[=](const Context& ctx) {
    const CodeSpace space = {op.norm, depth, ctx.in(0), ctx.in(1)};
    const Array<int32_t> nearest = ctx.out(1).as<int32_t>();
    launch_blocks(find_nearest, ctx.stream, vectors.blocks(), vectors, space, op.skips_own,
                  ctx.out(0), nearest);
    launch_blocks(count_usage, ctx.stream, codes.blocks(), codes, nearest, ctx.out(2));
  }};
}

template <>
Kernel make_kernel(const NearestCodeGrad& op, Setup& setup) {
  const int64_t depth = setup.in(1).shape[1];
  const Rows vectors = split_rows(setup.in(1).shape[0], setup.in(2).shape[0], 1);
  const Rows codes = split_rows(vectors.columns, vectors.rows, 1);
  return {[=](const Context& ctx) {
    const CodeSpace space = {op.norm, depth, ctx.in(1), ctx.in(2)};
    for (const bool of_codes : {false, true}) {
      const Rows& rows = of_codes ? codes : vectors;
      launch_blocks(distance_gradient, ctx.stream, rows.blocks(), rows, of_codes, space, ctx.in(0),
                    ctx.in(3).as<int32_t>(), ctx.out(of_codes ? 1 : 0));
    }
  }};
}

}  // namespace lockstep::cuda
