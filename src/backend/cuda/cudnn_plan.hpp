#pragma once

// The narrow interface to cuDNN's graph API: a plain description in, a plan out. cudnn_graphs.cpp
// implements build_cudnn_plan() with cudnn-frontend, and the test double with reference loops.

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "lockstep/graph/ops/conv.hpp"

struct cudnnContext;

namespace lockstep::cuda {

// The operands are image, filter and features, all channels-last and of one dtype.
struct ConvProblem {
  enum Role { image, filter, features };

  Role result;  // computed from the other two
  Conv conv;
  DType dtype;
  bool tf32;        // whether fp32 factors may be rounded for the tensor cores
  Shape shapes[3];  // by Role, as N, C, H, W

  std::string text() const;
};

// An array as cuDNN takes it. The strides count elements.
struct CudnnTensor {
  DType dtype;
  Shape shape;
  Shape strides;
};

// y = (softmax((scale * q k' + bias) + shift) * kept / (1 - dropout)) v, or its gradients.
struct AttentionProblem {
  enum Role {
    q,
    k,
    v,
    y,
    bias,     // fp32
    shift,    // fp32; comes with a bias, and is equal for all keys
    kept,     // with dropout: 0 or 1 for each score
    largest,  // forward: each row's largest score
    sum,      // forward: each row's sum of exp(score - largest)
    log_sum,  // backward: largest + log(sum)
    dy,
    dq,
    dk,
    dv,
    roles
  };

  bool backward;
  DType dtype;
  int64_t samples;
  int64_t heads;
  int64_t key_heads;
  int64_t queries;
  int64_t keys;
  int64_t depth;
  float scale;
  bool causal;
  bool packed;  // each token holds q, k and v side by side, and their gradients likewise
  float dropout;
  Shape bias_shape;  // empty if there is no bias

  // With the axes sample, head, token, and depth or key. Nothing for a role that is not in use,
  // whose operand is null.
  std::optional<CudnnTensor> tensor(Role role) const;
  std::string text() const;
};

using CudnnProblem = std::variant<ConvProblem, AttentionProblem>;

// An engine that repeats its bits and sums in fp32. Any worker's handle may run it.
class CudnnPlan {
 public:
  virtual ~CudnnPlan() = default;
  virtual std::string engine() const = 0;
  virtual int64_t workspace_bytes() const = 0;
  // Enqueues on the handle's stream. `operands` are in the order that the problem gives.
  virtual void execute(cudnnContext* handle, std::span<void* const> operands,
                       void* workspace) const = 0;
};

// Null if cuDNN has no such engine. Any other failure throws, so that it cannot steer the choice.
std::shared_ptr<const CudnnPlan> build_cudnn_plan(const CudnnProblem& problem,
                                                  cudnnContext* handle);

// Builds each problem's plan once: that can take seconds, and layers repeat their shapes.
class CudnnPlanner {
 public:
  std::shared_ptr<const CudnnPlan> plan(const CudnnProblem& problem, cudnnContext* handle) {
    const std::string text = std::visit([](const auto& kind) { return kind.text(); }, problem);
    if (!plans_.contains(text)) {
      plans_.emplace(text, build_cudnn_plan(problem, handle));
    }
    return plans_.at(text);
  }

 private:
  std::map<std::string, std::shared_ptr<const CudnnPlan>> plans_;
};

}  // namespace lockstep::cuda
