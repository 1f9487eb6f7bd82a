// Reduce, Scan, Sort and Scatter. Each takes its elements first to last.

#include <algorithm>
#include <span>
#include <utility>

#include "backend/cpu/kernel.hpp"

namespace lockstep::cpu {
namespace {

template <class T>
using Computed = std::conditional_t<std::is_same_v<T, float>, float, int64_t>;

// The maximum or minimum of each contiguous line, which stays in a register.
template <class T>
void pick_from_rows(Combine how, const Shape& shape, const T* x, T* y, int32_t* places) {
  const int64_t length = shape[1];
  for (int64_t row = 0; row < shape[0]; ++row, x += length) {
    T best = x[0];
    int32_t best_place = 0;
    for (int32_t place = 1; place < length; ++place) {
      const bool wins = displaces(how, x[place], best);
      best = wins ? x[place] : best;
      best_place = wins ? place : best_place;
    }
    y[row] = best;
    places[row] = best_place;
  }
}

template <class T>
void reduce_lines(Combine how, const Shape& shape, const T* x, T* y, int32_t* places) {
  const int64_t inner = shape[2];
  if (inner == 1 && how != Combine::multiply) {
    return pick_from_rows(how, shape, x, y, places);
  }
  for (int64_t outer = 0; outer < shape[0]; ++outer, y += inner, places += inner) {
    std::copy_n(x, inner, y);
    std::fill_n(places, inner, 0);
    x += inner;
    for (int32_t place = 1; place < shape[1]; ++place, x += inner) {
      for (int64_t i = 0; i < inner; ++i) {
        if (how == Combine::multiply) {
          y[i] = cast_to<T>(combined<Computed<T>>(how, y[i], x[i]));
        } else if (displaces(how, x[i], y[i])) {
          y[i] = x[i];
          places[i] = place;
        }
      }
    }
  }
}

template <class T>
void scan_lines(Combine how, const Shape& shape, const T* x, T* y, std::byte* scratch) {
  using Wide = std::conditional_t<std::is_same_v<T, float>, double, int64_t>;
  auto* running = reinterpret_cast<Wide*>(scratch);
  const int64_t inner = shape[2];
  for (int64_t row = 0; row < shape[0] * shape[1]; ++row, x += inner, y += inner) {
    const bool is_first = row % shape[1] == 0;
    for (int64_t i = 0; i < inner; ++i) {
      running[i] = is_first ? x[i] : combined<Wide>(how, running[i], x[i]);
      y[i] = cast_to<T>(running[i]);
    }
  }
}

using KeyAndPlace = std::pair<uint64_t, int32_t>;

template <class T>
void sort_row(const Sort& op, const T* x, std::span<KeyAndPlace> keys, T* y, int32_t* places) {
  for (int32_t i = 0; i < std::ssize(keys); ++i) {
    keys[i] = {op.key(Computed<T>{x[i]}), i};
  }
  std::ranges::sort(keys);
  for (size_t i = 0; i < keys.size(); ++i) {
    places[i] = keys[i].second;
    y[i] = x[keys[i].second];
  }
}

}  // namespace

template <>
Kernel make_kernel(const Reduce& op, const Instruction& instruction) {
  return {[&op, &x = instruction.inputs[0], &out = instruction.outputs](const Context& ctx) {
    const int64_t block = x.shape[1] * x.shape[2];
    ctx.share(x.shape[0], 4 * block, [&](Piece piece) {
      const int64_t in_y = piece.first * x.shape[2];
      visit_dtype(x.dtype, [&]<class T>() {
        reduce_lines(op.how, {piece.count(), x.shape[1], x.shape[2]},
                     ctx.at<T>(x) + piece.first * block, ctx.at<T>(out[0]) + in_y,
                     ctx.at<int32_t>(out[1]) + in_y);
      });
    });
  }};
}

template <>
Kernel make_kernel(const Scan& op, const Instruction& instruction) {
  const Operand& x = instruction.inputs[0];
  const auto run = [&op, &x, &y = instruction.outputs[0]](const Context& ctx) {
    const int64_t block = x.shape[1] * x.shape[2];
    ctx.share(x.shape[0], 4 * block, [&](Piece piece) {
      visit_dtype(x.dtype, [&]<class T>() {
        scan_lines(op.how, {piece.count(), x.shape[1], x.shape[2]},
                   ctx.at<T>(x) + piece.first * block, ctx.at<T>(y) + piece.first * block,
                   piece.scratch);
      });
    });
  };
  return {run, 0, x.shape[2] * int64_t{sizeof(double)}};
}

template <>
Kernel make_kernel(const Sort& op, const Instruction& instruction) {
  const Operand& x = instruction.inputs[0];
  const auto run = [&op, &x, &out = instruction.outputs](const Context& ctx) {
    const int64_t length = x.shape[1];
    ctx.share(x.shape[0], 64 * length, [&](Piece rows) {
      const std::span keys(reinterpret_cast<KeyAndPlace*>(rows.scratch), length);
      visit_dtype(x.dtype, [&]<class T>() {
        for (int64_t at = rows.first * length; at < rows.end * length; at += length) {
          sort_row(op, ctx.at<T>(x) + at, keys, ctx.at<T>(out[0]) + at,
                   ctx.at<int32_t>(out[1]) + at);
        }
      });
    });
  };
  return {run, 0, x.shape[1] * int64_t{sizeof(KeyAndPlace)}};
}

template <>
Kernel make_kernel(const Scatter& op, const Instruction& instruction) {
  return {[&op, &in = instruction.inputs, &table = instruction.outputs[0]](const Context& ctx) {
    const int64_t width = table.shape[1];
    visit_dtype(table.dtype, [&]<class T>() {
      const auto join = [how = op.how](T update, T old) {
        return cast_to<T>(combined<Computed<T>>(how, old, update));
      };
      std::copy_n(ctx.at<T>(in[0]), table.size(), ctx.at<T>(table));
      const T* update = ctx.at<T>(in[2]);
      for (const int64_t row : std::span(ctx.at<int32_t>(in[1]), in[1].size())) {
        if (row >= 0 && row < table.shape[0]) {
          T* target = ctx.at<T>(table) + row * width;
          std::transform(update, update + width, target, target, join);
        }
        update += width;
      }
    });
  }};
}

}  // namespace lockstep::cpu
