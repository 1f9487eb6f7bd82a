// cuDNN's fused attention, head by head. As in the real engines, the scores and all sums are fp32,
// and the factors of every product are rounded to 16 bits.

#include "cuda_double/attention.hpp"

#include <cblas.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "lockstep/core/error.hpp"

namespace cuda_double {
namespace {

using lockstep::round_up;
using lockstep::cuda::AttentionProblem;
using lockstep::cuda::CudnnPlan;
using lockstep::cuda::CudnnTensor;

struct HeadMatrix {
  int rows;
  int columns;
  std::vector<float> values = std::vector<float>(int64_t{rows} * columns);

  // An axis of extent 1 is broadcast.
  float& operator()(int64_t row, int64_t column) {
    return values[(rows == 1 ? 0 : row * columns) + (columns == 1 ? 0 : column)];
  }
};

HeadMatrix head_product(const HeadMatrix& a, bool transpose_a, const HeadMatrix& b,
                        bool transpose_b) {
  HeadMatrix result = {transpose_a ? a.columns : a.rows, transpose_b ? b.rows : b.columns};
  cblas_sgemm(CblasRowMajor, transpose_a ? CblasTrans : CblasNoTrans,
              transpose_b ? CblasTrans : CblasNoTrans, result.rows, result.columns,
              transpose_a ? a.rows : a.columns, 1, a.values.data(), a.columns, b.values.data(),
              b.columns, 0, result.values.data(), result.columns);
  return result;
}

// One execution of a plan.
class AttentionCall {
 public:
  AttentionCall(AttentionProblem problem, std::span<void* const> operands)
      : p_(std::move(problem)), type_(library_type(p_.dtype)) {
    require(operands.size() == roles, "an attention takes {} operands", int{roles});
    for (int role = 0; role < roles; ++role) {
      data_[role] = operands[role];
      layouts_[role] = p_.tensor(AttentionProblem::Role(role)).value_or(CudnnTensor{});
      require(has(role) != layouts_[role].shape.empty(),
              "operand {} of an attention is missing or not wanted", role);
    }
  }

  // Returns the bytes of all operands.
  int64_t check_memory(const void* workspace, int64_t workspace_bytes) const {
    int64_t bytes = 0;
    require_cudnn_workspace(workspace, workspace_bytes);
    for (int role = 0; role < roles; ++role) {
      if (!has(role)) {
        continue;
      }
      bytes += lockstep::element_count(layouts_[role].shape) * element_size(role);
      require_cudnn_operand(data_[role], reach(role), "an operand of an attention");
      require_apart(data_[role], reach(role), workspace, workspace_bytes,
                    "an attention's operand and workspace");
      for (int other = 0; other < roles && is_result(role); ++other) {
        if (has(other) && other != role && !(p_.packed && role >= dq && other >= dq)) {
          require_apart(data_[role], reach(role), data_[other], reach(other),
                        "an attention's result and another operand");
        }
      }
    }
    return bytes;
  }

  void run() const {
    const int64_t group = p_.heads / p_.key_heads;
    for (int64_t sample = 0; sample < p_.samples; ++sample) {
      for (int64_t key_head = 0; key_head < p_.key_heads; ++key_head) {
        HeadMatrix dkeys = {static_cast<int>(p_.keys), static_cast<int>(p_.depth)};
        HeadMatrix dvalues = dkeys;
        for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
          if (p_.backward) {
            backward({sample, head, key_head}, dkeys, dvalues);
          } else {
            forward({sample, head, key_head});
          }
        }
        if (p_.backward) {
          write(dk, {sample, key_head, key_head}, dkeys);
          write(dv, {sample, key_head, key_head}, dvalues);
        }
      }
    }
  }

 private:
  using enum AttentionProblem::Role;

  struct Head {
    int64_t sample;
    int64_t head;
    int64_t key_head;
  };

