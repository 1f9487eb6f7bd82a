#include "backend/cuda/cudnn_plan.hpp"

#include "lockstep/core/format.hpp"

namespace lockstep::cuda {
namespace {

std::string extents_text(const Shape& shape) {
  return fmt::format("{}x{}x{}x{}", shape[0], shape[1], shape[2], shape[3]);
}

CudnnTensor dense_tensor(DType dtype, const Shape& shape) {
  return {dtype, shape, {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1}};
}

}  // namespace

std::string ConvProblem::text() const {
  constexpr const char* passes[] = {"dgrad", "wgrad", "fprop"};
  const auto& [rows, columns] = conv.window;
  return fmt::format("conv {} {} {} * {} stride {},{} padding {},{} dilation {},{} groups {}",
                     passes[result], dtype == DType::f32 && tf32 ? "tf32" : dtype_name(dtype),
                     extents_text(shapes[image]), extents_text(shapes[filter]), rows.stride,
                     columns.stride, rows.padding, columns.padding, rows.dilation, columns.dilation,
                     conv.groups);
}

std::optional<CudnnTensor> AttentionProblem::tensor(Role role) const {
  // A token has `own_heads` of this array among `all_heads`.
  const auto sequence = [&](int64_t tokens, int64_t own_heads, int64_t all_heads) {
    const int64_t width = all_heads * depth;
    return CudnnTensor{
        dtype, {samples, own_heads, tokens, depth}, {tokens * width, depth, width, 1}};
  };
  const int64_t packed_heads = heads + 2 * key_heads;
  if (backward ? role == largest || role == sum : role >= log_sum) {
    return {};
  }
  if (role == q || role == dq) {
    return sequence(queries, heads, packed ? packed_heads : heads);
  }
  if (role == k || role == v || role == dk || role == dv) {
    return sequence(keys, key_heads, packed ? packed_heads : key_heads);
  }
  if (role == y || role == dy) {
    return sequence(queries, heads, heads);
  }
  if (role == largest || role == sum || role == log_sum) {
    return dense_tensor(DType::f32, {samples, heads, queries, 1});
  }
  if (role == kept && dropout > 0) {
    return dense_tensor(dtype, {samples, heads, queries, keys});
  }
  if (role == bias && !bias_shape.empty()) {
    return dense_tensor(DType::f32, bias_shape);
  }
  if (role == shift && !bias_shape.empty()) {
    return dense_tensor(DType::f32, {bias_shape[0], bias_shape[1], queries, 1});
  }
  return {};
}

std::string AttentionProblem::text() const {
  return fmt::format("attention{} {} {} on {} scale {}{}{}{}{}", backward ? "_grad" : "",
                     dtype_name(dtype), extents_text({samples, heads, queries, depth}),
                     extents_text({samples, key_heads, keys, depth}), scale,
                     causal ? " causal" : "", packed ? " packed" : "",
                     dropout > 0 ? fmt::format(" dropout {}", dropout) : "",
                     bias_shape.empty() ? "" : " bias " + extents_text(bias_shape));
}

}  // namespace lockstep::cuda
