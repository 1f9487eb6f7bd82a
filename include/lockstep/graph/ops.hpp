#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "lockstep/core/tensor.hpp"
#include "lockstep/graph/elementwise.hpp"

// Every op, with its (inputs) -> outputs. Shapes are PyTorch's: feature maps are {N, C, H, W}.
// Values are f32 unless marked. How they lie in memory is settled later, by lower().

namespace lockstep {

// (a {..., M, K}, b {..., K, N}) -> {..., M, N}, after the transpositions. The leading axes are the
// same in all three. lower() may fold in a third input, a bias {N} for every row.
struct MatMul {
  static constexpr const char* name = "matmul";
  bool transpose_a = false;
  bool transpose_b = false;
};

// A sliding window along one axis.
struct WindowDim {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  LOCKSTEP_PORTABLE int64_t outputs(int64_t inputs) const {
    const int64_t room = inputs + 2 * padding - dilation * (size - 1) - 1;
    return room < 0 ? 0 : room / stride + 1;
  }

  // May lie in the padding.
  LOCKSTEP_PORTABLE int64_t input_at(int64_t output, int64_t tap) const {
    return output * stride - padding + tap * dilation;
  }
};

struct Window {
  WindowDim rows;
  WindowDim columns;
};

// (x {N, C, H, W}, weights {K, C/groups, R, S}) -> {N, K, P, Q}
struct Conv {
  static constexpr const char* name = "conv";
  Window window;
  int64_t groups = 1;
};

// (dy, weights) -> dx. In a forward pass it is the transposed convolution.
struct ConvInputGrad {
  static constexpr const char* name = "conv_input_grad";
  Conv conv;
  Shape input;
};

// (x, dy) -> dweights
struct ConvWeightGrad {
  static constexpr const char* name = "conv_weight_grad";
  Conv conv;
};

// (x) -> y, choice (i32: the winning tap, row * columns.size + column). Of equal values the first
// wins; a NaN beats every number.
struct MaxPool {
  static constexpr const char* name = "max_pool";
  Window window;
};

// (dy, choice) -> dx
struct MaxPoolGrad {
  static constexpr const char* name = "max_pool_grad";
  Window window;
  Shape input;
};

// (x {N, C} or {N, C, H, W}, gain {C}, bias {C}) -> y, mean {C}, biased variance {C}, over this
// grain alone.
struct BatchNorm {
  static constexpr const char* name = "batch_norm";
  float epsilon = 1e-5F;
  // The rest is set by lower(), which folds in the ops that follow; see device/schedule.hpp.
  bool relu = false;
  float ceiling = INFINITY;  // of the ReLU: 6 for ReLU6
  bool adds_residual = false;
  bool pools = false;  // a 2x2 max pool of stride 2
};

// (dy, x, gain, bias, mean, variance) -> dx, dgain, dbias. With `relu`, dy is the gradient of the
// ReLU's output, and the mask is computed again from x.
struct BatchNormGrad {
  static constexpr const char* name = "batch_norm_grad";
  BatchNorm norm;
};

// (x {..., C}, gain {C}, bias {C}) -> y, mean {rows}, 1 / sqrt(biased variance + epsilon) {rows}
struct LayerNorm {
  static constexpr const char* name = "layer_norm";
  float epsilon = 1e-5F;
};

// (dy, x, gain, mean, inverse deviation) -> dx, dgain, dbias
struct LayerNormGrad {
  static constexpr const char* name = "layer_norm_grad";
};

// (x) -> the softmax along the last axis, or its logarithm.
struct Softmax {
  static constexpr const char* name = "softmax";
  bool logarithm = false;
};

// (dy, y) -> dx
struct SoftmaxGrad {
  static constexpr const char* name = "softmax_grad";
  bool logarithm = false;
};

// (q {N, T, heads * D}, k {N, S, heads * D}, v as k, and optionally a bias) -> y as q, and each
// row's normaliser {N, heads, T, 2}, as CrossEntropy has it: beside a mask of -1e9, one number
// would lose the sum. With `packed`, one input {N, T, 3 * heads * D} holds q, k and v side by side.
// The bias has four axes, broadcasts to {N, heads, T, S}, is added to the scaled scores and has no
// gradient. It may hold -Inf, but must leave each query a key.
struct Attention {
  static constexpr const char* name = "attention";
  int64_t heads = 1;
  float scale = 1;
  bool causal = false;  // query t sees the keys up to t + S - T
  bool packed = false;

