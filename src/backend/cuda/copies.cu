#include <utility>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/loops.cuh"

namespace lockstep::cuda {
namespace {

template <int Width>
KERNEL copy_strided(int64_t packs, StridedLoops loops, Floats from, Floats to) {
  if (thread_index() < packs) {
    const LoopPlace place(loops, thread_index() * Width);
    store(to, place.at[1], load<Width>(from, place.at[0]));
  }
}

KERNEL copy_integers(int64_t count, StridedLoops loops, Floats from, Floats to) {
  if (thread_index() < count) {
    const LoopPlace place(loops, thread_index());
    store_from(to, place.at[1], load_as<int64_t>(from, place.at[0]));
  }
}

constexpr int tile_edge = warp_threads;

// {matrices, rows, columns} -> {matrices, columns, rows}. A block passes one tile through shared
// memory, so that both its reads and its writes are coalesced.
KERNEL transpose(int64_t rows, int64_t columns, Floats from, Floats to) {
  __shared__ float tile[tile_edge][tile_edge + 1];  // the extra column avoids bank conflicts
  const int64_t across = ceil_div(columns, tile_edge);
  const int64_t down = ceil_div(rows, tile_edge);
  const int64_t left = blockIdx.x % across * tile_edge;
  const int64_t top = blockIdx.x / across % down * tile_edge;
  const int64_t matrix = blockIdx.x / across / down * rows * columns;
  const unsigned lane = threadIdx.x % tile_edge;
  for (unsigned i = threadIdx.x / tile_edge; i < tile_edge; i += block_threads / tile_edge) {
    if (top + i < rows && left + lane < columns) {
      tile[i][lane] = load_one(from, matrix + (top + i) * columns + left + lane);
    }
  }
  __syncthreads();
  for (unsigned i = threadIdx.x / tile_edge; i < tile_edge; i += block_threads / tile_edge) {
    if (left + i < columns && top + lane < rows) {
      store_one(to, matrix + (left + i) * rows + top + lane, tile[lane][i]);
    }
  }
}

}  // namespace

StridedCopy StridedCopy::reversed() const {
  StridedCopy back = *this;
  std::swap(back.loops.stride[0], back.loops.stride[1]);
  std::swap(back.loops.first[0], back.loops.first[1]);
  return back;
}

void StridedCopy::enqueue(cudaStream_t stream, const Floats& from, const Floats& to) const {
  const int64_t count = element_count({loops.extent, loops.extent + loops.axes});
  if (!is_float(from.dtype)) {
    return launch_threads(copy_integers, stream, count, loops, from, to);
  }
  const int inner = loops.axes - 1;
  const int width =
      loops.stride[0][inner] == 1 && loops.stride[1][inner] == 1 ? loop_width(loops) : 1;
  launch_threads(FOR_WIDTH(copy_strided, width), stream, count / width, loops, from, to);
}

void reformat(cudaStream_t stream, const Shape& shape, MemoryFormat from_order, const Floats& from,
              MemoryFormat to_order, const Floats& to) {
  if (from_order == to_order || TensorType{shape}.is_dense(MemoryFormat::channels_last)) {
    StridedCopy({{element_count(shape)}, {1}}, "").enqueue(stream, from, to);
    return;
  }
  const int64_t pixels = shape[2] * shape[3];
  const int64_t rows = to_order == MemoryFormat::channels_last ? shape[1] : pixels;
  const int64_t columns = to_order == MemoryFormat::channels_last ? pixels : shape[1];
  const int64_t tiles = shape[0] * ceil_div(rows, tile_edge) * ceil_div(columns, tile_edge);
  launch_blocks(transpose, stream, tiles, rows, columns, from, to);
}

Staged::Staged(const Operand& home, DType dtype, MemoryFormat order, Preparation& at)
    : home_(home), used_(home) {
  if (home.dtype != dtype || !home.is_dense(order)) {
    used_ = at.scratch(home.shape, dtype, order);
  }
}

Floats Staged::fetch(const Call& call) const {
  if (is_copied()) {
    reformat(call.stream, home_.shape, home_.format(), call.floats(home_), used_.format(),
             place(call));
  }
  return place(call);
}

void Staged::put_back(const Call& call) const {
  if (is_copied()) {
    reformat(call.stream, home_.shape, used_.format(), place(call), home_.format(),
             call.floats(home_));
  }
}

template <>
Task prepare(const ViewGrad& op, Preparation& at) {
  const StridedCopy copy = StridedCopy(op.view, at.instruction.layer).reversed();
  const bool leaves_gaps = at.in(0).size() < at.out(0).size();
  return {[=](const Call& call) {
    if (leaves_gaps) {
      call.stream.clear(call.out(0).data, call.out(0).bytes);
    }
    copy.enqueue(call.stream, call.in(0), call.out(0));
  }};
}

template <>
Task prepare(const Concat& op, Preparation& at) {
  const Shape& shape = at.out(0).shape;
  const int64_t outer = element_count({shape.begin(), shape.begin() + op.axis});
  std::vector<StridedCopy> copies;
  int64_t offset = 0;
  for (const Operand& input : at.instruction.inputs) {
    const View part = {{outer, input.size() / outer}, {at.out(0).size() / outer, 1}, offset};
    copies.push_back(StridedCopy(part, at.instruction.layer).reversed());
    offset += part.shape[1];
  }
  return {[=](const Call& call) {
    for (size_t i = 0; i < copies.size(); ++i) {
      copies[i].enqueue(call.stream, call.in(i), call.out(0));
    }
  }};
}

}  // namespace lockstep::cuda
