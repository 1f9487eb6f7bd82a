// Reduce, Scan, Sort and Scatter. T is the type that a kernel computes in: float or int64_t.

#include <algorithm>
#include <bit>

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/kernel.hpp"

namespace lockstep::cuda {
namespace {

// {outer, length, inner} as outer x inner lines.
struct Lines {
  int64_t count;
  int64_t length;
  int64_t inner;

  __device__ int64_t at(int64_t line, int64_t place) const {
    return (line / inner * length + place) * inner + line % inner;
  }
};

Lines lines_of(const Shape& shape) {
  return {shape[0] * shape[2], shape[1], shape[2]};
}

template <class T>
struct Reduced {
  T value;
  int32_t place;  // -1 before the first element
};

template <class T>
struct Join {
  Combine how;

  __device__ Reduced<T> operator()(const Reduced<T>& a, const Reduced<T>& b) const {
    if (a.place < 0 || b.place < 0) {
      return a.place < 0 ? b : a;
    }
    if (how == Combine::multiply) {
      return {combined(how, a.value, b.value), 0};
    }
    const bool b_wins =
        b.place > a.place ? displaces(how, b.value, a.value) : !displaces(how, a.value, b.value);
    return b_wins ? b : a;
  }
};

// A block takes `lanes` lines side by side, and its other threads share their elements.
template <class T>
KERNEL reduce_lines(Lines lines, int lanes, Combine how, AnyArray x, AnyArray y,
                    Array<int32_t> places) {
  const int64_t line = int64_t{blockIdx.x} * lanes + threadIdx.x % lanes;
  const Join<T> join = {how};
  Reduced<T> own = {0, -1};
  for (int64_t place = threadIdx.x / lanes; line < lines.count && place < lines.length;
       place += block_threads / lanes) {
    own = join(own, {load_as<T>(x, lines.at(line, place)), static_cast<int32_t>(place)});
  }
  own = reduce_block(own, join, lanes);
  if (line < lines.count && static_cast<int>(threadIdx.x) < lanes) {
    store_from(y, line, own.value);
    places[line] = own.place;
  }
}

template <class T, class Wide>
KERNEL scan_lines(int64_t count, Lines lines, Combine how, AnyArray x, AnyArray y) {
  Wide running = 0;
  for (int64_t place = 0; thread_index() < count && place < lines.length; ++place) {
    const int64_t at = lines.at(thread_index(), place);
    const Wide value = load_as<T>(x, at);
    running = place == 0 ? value : combined(how, running, value);
    store_from(y, at, static_cast<T>(running));
  }
}

struct Keyed {
  uint64_t key;
  int64_t place;  // in its row
};

template <class T>
KERNEL make_keys(int64_t count, int64_t length, Sort op, AnyArray x, Array<Keyed> keys) {
  if (thread_index() < count) {
    keys[thread_index()] = {op.key(load_as<T>(x, thread_index())), thread_index() % length};
  }
}

// Merges each pair of sorted runs. An element finds its place by a search in the other run.
KERNEL merge_runs(int64_t count, int64_t length, int64_t run, Array<Keyed> from, Array<Keyed> to) {
  if (thread_index() >= count) {
    return;
  }
  const int64_t place = thread_index() % length;
  const int64_t row = thread_index() - place;
  const int64_t left = place - place % (2 * run);
  const bool is_left = place < left + run;
  const int64_t other = is_left ? left + run : left;
  const Keyed own = from[thread_index()];
  int64_t low = other;
  int64_t high = other + run < length ? other + run : length;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    const uint64_t key = from[row + middle].key;
    const bool goes_first = is_left ? key < own.key : key <= own.key;
    low = goes_first ? middle + 1 : low;
    high = goes_first ? high : middle;
  }
  to[row + left + place % run + low - other] = own;
}

// Sorts the rows of input `input`, in the scratch.
class RowSorter {
 public:
  RowSorter(size_t input, Setup& setup)
      : input_(input),
        count_(setup.in(input).size()),
        length_(setup.in(input).shape.back()),
        keys_{setup.scratch_for<Keyed>(count_), setup.scratch_for<Keyed>(count_)} {}