  int sources() const { return packed ? 1 : 3; }
};

// (dy, y, normaliser, the attention's inputs) -> dq, dk, dv; or one packed gradient.
struct AttentionGrad {
  static constexpr const char* name = "attention_grad";
  Attention attention;
};

// (logits {N, K}, labels i32 {N}) -> loss {N}, correct {N}, counted {N}, loss without smoothing
// {N}, normaliser {N, 2}. `correct` and `counted` are 0 or 1; of equal logits the first is the
// prediction. A negative label gives zeros in the first four, and no gradient; a label of K or more
// gives a NaN loss. The normaliser is the largest logit, and the sum of exp(logit - largest).
// Smoothing is spread over all K classes, as in PyTorch.
struct CrossEntropy {
  static constexpr const char* name = "cross_entropy";
  float smoothing = 0;
};

// (dloss {N}, logits, labels, normaliser) -> dlogits
struct CrossEntropyGrad {
  static constexpr const char* name = "cross_entropy_grad";
  float smoothing = 0;
};

enum class Distance { one, two, infinity };

// (x {M, D}, codes {K, D}) -> distances {M, 2}, nearest i32 {M}, usage {K}. A row's distances are
// that to its nearest code, and the sum of those to all codes. Of equally near codes the first
// wins. Usage counts the rows that chose each code. No M x K array is ever stored.
struct NearestCode {
  static constexpr const char* name = "nearest_code";
  Distance norm = Distance::two;
  bool skips_own = false;  // row i cannot choose code i
};

// (ddistances, x, codes, nearest) -> dx, dcodes. A distance of 0 has gradient 0, and so has a
// difference of 0. The infinity norm's gradient goes to the first of the largest differences.
struct NearestCodeGrad {
  static constexpr const char* name = "nearest_code_grad";
  Distance norm = Distance::two;
};

// (up to two inputs) -> the function of each element. The inputs and `shape` are broadcast
// together, as in NumPy.
struct Elementwise {
  static constexpr const char* name = "map";
  ElementwiseFunction function;
  Shape shape = {};
  bool backward = false;  // the function is then Backward<function>
};

// Calls `visit` with the function that the Elementwise computes.
template <class Visit>
auto visit_function(const Elementwise& map, Visit visit) {
  const auto choose = [&]<class Function>(Function function) {
    if constexpr (HasSlope<Function>) {
      if (map.backward) {
        return visit(Backward<Function>{function});
      }
    }
    return visit(function);
  };
  return std::visit(choose, map.function);
}

// (x) -> the sum over the axes [first_axis, end_axis), which stay with extent 1.
struct Sum {
  static constexpr const char* name = "sum";
  int first_axis = 0;
  int end_axis = 1;
};

// (x) -> the same elements in row-major order. No back end sees it: lower() shares the memory.
struct Reshape {
  static constexpr const char* name = "reshape";
  Shape shape;
  bool stops_gradient = false;
};

// (x, f32 or i32) -> y[i, j, ...] = x[offset + i * strides[0] + j * strides[1] + ...]: a
// transposition, a slice or a flip. No element of x is read twice.
struct Strided {
  static constexpr const char* name = "strided";
  Shape shape;
  std::vector<int64_t> strides;
  int64_t offset = 0;
};

// (dy) -> dx, with zeros where the copy read nothing. In a forward pass it pads.
struct StridedGrad {
  static constexpr const char* name = "strided_grad";
  Strided copy;
  Shape input;
};

// (one or more inputs that differ only along `axis`) -> all of them, in order.
struct Concat {
  static constexpr const char* name = "concat";
  int axis = 0;
};

// (table {V, row...}, indices i32 {places...}) -> {places..., row...}. An index outside [0, V)
// gives a row of NaN, and no gradient.
struct Gather {
  static constexpr const char* name = "gather";
};

// (dy, indices) -> dtable. Each row sums its places first to last.
struct GatherGrad {
  static constexpr const char* name = "gather_grad";
  Shape table;
};

// (x, f32 or i32) -> x in the other type, without a gradient. Floats are cut towards zero; NaN and
// what lies outside the range of i32 become its largest value.
struct Convert {
  static constexpr const char* name = "convert";
  DType type = DType::i32;
};

// () -> a constant, f32 or i32.
struct Literal {
  static constexpr const char* name = "literal";
  std::shared_ptr<const Tensor> tensor;
};

// (x {N, C, H, W}) -> x, in the other memory order. Only lower() adds it.
struct Relayout {
  static constexpr const char* name = "relayout";
};

// () -> 0 with this probability, else 1 / (1 - probability); see dropout_factor().
struct DropoutMask {
  static constexpr const char* name = "dropout_mask";
  Shape shape;  // {N, ...}
  float probability = 0;
  uint64_t key = 0;
};

// () -> StepConstants::loss_seed in every element: where the backward pass starts.
struct LossSeed {
  static constexpr const char* name = "loss_seed";
  Shape shape;
};

// () -> a scalar that depends on the step: values[i] from steps[i] on, and 1 before the first.
struct Scheduled {
  static constexpr const char* name = "scheduled";
  static constexpr int max_changes = 8;
  int changes = 0;
  int64_t steps[max_changes] = {};  // rising
  float values[max_changes] = {};

