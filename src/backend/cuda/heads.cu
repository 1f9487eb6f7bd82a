#include "backend/cuda/heads.hpp"
#include "backend/cuda/kernel.cuh"

namespace lockstep::cuda {
namespace {

// {N, heads, group, length, depth} -> some columns of {N, length, width}
template <int Width>
KERNEL sum_head_groups(int64_t packs, HeadColumns columns, int64_t length, int64_t width,
                       AnyArray split, AnyArray merged) {
  if (thread_index() >= packs) {
    return;
  }
  const int64_t matrix = length * columns.depth;
  const int64_t head = thread_index() * Width / matrix;  // among those of all samples
  const int64_t element = thread_index() * Width % matrix;
  Pack<Width> sum = {};
  for (int64_t member = 0; member < columns.group; ++member) {
    sum = sum + load<Width>(split, (head * columns.group + member) * matrix + element);
  }
  const int64_t row = head / columns.heads * length + element / columns.depth;
  const int64_t first_column = (columns.first + head % columns.heads) * columns.depth;
  store(merged, row * width + first_column + element % columns.depth, sum);
}

}  // namespace

Heads::Heads(const Operand& original, const HeadColumns& columns, DType dtype, Setup& setup)
    : original_(original),
      columns_(columns),
      split_(setup.scratch(
          {original.shape[0], columns.heads, columns.group, original.shape[1], columns.depth},
          dtype)),
      copy_({split_.shape,
             {original.shape[1] * original.shape[2], columns.depth, 0, original.shape[2], 1},
             columns.first * columns.depth},
            setup.instruction.layer) {}

void Heads::split(const Context& ctx) const {
  copy_.enqueue(ctx.stream, ctx.array(original_), ctx.array(split_));
}

void Heads::merge(const Context& ctx) const {
  if (columns_.group == 1) {
    copy_.reversed().enqueue(ctx.stream, ctx.array(split_), ctx.array(original_));
    return;
  }
  const int width = width_for(columns_.depth);
  launch_threads(FOR_WIDTH(sum_head_groups, width), ctx.stream,
                 split_.size() / columns_.group / width, columns_, original_.shape[1],
                 original_.shape[2], ctx.array(split_), ctx.array(original_));
}

Triple::Triple(const Attention& op, const Operand* operands, DType query_dtype, DType key_dtype,
               Setup& setup) {
  const int64_t depth = op.depth(operands[0].shape);
  arrays_.emplace_back(operands[0], HeadColumns{0, op.heads, 1, depth}, query_dtype, setup);
  for (const Part part : {key_part, value_part}) {
    const HeadColumns columns = {op.first_head(part), op.key_heads(), op.group, depth};
    arrays_.emplace_back(operands[op.packed ? 0 : part], columns, key_dtype, setup);
  }
}

}  // namespace lockstep::cuda
