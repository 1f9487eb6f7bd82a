#include <utility>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/loops.cuh"
#include "backend/cuda/tuning.hpp"
#include "lockstep/compiler/orders.hpp"

namespace lockstep::cuda {
namespace {

template <int Width>
KERNEL copy_strided(int64_t packs, Copy copy, Floats from, Floats to) {
  if (thread_index() < packs) {
    const LoopPlace place(copy.loops, thread_index() * Width);
    store(to, copy.first[1] + place.at[1], load<Width>(from, copy.first[0] + place.at[0]));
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

Copy::Copy(const Strided& op, const std::string& layer)
    : loops(strided_loops(op, layer)), first{op.offset, 0} {
  int64_t stride = 1;
  for (int axis = loops.axes - 1; axis >= 0; --axis) {
    loops.stride[1][axis] = stride;
    stride *= loops.extent[axis];
  }
}

Copy Copy::reversed() const {
  Copy back = *this;
  std::swap(back.loops.stride[0], back.loops.stride[1]);
  std::swap(back.first[0], back.first[1]);
  return back;
}

void Copy::enqueue(cudaStream_t stream, const Floats& from, const Floats& to) const {
  const int inner = loops.axes - 1;
  const bool in_packs = loops.stride[0][inner] == 1 && loops.stride[1][inner] == 1 &&
                        first[0] % wide == 0 && first[1] % wide == 0;
  const int width = in_packs ? loop_width(loops) : 1;
  const int64_t count = element_count({loops.extent, loops.extent + loops.axes});
  launch_threads(FOR_WIDTH(copy_strided, width), stream, count / width, *this, from, to);
}

void reformat(cudaStream_t stream, const Shape& shape, Order from_order, const Floats& from,
              Order to_order, const Floats& to) {
  if (from_order == to_order || orders_coincide(shape)) {
    Copy({{element_count(shape)}, {1}}, "").enqueue(stream, from, to);
    return;
  }
  const int64_t pixels = shape[2] * shape[3];
  const int64_t rows = to_order == Order::channels_last ? shape[1] : pixels;
  const int64_t columns = to_order == Order::channels_last ? pixels : shape[1];
  const int64_t tiles = shape[0] * ceil_div(rows, tile_edge) * ceil_div(columns, tile_edge);
  launch_blocks(transpose, stream, tiles, rows, columns, from, to);
}

Staged::Staged(const Operand& home, DType format, Order order, Preparation& at)
    : home_(home), used_(home) {
  if (home.format != format || (home.order != order && !orders_coincide(home.shape))) {
    used_ = at.scratch(home.shape, format, order);
  }
}

Floats Staged::fetch(const Call& call) const {
  if (!same_place(home_, used_)) {
    reformat(call.stream, home_.shape, home_.order, call.floats(home_), used_.order, place(call));
  }
  return place(call);
}

void Staged::put_back(const Call& call) const {
  if (!same_place(home_, used_)) {
    reformat(call.stream, home_.shape, used_.order, place(call), home_.order, call.floats(home_));
  }
}

Task prepare(const Strided& op, Preparation& at) {
  const Copy copy(op, at.instruction.layer);
  return {[=](const Call& call) { copy.enqueue(call.stream, call.in(0), call.out(0)); }};
}

Task prepare(const StridedGrad& op, Preparation& at) {
  const Copy copy = Copy(op.copy, at.instruction.layer).reversed();
  const bool leaves_gaps = at.in(0).size() < at.out(0).size();
  return {[=](const Call& call) {
    if (leaves_gaps) {
      call.stream.clear(call.out(0).data, call.out(0).bytes);
    }
    copy.enqueue(call.stream, call.in(0), call.out(0));
  }};
}

Task prepare(const Concat& op, Preparation& at) {
  const Shape& shape = at.out(0).shape;
  const int64_t outer = element_count({shape.begin(), shape.begin() + op.axis});
  std::vector<Copy> copies;
  int64_t offset = 0;
  for (const Operand& input : at.instruction.inputs) {
    const Strided part = {{outer, input.size() / outer}, {at.out(0).size() / outer, 1}, offset};
    copies.push_back(Copy(part, at.instruction.layer).reversed());
    offset += part.shape[1];
  }
  return {[=](const Call& call) {
    for (size_t i = 0; i < copies.size(); ++i) {
      copies[i].enqueue(call.stream, call.in(i), call.out(0));
    }
  }};
}

Task prepare(const Relayout& /*op*/, Preparation& at) {
  return {[from = at.in(0).order, to = at.out(0)](const Call& call) {
    reformat(call.stream, to.shape, from, call.in(0), to.order, call.out(0));
  }};
}

}  // namespace lockstep::cuda