  bool has(int role) const { return data_[role] != nullptr; }
  static bool is_shared(int role) { return role == k || role == v; }
  bool is_result(int role) const {
    return p_.backward ? role >= dq : role == y || role == largest || role == sum;
  }
  int64_t element_size(int role) const { return lockstep::byte_size(layouts_[role].dtype); }

  // The bytes from the first element to the end of the last.
  int64_t reach(int role) const {
    int64_t last = 0;
    for (int axis = 0; axis < 4; ++axis) {
      last += (layouts_[role].shape[axis] - 1) * layouts_[role].strides[axis];
    }
    return (last + 1) * element_size(role);
  }

  // Calls visit(offset in the operand, index in the head's matrix).
  template <class Visit>
  void for_each_element(int role, const Head& at, Visit visit) const {
    const auto& [dtype, shape, strides] = layouts_[role];
    const int64_t head = is_shared(role) ? at.key_head : at.head;
    const int64_t start = at.sample % shape[0] * strides[0] + head % shape[1] * strides[1];
    for (int64_t row = 0; row < shape[2]; ++row) {
      for (int64_t column = 0; column < shape[3]; ++column) {
        visit(start + row * strides[2] + column * strides[3], row * shape[3] + column);
      }
    }
  }

  HeadMatrix read(int role, const Head& at) const {
    const CudnnTensor& layout = layouts_[role];
    const cudaDataType type = library_type(layout.dtype);
    HeadMatrix matrix = {static_cast<int>(layout.shape[2]), static_cast<int>(layout.shape[3])};
    for_each_element(role, at, [&](int64_t offset, int64_t index) {
      matrix.values[index] = read_element(data_[role], type, offset, false);
    });
    return matrix;
  }

  HeadMatrix read_or(int role, const Head& at, float absent) const {
    return has(role) ? read(role, at) : HeadMatrix{1, 1, {absent}};
  }

  void write(int role, const Head& at, const HeadMatrix& matrix) const {
    const cudaDataType type = library_type(layouts_[role].dtype);
    for_each_element(role, at, [&](int64_t offset, int64_t index) {
      write_element(data_[role], type, offset, matrix.values[index]);
    });
  }

  float rounded(float value) const {
    return type_ == CUDA_R_16BF ? __bfloat162float(__float2bfloat16_rn(value))
                                : __half2float(__float2half_rn(value));
  }

  HeadMatrix scores(const Head& at) const {
    HeadMatrix result = head_product(read(q, at), false, read(k, at), true);
    HeadMatrix biases = read_or(bias, at, 0);
    HeadMatrix shifts = read_or(shift, at, 0);
    for (int64_t t = 0; t < p_.queries; ++t) {
      for (int64_t s = 0; s < p_.keys; ++s) {
        const bool hidden = p_.causal && s > t + p_.keys - p_.queries;
        result(t, s) = hidden ? -INFINITY : (result(t, s) * p_.scale + biases(t, s)) + shifts(t, 0);
      }
    }
    return result;
  }

  // exp(score - offset) as the real kernels compute it: in base 2, by one fused multiply-add. With
  // a large offset, the rounding of its product spoils the result.
  static float weight(float score, float offset) {
    constexpr float log2_e = 1.44269504F;
    return std::exp2(std::fma(score, log2_e, -(offset * log2_e)));
  }

  void forward(const Head& at) const {
    HeadMatrix weights = scores(at);
    HeadMatrix mask = read_or(kept, at, 1);
    HeadMatrix maxima = {weights.rows, 1};
    HeadMatrix sums = maxima;
    for (int64_t t = 0; t < p_.queries; ++t) {
      maxima(t, 0) = *std::max_element(&weights(t, 0), &weights(t, 0) + p_.keys);
      for (int64_t s = 0; s < p_.keys; ++s) {
        const float value = weight(weights(t, s), maxima(t, 0));
        sums(t, 0) += value;
        weights(t, s) = rounded(value * mask(t, s));
      }
    }
    HeadMatrix result = head_product(weights, false, read(v, at), false);
    for (int64_t t = 0; t < p_.queries; ++t) {
      for (int64_t i = 0; i < p_.depth; ++i) {
        result(t, i) /= sums(t, 0) * (1 - p_.dropout);
      }
    }
    write(y, at, result);
    write(largest, at, maxima);
    write(sum, at, sums);
  }