  LOCKSTEP_PORTABLE float at(int64_t step) const {
    float value = 1;
    for (int i = 0; i < max_changes; ++i) {
      value = i < changes && steps[i] <= step ? values[i] : value;
    }
    return value;
  }
};

// (x) -> {4}: the mean, minimum, maximum and count of its elements, or of the centre pixels of
// feature maps; see StepConstants::taps. A NaN makes the mean NaN. With the four more inputs (gain,
// bias, mean, variance) it reads x as a batch norm would give it, so that the norm's own output
// need not exist. Training graphs always hold their taps, so monitoring cannot change a kernel; a
// back end passes over them while they are off.
struct ActivationStats {
  static constexpr const char* name = "tap";
  float epsilon = 1e-5F;
};

// The last three ops have no output: they add to the order-independent sums (device/sums.hpp).

// (gradient): into the accumulator from `offset` on, and into the parameter's largest magnitude.
// lower() may fold a GatherGrad in; the inputs are then its (dy, indices), and `rows` its table's.
struct AddGradient {
  static constexpr const char* name = "add_gradient";
  int parameter = 0;  // index in ModelSpec::parameters
  int64_t offset = 0;
  int64_t rows = 0;
};

// (x): element i, in row-major order, into total + i % count.
struct AddTotal {
  static constexpr const char* name = "add_total";
  int64_t total = 0;
  int64_t count = 1;
};

// (mean {C}, variance {C}) of `count` values: into 1 + 2C totals; see add_moments().
struct AddMoments {
  static constexpr const char* name = "add_moments";
  int64_t first_total = 0;
  int64_t count = 0;
};

using Op = std::variant<MatMul, Conv, ConvInputGrad, ConvWeightGrad, MaxPool, MaxPoolGrad,
                        BatchNorm, BatchNormGrad, LayerNorm, LayerNormGrad, Softmax, SoftmaxGrad,
                        Attention, AttentionGrad, CrossEntropy, CrossEntropyGrad, NearestCode,
                        NearestCodeGrad, Elementwise, Sum, Reshape, Strided, StridedGrad, Concat,
                        Gather, GatherGrad, Convert, Literal, Relayout, DropoutMask, LossSeed,
                        Scheduled, ActivationStats, AddGradient, AddTotal, AddMoments>;

template <class... Ops>
bool is_one_of(const Op& op) {
  return (std::holds_alternative<Ops>(op) || ...);
}

// For a Elementwise, the name of its function.
std::string op_name(const Op& op);

}  // namespace lockstep
