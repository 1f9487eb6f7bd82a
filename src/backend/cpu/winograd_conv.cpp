// 3x3 convolutions of stride 1. A block of tiles is taken to the 36 points of winograd_tiles.hpp,
// and at each point one matrix product sums over the channels or, for the weights, over the tiles.
// Block edges follow from the shapes alone.

#include <algorithm>

#include "backend/cpu/conv.hpp"
#include "backend/cpu/gemm.hpp"
#include "backend/cpu/partial_sums.hpp"
#include "backend/cpu/winograd_tiles.hpp"

namespace lockstep::cpu {
namespace {

using winograd::point_side;
using winograd::points;
using winograd::tile_side;
using winograd::transform_square;

constexpr int64_t line_floats = 16;

// Rounds up to an odd number of cache lines, so that the points use different cache sets.
int64_t spread_out(int64_t floats) {
  return (ceil_div(floats, line_floats) | 1) * line_floats;
}

// The 4x4 tiles that cover a stack of maps, sample by sample and row by row.
struct Tiles {
  int64_t down;
  int64_t across;
  int64_t count;

  explicit Tiles(const MapSizes& map)
      : down(ceil_div(map.height, tile_side)),
        across(ceil_div(map.width, tile_side)),
        count(map.samples * down * across) {}

  // Calls visit(place in the block, sample, first row, first column).
  template <class Visit>
  LOCKSTEP_INLINE void for_each(int64_t first, int64_t size, Visit visit) const {
    int64_t sample = first / across / down;
    int64_t row = first / across % down;
    int64_t column = first % across;
    for (int64_t at = 0; at < size; ++at) {
      visit(at, sample, row * tile_side, column * tile_side);
      if (++column == across) {
        column = 0;
        if (++row == down) {
          row = 0;
          ++sample;
        }
      }
    }
  }
};

// A matrix for each point, with its rows padded to whole vectors.
struct PointMatrices {
  int64_t row_stride;
  int64_t point_stride;
  float* data = nullptr;

  PointMatrices(int64_t rows, int64_t columns)
      : row_stride(round_up(columns, max_lanes)), point_stride(spread_out(rows * row_stride)) {}

  int64_t floats() const { return points * point_stride; }
  float* at(int point) const { return data + point * point_stride; }

