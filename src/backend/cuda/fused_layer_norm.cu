// Each array is read or written once. An array that a form does not have is empty.

#include "backend/cuda/fused_layer_norm.hpp"

#include "backend/cuda/accumulate.cuh"
#include "backend/cuda/dropout.cuh"
#include "backend/cuda/held_rows.cuh"

namespace lockstep::cuda {
namespace {

// A BranchDropout for one row.
struct RowDropout {
  InlineDropout dropout;
  int64_t sample = 0;
  int64_t row_start = 0;  // in the sample

  __device__ RowDropout(const BranchDropout& op, const GrainConstants* grain, int64_t row,
                        int columns)
      : dropout{op.probability, op.key, grain} {
    if (op.probability > 0) {
      sample = row / op.rows_per_sample;
      row_start = (row - sample * op.rows_per_sample) * columns;
    }
  }

  template <int Width>
  __device__ Pack<Width> apply(int column, const Pack<Width>& pack) const {
    return dropout.apply(sample, row_start + column, pack);
  }
};

struct LayerNormArrays {
  AnyArray x;
  AnyArray weight;
  AnyArray bias;
  AnyArray branch;
  AnyArray y;
  AnyArray mean;
  AnyArray inverse;  // 1 / standard deviation
  AnyArray sum;      // x + dropout(branch)
  AnyArray rounded_y;
};

template <int Width>
KERNEL add_and_layer_norm(HeldRows rows, LayerNorm op, const GrainConstants* grain,
                          LayerNormArrays a) {
  const HeldRow<Width> row(rows, int64_t{blockIdx.x} * rows.rows_per_block());
  StoredPack<Width> stored_x[held_packs] = {};
  StoredPack<Width> stored_branch[held_packs] = {};
  row.fetch(a.x, stored_x);
  row.fetch(a.branch, stored_branch);

  const RowDropout dropout(op.dropout, grain, row.index, rows.columns);
  Pack<Width> x[held_packs] = {};
  float total = 0;
  row.for_packs([&](int pack, int column) {
    x[pack] = stored_x[pack].as_floats(a.x.dtype);
    if (op.adds_residual) {
      x[pack] = x[pack] + dropout.apply(column, stored_branch[pack].as_floats(a.branch.dtype));
      store(a.sum, row.start + column, x[pack]);
    }
    for (int i = 0; i < Width; ++i) {
      // The backward pass reads the sum as it was stored.
      if (a.sum.dtype != DType::f32) {
        x[pack][i] = from_bits(a.sum.dtype, to_bits(a.sum.dtype, x[pack][i]));
      }
      total += x[pack][i];
    }
  });
  const auto count = static_cast<float>(rows.columns);
  const float mean = row.sum(total) / count;
  float squares = 0;
  row.for_packs([&](int pack, int /*column*/) {
    for (int i = 0; i < Width; ++i) {
      x[pack][i] -= mean;
      squares += x[pack][i] * x[pack][i];
    }
  });
  const float inverse = inverse_deviation(row.sum(squares) / count, op.epsilon);

  row.for_packs([&](int pack, int column) {
    const Pack<Width> weights = load<Width>(a.weight, column);
    const Pack<Width> biases = load<Width>(a.bias, column);
    Pack<Width> y;
    for (int i = 0; i < Width; ++i) {
      y[i] = x[pack][i] * inverse * weights[i] + biases[i];
    }
    store(a.y, row.start + column, y);
    if (op.rounds_copy) {
      store(a.rounded_y, row.start + column, y);
    }
  });
  if (row.leads()) {
    store_one(a.mean, row.index, mean);
    store_one(a.inverse, row.index, inverse);
  }
}

struct LayerNormGradArrays {
  AnyArray dy;
  AnyArray x;
  AnyArray weight;
  AnyArray mean;
  AnyArray inverse;
  AnyArray dy_term;
  AnyArray dx_term;
  AnyArray dx;
  AnyArray dbranch;
  Array<float> partials;  // {2 or 3, blocks, columns}: of dweight, dbias and the branch's columns
};

// Adds the sums that the block's threads hold for one of their packs, into the block's row of that
// part of the partial sums.
template <int Width>
__device__ void write_block_sums(const HeldRows& rows, const Array<float>& partials, int part,
                                 int pack, const Pack<Width>& own) {
  const HeldRow<Width> row(rows, 0);
  const Pack<Width> sums = reduce_block(own, Plus{}, rows.lanes);
  if (row.index == 0 && row.column(pack) < rows.columns) {
    store(partials, (int64_t{part} * gridDim.x + blockIdx.x) * rows.columns + row.column(pack),
          sums);
  }
}

// With g = dy * weight: dx = inverse * (g - mean of g - unit x * mean of (g * unit x))
template <int Width>
KERNEL layer_norm_backward(HeldRows rows, LayerNormGrad op, const GrainConstants* grain,
                           LayerNormGradArrays a) {
  // Each thread's sums over its rows. The registers have no room for the third.
  Pack<Width> dweight[held_packs] = {};
  Pack<Width> dbias[held_packs] = {};
  __shared__ Pack<Width> dbranch_sums[held_packs][block_threads];
  for (auto& of_pack : dbranch_sums) {
    of_pack[threadIdx.x] = {};
  }
  const int64_t step = int64_t{gridDim.x} * rows.rows_per_block();
  for (int64_t first = int64_t{blockIdx.x} * rows.rows_per_block(); first < rows.rows;
       first += step) {
    const HeldRow<Width> row(rows, first);
    StoredPack<Width> stored_x[held_packs] = {};
    StoredPack<Width> stored_dy[held_packs] = {};
    StoredPack<Width> term[held_packs] = {};  // of dy, and later of dx
    row.fetch(a.x, stored_x);
    row.fetch(a.dy, stored_dy);
    row.fetch(a.dy_term, term);
    const float mean = row.end > 0 ? load_one(a.mean, row.index) : 0;
    const float inverse = row.end > 0 ? load_one(a.inverse, row.index) : 0;

    Pack<Width> unit_x[held_packs] = {};
    Pack<Width> g[held_packs] = {};
    Pack<2> sums = {};
    row.for_packs([&](int pack, int column) {
      const Pack<Width> x = stored_x[pack].as_floats(a.x.dtype);
      const Pack<Width> weights = load<Width>(a.weight, column);
      Pack<Width> dy = stored_dy[pack].as_floats(a.dy.dtype);
      if (op.adds_to_dy) {
        dy = dy + term[pack].as_floats(a.dy_term.dtype);
      }
      for (int i = 0; i < Width; ++i) {
        unit_x[pack][i] = (x[i] - mean) * inverse;
        g[pack][i] = dy[i] * weights[i];
        dweight[pack][i] += dy[i] * unit_x[pack][i];
        dbias[pack][i] += dy[i];
        sums[0] += g[pack][i];
        sums[1] += g[pack][i] * unit_x[pack][i];
      }
    });
    row.fetch(a.dx_term, term);
    sums = row.sum(sums);
    const float offset = sums[0] / static_cast<float>(rows.columns);
    const float slope = sums[1] / static_cast<float>(rows.columns);

    Pack<Width> dx[held_packs] = {};
    row.for_packs([&](int pack, int column) {
      for (int i = 0; i < Width; ++i) {
        dx[pack][i] = inverse * (g[pack][i] - (offset + slope * unit_x[pack][i]));
      }
      if (op.adds_to_dx) {
        dx[pack] = dx[pack] + term[pack].as_floats(a.dx_term.dtype);
      }
      store(a.dx, row.start + column, dx[pack]);
    });

    // A loop of its own, because the draws need the registers that the last one frees.
    const RowDropout dropout(op.dropout, grain, row.index, rows.columns);
    row.for_packs([&](int pack, int column) {
      const Pack<Width> dbranch = dropout.apply(column, dx[pack]);
      if (op.gives_branch) {
        store(a.dbranch, row.start + column, dbranch);
      }
      if (op.sums_columns) {
        dbranch_sums[pack][threadIdx.x] = dbranch_sums[pack][threadIdx.x] + dbranch;
      }
    });
  }
#pragma unroll
  for (int pack = 0; pack < held_packs; ++pack) {
    if (pack * rows.lanes * Width < rows.columns) {
      write_block_sums(rows, a.partials, 0, pack, dweight[pack]);
      write_block_sums(rows, a.partials, 1, pack, dbias[pack]);
      if (op.sums_columns) {
        write_block_sums(rows, a.partials, 2, pack, dbranch_sums[pack][threadIdx.x]);
      }
    }
  }
}

// One 32-byte sector wide, so that there are many blocks, and many threads for each column.
constexpr int finishing_columns = 8;

// Sums the partials {parts, chunks, columns} over their chunks.
KERNEL finish_layer_norm_backward(int64_t chunks, int columns, Array<float> partials,
                                  SmallResult dweight, SmallResult dbias,
                                  SmallResult dbranch_sums) {
  const int64_t across = ceil_div(columns, finishing_columns);
  const int64_t part = blockIdx.x / across;
  const int64_t column = blockIdx.x % across * finishing_columns + threadIdx.x % finishing_columns;
  const int64_t end = column < columns ? chunks : 0;
  double sum = 0;
#pragma unroll 8
  for (int64_t chunk = threadIdx.x / finishing_columns; chunk < end;
       chunk += block_threads / finishing_columns) {
    sum += partials[(part * chunks + chunk) * columns + column];
  }
  sum = reduce_block(sum, Plus{}, finishing_columns);
  if (threadIdx.x >= finishing_columns || column >= columns) {
    return;
  }
  if (part == 0) {
    dweight.write(column, sum);
  } else if (part == 1) {
    dbias.write(column, sum);
  } else {
    dbranch_sums.write(column, sum);
  }
}

}  // namespace

bool fits_registers(int64_t columns) {
  return columns / width_for(columns) <= int64_t{held_packs} * block_threads;
}

Kernel fused_layer_norm(const LayerNorm& op, Setup& setup) {
  const HeldRows rows(setup.out(0).shape);
  return {[=](const Context& ctx) {
    const LayerNormArrays arrays = {.x = ctx.in(0),
                                    .weight = ctx.in(1),
                                    .bias = ctx.in(2),
                                    .branch = ctx.in(3),
                                    .y = ctx.out(0),
                                    .mean = ctx.out(1),
                                    .inverse = ctx.out(2),
                                    .sum = op.adds_residual ? ctx.out(3) : AnyArray{},
                                    .rounded_y = ctx.out(op.adds_residual ? 4 : 3)};
    LAUNCH_ON(add_and_layer_norm, ctx.stream, rows, op, ctx.grain, arrays);
  }};
}

Kernel fused_layer_norm_grad(const LayerNormGrad& op, Setup& setup) {
  // All blocks run at once on 128 SMs or more, and a thread has rows enough to be worth its trees.
  constexpr int64_t max_blocks = 256;
  constexpr int64_t min_rows_per_thread = 4;
  const HeldRows rows(setup.in(1).shape);
  const int64_t blocks = std::min(max_blocks, ceil_div(rows.blocks(), min_rows_per_thread));
  const int64_t parts = op.sums_columns ? 3 : 2;
  const Operand partials = setup.scratch({parts, blocks, rows.columns}, DType::f32);
  const std::optional<AddGradient> add_weight = setup.epilogue<AddGradient>(1);
  const std::optional<AddGradient> add_bias = setup.epilogue<AddGradient>(2);
  const std::optional<AddGradient> add_sums = setup.epilogue<AddGradient>(3);
  return {[=](const Context& ctx) {
    const LayerNormGradArrays arrays = {.dy = ctx.in(0),
                                        .x = ctx.in(1),
                                        .weight = ctx.in(2),
                                        .mean = ctx.in(3),
                                        .inverse = ctx.in(4),
                                        .dy_term = op.adds_to_dy ? ctx.in(5) : AnyArray{},
                                        .dx_term = ctx.in(op.adds_to_dy ? 6 : 5),
                                        .dx = ctx.out(0),
                                        .dbranch = ctx.out(op.sums_columns ? 4 : 3),
                                        .partials = ctx.array(partials).as<float>()};
    launch_blocks(FOR_WIDTH(layer_norm_backward, rows.width), ctx.stream, blocks, rows, op,
                  ctx.grain, arrays);
    const SmallResult dbias(ctx, 2, add_bias);
    launch_blocks(finish_layer_norm_backward, ctx.stream,
                  parts * ceil_div(rows.columns, finishing_columns), blocks, rows.columns,
                  arrays.partials, SmallResult(ctx, 1, add_weight), dbias,
                  op.sums_columns ? SmallResult(ctx, 3, add_sums) : dbias);
  }};
}

}  // namespace lockstep::cuda
