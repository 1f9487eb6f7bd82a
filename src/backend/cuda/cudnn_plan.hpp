#pragma once

// The narrow interface to cuDNN's graph API: a plain description in, a plan out. cudnn_graphs.cpp
// implements build_cudnn_plan() with cudnn-frontend, and the test double with reference loops.

#include <map>
#include <memory>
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

using CudnnProblem = std::variant<ConvProblem>;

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