  // Adds the head's part to the gradients that its group shares.
  void backward(const Head& at, HeadMatrix& dkeys, HeadMatrix& dvalues) const {
    HeadMatrix weights = scores(at);
    HeadMatrix mask = read_or(kept, at, 1);
    HeadMatrix log_sums = read(log_sum, at);
    HeadMatrix result = read(y, at);
    HeadMatrix dresult = read(dy, at);
    HeadMatrix dscores = head_product(dresult, false, read(v, at), true);
    for (int64_t t = 0; t < p_.queries; ++t) {
      float mean = 0;
      for (int64_t i = 0; i < p_.depth; ++i) {
        mean += dresult(t, i) * result(t, i);
      }
      for (int64_t s = 0; s < p_.keys; ++s) {
        const float value = weight(weights(t, s), log_sums(t, 0));
        const float factor = mask(t, s) / (1 - p_.dropout);
        weights(t, s) = rounded(value * factor);
        dscores(t, s) = rounded(p_.scale * value * (dscores(t, s) * factor - mean));
      }
    }
    write(dq, at, head_product(dscores, false, read(k, at), false));
    add_rounded(dkeys, head_product(dscores, true, read(q, at), false));
    add_rounded(dvalues, head_product(weights, true, dresult, false));
  }

  void add_rounded(HeadMatrix& total, const HeadMatrix& part) const {
    for (size_t i = 0; i < part.values.size(); ++i) {
      total.values[i] += rounded(part.values[i]);
    }
  }

  AttentionProblem p_;
  cudaDataType type_;
  std::array<void*, roles> data_ = {};
  std::array<CudnnTensor, roles> layouts_;
};

class DoubleAttentionPlan : public CudnnPlan {
 public:
  explicit DoubleAttentionPlan(AttentionProblem problem) : p_(std::move(problem)) {}

  std::string engine() const override { return "double_attention"; }

  // As the real cuDNN's for an H100. The deterministic backward pass keeps the gradient of every
  // score, in whole tiles.
  int64_t workspace_bytes() const override {
    constexpr int64_t fixed = 256;
    if (!p_.backward) {
      return fixed;
    }
    const int64_t all_heads = p_.samples * p_.heads;
    const int64_t dscores = all_heads * round_up(p_.queries, 64) * round_up(p_.keys, 128) * 2;
    const int64_t means = all_heads * p_.queries * 4;
    const int64_t dkeys = round_up(all_heads * p_.keys * p_.depth * 2, 128);
    const int64_t ungrouped = p_.heads == p_.key_heads ? 0 : 2 * dkeys;
    return fixed + dscores + means + ungrouped;
  }

  void execute(cudnnContext* handle, std::span<void* const> operands,
               void* workspace) const override {
    const auto held = lock();
    const AttentionCall call(p_, operands);
    const int64_t bytes = workspace_bytes();
    const auto work = [call, workspace, bytes] {
      scribble(workspace, bytes);
      call.run();
    };
    if (!handle->submit("cuDNN's attention", p_.text(), call.check_memory(workspace, bytes) + bytes,
                        work)) {
      lockstep::fail("cuDNN failed while running {}", engine());
    }
  }

 private:
  AttentionProblem p_;
};

}  // namespace

std::shared_ptr<const CudnnPlan> plan_attention(const AttentionProblem& problem) {
  require(lockstep::is_half(problem.dtype) && problem.depth % 8 == 0 && problem.depth <= 256 &&
              problem.queries > 1 && problem.keys > 1,
          "{} is not modelled", problem.text());
  const bool after_prefix = problem.causal && problem.queries != problem.keys;
  if (after_prefix && (problem.dropout > 0 || !problem.bias_shape.empty())) {
    return nullptr;
  }
  return std::make_shared<const DoubleAttentionPlan>(problem);
}

}  // namespace cuda_double