  PointMatrices in(float* memory) const {
    PointMatrices placed = *this;
    placed.data = memory;
    return placed;
  }
};

struct Margins {
  int64_t top;
  int64_t left;
};

struct TileBlock {
  Tiles tiles;
  int64_t first;
  int64_t size;
};

// Takes the square at each tile, moved up and left by the margins, to the points. Of each pixel it
// takes `channels`.
template <class Rule>
void to_points(const float* maps, MapSizes map, int64_t channels, Margins margins, TileBlock block,
               PointMatrices matrices) {
  with_simd([=, first_point = matrices.data]<class V>() {
    const int64_t row_floats = map.width * map.channels;
    const auto visit = [&](int64_t at, int64_t sample, int64_t row, int64_t column) {
      const int64_t top = row - margins.top;
      const int64_t left = column - margins.left;
      const int64_t corner = map.offset(sample, top, left);
      const auto transform = [&](auto is_inside) {
        for_each_vector<V>(channels, [&](int64_t c) {
          float* to = first_point + at * matrices.row_stride + c;
          transform_square<Rule, V>(
              [&](int64_t i, int64_t j) {
                const int64_t offset = corner + c + j * map.channels + i * row_floats;
                return is_inside(i, j) ? load<V>(maps + offset) : V{};
              },
              [&](int64_t i, int64_t j, const V& values) {
                store(to + (i * point_side + j) * matrices.point_stride, values);
              });
        });
      };
      if (top >= 0 && left >= 0 && top + Rule::from <= map.height &&
          left + Rule::from <= map.width) {
        transform([](int64_t /*i*/, int64_t /*j*/) { return true; });
      } else {
        transform([&](int64_t i, int64_t j) {
          return uint64_t(left + j) < uint64_t(map.width) &&
                 uint64_t(top + i) < uint64_t(map.height);
        });
      }
    };
    block.tiles.for_each(block.first, block.size, visit);
  });
}

void from_points(PointMatrices matrices, TileBlock block, MapSizes map, float* maps) {
  with_simd([=, first_point = matrices.data]<class V>() {
    const auto visit = [&](int64_t at, int64_t sample, int64_t row, int64_t column) {
      const int64_t rows = map.height - row;
      const int64_t columns = map.width - column;
      for_each_vector<V>(map.channels, [&](int64_t c) {
        const float* from = first_point + at * matrices.row_stride + c;
        float* corner = maps + map.offset(sample, row, column) + c;
        transform_square<winograd::Gather<tile_side>, V>(
            [&](int64_t i, int64_t j) {
              return load<V>(from + (i * point_side + j) * matrices.point_stride);
            },
            [&](int64_t i, int64_t j, const V& values) {
              if (i < rows && j < columns) {
                store(corner + map.offset(0, i, j), values);
              }
            });
      });
    };
    block.tiles.for_each(block.first, block.size, visit);
  });
}

constexpr std::array<float, points> scale_by_point = [] {
  std::array<float, points> scales = {};
  for (int point = 0; point < points; ++point) {
    scales[point] = static_cast<float>(winograd::point_scales[point / point_side] *
                                       winograd::point_scales[point % point_side]);
  }
  return scales;
}();

// The panels of a matrix {inputs, outputs} for each point. The input gradient is a convolution
// too, with the weights transposed and flipped.
void pack_points(const float* weights, int64_t inputs, int64_t outputs, bool backward, int64_t part,
                 float* to) {
  const int64_t width = panel_width();
  const int64_t point_stride = spread_out(packed_floats(inputs, outputs));
  with_simd([=]<class V>() {
    const int64_t end = std::min(outputs, (part + 1) * widest_panel);
    for (int64_t first = part * widest_panel; first < end; first += lanes_of<V>) {
      const int64_t count = std::min(lanes_of<V>, outputs - first);
      for (int64_t input = 0; input < inputs; ++input) {
        float taps[9][lanes_of<V>] = {};
        for (int64_t lane = 0; lane < count; ++lane) {
          const int64_t output = first + lane;
          const int64_t filter = backward ? input * outputs + output : output * inputs + input;
          for (int tap = 0; tap < 9; ++tap) {
            taps[tap][lane] = weights[filter * 9 + tap];
          }
        }
        float* row = to + (first / width * inputs + input) * width + first % width;
        transform_square<winograd::Evaluate<3>, V>(
            [&](int i, int j) { return load<V>(taps[backward ? 8 - i * 3 - j : i * 3 + j]); },
            [&](int i, int j, const V& values) {
              const int point = i * point_side + j;
              store(row + point * point_stride, values * scale_by_point[point]);
            });
      }
    }
  });
}

// From a matrix {filters, channels} for each point.
void points_to_filters(PointMatrices sums, Piece filters, int64_t channels, float* gradient) {
  with_simd([=, first_point = sums.data]<class V>() {
    for (int64_t filter = filters.first; filter < filters.end; ++filter) {
      for_each_vector<V>(channels, [&](int64_t c) {
        const float* from = first_point + filter * sums.row_stride + c;
        float taps[9][lanes_of<V>];
        transform_square<winograd::Gather<3>, V>(
            [&](int i, int j) {
              const int point = i * point_side + j;
              return load<V>(from + point * sums.point_stride) * scale_by_point[point];
            },
            [&](int i, int j, const V& values) { store(taps[i * 3 + j], values); });
        float* to = gradient + (filter * channels + c) * 9;
#pragma GCC unroll 1
        for (int64_t lane = 0; lane < lanes_of<V>; ++lane) {
          for (int tap = 0; tap < 9; ++tap) {
            to[lane * 9 + tap] = taps[tap][lane];
          }
        }
      });
    }
  });
}

// Few enough for the block to stay in the cache, and enough to be worth a pass over the weights.
int64_t tiles_in_block(const Tiles& tiles, int64_t most, int64_t threads = 1) {
  return round_up(ceil_div(tiles.count, round_up(ceil_div(tiles.count, most), threads)), 6);
}

int64_t tile_cost(const ConvSizes& sizes) {
  return points *
         (product_cost(sizes.x.channels * sizes.y.channels) + sizes.x.channels + sizes.y.channels);
}

Kernel convolve_by_points(const ConvSizes& sizes, bool forward, const Instruction& instruction,
                          PackedWeights& packed) {
  const MapSizes in = forward ? sizes.x : sizes.y;
  const MapSizes out = forward ? sizes.y : sizes.x;
  const auto margin = [&](const WindowDim& dim) { return forward ? dim.padding : 2 - dim.padding; };
  const Margins margins = {margin(sizes.window.rows), margin(sizes.window.columns)};
  const int64_t weights_stride = spread_out(packed_floats(in.channels, out.channels));
  const auto pack = [=](const float* plain, float* copy, int part) {
    pack_points(plain, in.channels, out.channels, !forward, part, copy);
  };
  const auto weights = packed.add(instruction.inputs[1], forward ? "points" : "points, flipped",
                                  points * weights_stride, pack,
                                  static_cast<int>(ceil_div(out.channels, widest_panel)));
  const Tiles tiles(out);
  const int64_t most_tiles = std::clamp<int64_t>(in.channels, 36, 96);
  const PointMatrices input_sizes(tiles_in_block(tiles, most_tiles), in.channels);
  const PointMatrices output_sizes(tiles_in_block(tiles, most_tiles), out.channels);
  ScratchPlan plan(weights.scratch_bytes);
  const auto input_memory = plan.take_per_thread(input_sizes.floats());
  const auto output_memory = plan.take_per_thread(output_sizes.floats());
  return plan.kernel([=, &instruction](const Context& ctx) {
    const float* filters = weights.find(ctx);
    const int64_t size = tiles_in_block(tiles, most_tiles, ctx.team.size);
    ctx.share(ceil_div(tiles.count, size), size * tile_cost(sizes), [&](Piece blocks) {
      const PointMatrices inputs = input_sizes.in(input_memory.in(blocks.scratch));
      const PointMatrices outputs = output_sizes.in(output_memory.in(blocks.scratch));
      for (int64_t first = blocks.first * size; first < blocks.end * size; first += size) {
        const TileBlock block = {tiles, first, std::min(size, tiles.count - first)};
        to_points<winograd::InputToPoints>(ctx.at(instruction.inputs[0]), in, in.channels, margins,
                                           block, inputs);
        for (int point = 0; point < points; ++point) {
          multiply_small(
              {block.size, out.channels, in.channels, outputs.at(point), outputs.row_stride},
              {inputs.at(point), inputs.row_stride},
              packed_panels(filters + point * weights_stride, in.channels));
        }
        from_points(outputs, block, out, ctx.at(instruction.outputs[0]));
      }
    });
  });
}

Kernel winograd_weight_grad(const ConvSizes& sizes, const Instruction& instruction) {
  const Margins margins = {sizes.window.rows.padding, sizes.window.columns.padding};
  const int64_t filters = sizes.y.channels;
  const int64_t channels = sizes.x.channels;
  const Tiles tiles(sizes.y);
  const int64_t size = tiles_in_block(tiles, 96);
  const PointMatrices x_sizes(size, channels);
  const PointMatrices dy_sizes(size, filters);
  const PointMatrices sum_sizes(filters, channels);
  ScratchPlan plan;
  const auto x_memory = plan.take_per_thread(x_sizes.floats());
  const auto dy_memory = plan.take_per_thread(dy_sizes.floats());
  const PartialSums partial(plan, ceil_div(tiles.count, size), sum_sizes.floats());
  return plan.kernel([=, &instruction](const Context& ctx) {
    const auto add_block = [&](const PartialSums::Step& step) {
      const int64_t first = step.block * size;
      const TileBlock block = {tiles, first, std::min(size, tiles.count - first)};
      const int64_t filter = step.first_of(filters, max_lanes);
      const int64_t own = step.end_of(filters, max_lanes) - filter;
      const PointMatrices x = x_sizes.in(x_memory.in(step.scratch));
      const PointMatrices dy = dy_sizes.in(dy_memory.in(step.scratch));
      const PointMatrices sums = sum_sizes.in(step.sums + filter * sum_sizes.row_stride);
      to_points<winograd::InputToPoints>(ctx.at(instruction.inputs[0]), sizes.x, channels, margins,
                                         block, x);
      to_points<winograd::Evaluate<tile_side>>(ctx.at(instruction.inputs[1]) + filter, sizes.y, own,
                                               {0, 0}, block, dy);
      for (int point = 0; point < points; ++point) {
        multiply_small({own, channels, block.size, sums.at(point), sums.row_stride, step.adds},
                       {dy.at(point), 1, dy.row_stride},
                       panels_in_place(x.at(point), x.row_stride));
      }
    };
    // Each slice transforms all of x, and must hold a whole vector of filters.
    const int64_t max_slices = std::max<int64_t>(filters / (2 * max_lanes), 1);
    float* sums = partial.sum(ctx, size * tile_cost(sizes), max_slices, add_block);
    ctx.share(filters, 2 * channels * points, [&](Piece piece) {
      points_to_filters(sum_sizes.in(sums), piece, channels, ctx.at(instruction.outputs[0]));
    });
  });
}

// With fewer channels, smaller maps or fewer tiles, the transforms and the passes over four times
// the weights cost more than they save.
bool suits_winograd(const ConvSizes& sizes) {
  const auto fits = [](const WindowDim& dim) {
    return dim.size == 3 && dim.stride == 1 && dim.dilation == 1;
  };
  const Tiles tiles(sizes.y);
  return sizes.groups == 1 && fits(sizes.window.rows) && fits(sizes.window.columns) &&
         std::min(sizes.x.channels, sizes.y.channels) >= 16 &&
         sizes.y.pixels() >= 8 * tiles.down * tiles.across &&
         tiles.count * 32 >= std::max(sizes.x.channels, sizes.y.channels);
}

}  // namespace

const ConvMethod winograd_conv = {suits_winograd, convolve_by_points, winograd_weight_grad};

}  // namespace lockstep::cpu
