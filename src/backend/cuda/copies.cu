#include <utility>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/loops.cuh"

namespace lockstep::cuda {
namespace {

template <int Width>
KERNEL copy_strided(int64_t packs, StridedLoops loops, AnyArray from, AnyArray to) {
  if (thread_index() < packs) {
    const LoopPosition place(loops, thread_index() * Width);
    store(to, place.at[1], load<Width>(from, place.at[0]));
  }
}

KERNEL copy_integers(int64_t count, StridedLoops loops, AnyArray from, AnyArray to) {
  if (thread_index() < count) {
    const LoopPosition place(loops, thread_index());
    store_from(to, place.at[1], load_as<int64_t>(from, place.at[0]));
  }
}

constexpr int tile_edge = warp_threads;

// {matrices, rows, columns} -> {matrices, columns, rows}. A block passes one tile through shared
// memory, so that both its reads and its writes are coalesced.
KERNEL transpose(int64_t rows, int64_t columns, AnyArray from, AnyArray to) {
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

void StridedCopy::enqueue(cudaStream_t stream, const AnyArray& from, const AnyArray& to) const {
  const int64_t count = element_count({loops.extent, loops.extent + loops.axes});
  if (!is_float(from.dtype)) {
    return launch_threads(copy_integers, stream, count, loops, from, to);
  }
  const int inner = loops.axes - 1;
  const int width =
      loops.stride[0][inner] == 1 && loops.stride[1][inner] == 1 ? loop_width(loops) : 1;
  launch_threads(FOR_WIDTH(copy_strided, width), stream, count / width, loops, from, to);
}

void reformat(cudaStream_t stream, const Shape& shape, MemoryFormat from_format,
              const AnyArray& from, MemoryFormat to_format, const AnyArray& to) {
  if (from_format == to_format || TensorType{shape}.is_dense(MemoryFormat::channels_last)) {
    StridedCopy({{element_count(shape)}, {1}}, "").enqueue(stream, from, to);
    return;
  }
  const int64_t pixels = shape[2] * shape[3];
  const int64_t rows = to_format == MemoryFormat::channels_last ? shape[1] : pixels;
  const int64_t columns = to_format == MemoryFormat::channels_last ? pixels : shape[1];
  const int64_t tiles = shape[0] * ceil_div(rows, tile_edge) * ceil_div(columns, tile_edge);
  launch_blocks(transpose, stream, tiles, rows, columns, from, to);
}

Converted::Converted(const Operand& original, DType dtype, MemoryFormat format, Setup& setup)
    : original_(original), used_(original) {
  if (original.dtype != dtype || !original.is_dense(format)) {
    used_ = setup.scratch(original.shape, dtype, format);
  }
}

AnyArray Converted::fetch(const Context& ctx) const {
  if (is_copied()) {
    reformat(ctx.stream, original_.shape, original_.format(), ctx.array(original_), used_.format(),
             array(ctx));
  }
  return array(ctx);
}

void Converted::put_back(const Context& ctx) const {
  if (is_copied()) {
    reformat(ctx.stream, original_.shape, used_.format(), array(ctx), original_.format(),
             ctx.array(original_));
  }
}

template <>
Kernel make_kernel(const ViewGrad& op, Setup& setup) {
  const StridedCopy copy = StridedCopy(op.view, setup.instruction.layer).reversed();
  const bool leaves_gaps = setup.in(0).size() < setup.out(0).size();
  return {[=](const Context& ctx) {
    if (leaves_gaps) {
      ctx.stream.clear(ctx.out(0).data, ctx.out(0).bytes);
    }
    copy.enqueue(ctx.stream, ctx.in(0), ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const Concat& op, Setup& setup) {
  const Shape& shape = setup.out(0).shape;
  const int64_t outer = element_count({shape.begin(), shape.begin() + op.axis});
  std::vector<StridedCopy> copies;
  int64_t offset = 0;
  for (const Operand& input : setup.instruction.inputs) {
    const View part = {{outer, input.size() / outer}, {setup.out(0).size() / outer, 1}, offset};
    copies.push_back(StridedCopy(part, setup.instruction.layer).reversed());
    offset += part.shape[1];
  }
  return {[=](const Context& ctx) {
    for (size_t i = 0; i < copies.size(); ++i) {
      copies[i].enqueue(ctx.stream, ctx.in(i), ctx.out(0));
    }
  }};
}

}  // namespace lockstep::cuda