  Array<Keyed> sort(const Context& ctx, const Sort& op) const {
    Array<Keyed> from = ctx.array(keys_[0]).as<Keyed>();
    Array<Keyed> to = ctx.array(keys_[1]).as<Keyed>();
    const AnyArray x = ctx.in(input_);
    launch_threads(is_float(x.dtype) ? make_keys<float> : make_keys<int64_t>, ctx.stream, count_,
                   length_, op, x, from);
    for (int64_t run = 1; run < length_; run *= 2) {
      launch_threads(merge_runs, ctx.stream, count_, length_, run, from, to);
      std::swap(from, to);
    }
    return from;
  }

 private:
  size_t input_;
  int64_t count_;
  int64_t length_;
  Operand keys_[2];
};

template <class T>
KERNEL write_sorted(int64_t count, int64_t length, Array<Keyed> keys, AnyArray x, AnyArray y,
                    Array<int32_t> places) {
  if (const int64_t at = thread_index(); at < count) {
    places[at] = static_cast<int32_t>(keys[at].place);
    store_from(y, at, load_as<T>(x, at - at % length + keys[at].place));
  }
}

// A thread has one element of the table. It searches the sorted indices for its row's updates.
template <class T>
KERNEL scatter_sorted(int64_t count, int64_t width, int64_t places, Combine how, Array<Keyed> keys,
                      AnyArray table, AnyArray updates, AnyArray y) {
  const int64_t at = thread_index();
  if (at >= count) {
    return;
  }
  const uint64_t key = Sort{}.key(at / width);
  int64_t low = 0;
  for (int64_t high = places; low < high;) {
    const int64_t middle = (low + high) / 2;
    const bool is_before = keys[middle].key < key;
    low = is_before ? middle + 1 : low;
    high = is_before ? high : middle;
  }
  T value = load_as<T>(table, at);
  for (; low < places && keys[low].key == key; ++low) {
    value = combined(how, value, load_as<T>(updates, keys[low].place * width + at % width));
  }
  store_from(y, at, value);
}

}  // namespace

template <>
Kernel make_kernel(const Reduce& op, Setup& setup) {
  const Lines lines = lines_of(setup.in(0).shape);
  // About eight elements for each thread; where lines lie side by side, a warp reads across them.
  const int64_t sharing = std::bit_ceil<uint64_t>(ceil_div(lines.length, 8));
  const int64_t across = std::bit_floor<uint64_t>(std::min<int64_t>(lines.inner, warp_threads));
  const auto lanes = static_cast<int>(std::max(block_threads / sharing, across));
  const auto kernel = is_float(setup.in(0).dtype) ? reduce_lines<float> : reduce_lines<int64_t>;
  return {[=](const Context& ctx) {
    launch_blocks(kernel, ctx.stream, ceil_div(lines.count, lanes), lines, lanes, op.how, ctx.in(0),
                  ctx.out(0), ctx.out(1).as<int32_t>());
  }};
}

template <>
Kernel make_kernel(const Scan& op, Setup& setup) {
  const Lines lines = lines_of(setup.in(0).shape);
  const auto kernel =
      is_float(setup.in(0).dtype) ? scan_lines<float, double> : scan_lines<int64_t, int64_t>;
  return {[=](const Context& ctx) {
    launch_threads(kernel, ctx.stream, lines.count, lines, op.how, ctx.in(0), ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const Sort& op, Setup& setup) {
  const Operand& x = setup.in(0);
  const auto kernel = is_float(x.dtype) ? write_sorted<float> : write_sorted<int64_t>;
  return {[op, kernel, sorter = RowSorter(0, setup), count = x.size(),
           length = x.shape[1]](const Context& ctx) {
    launch_threads(kernel, ctx.stream, count, length, sorter.sort(ctx, op), ctx.in(0), ctx.out(0),
                   ctx.out(1).as<int32_t>());
  }};
}

template <>
Kernel make_kernel(const Scatter& op, Setup& setup) {
  const Operand& table = setup.in(0);
  const auto kernel = is_float(table.dtype) ? scatter_sorted<float> : scatter_sorted<int64_t>;
  return {[op, kernel, sorter = RowSorter(1, setup), count = table.size(), width = table.shape[1],
           places = setup.in(1).size()](const Context& ctx) {
    launch_threads(kernel, ctx.stream, count, width, places, op.how, sorter.sort(ctx, {}),
                   ctx.in(0), ctx.in(2), ctx.out(0));
  }};
}

}  // namespace lockstep::cuda
