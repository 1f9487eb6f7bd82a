#pragma once

// Convolutions without cuDNN: direct sums in fp32, in a fixed order.

#include "backend/cuda/cudnn_plan.hpp"
#include "backend/cuda/kernel.hpp"

namespace lockstep::cuda {

class PlainConvolution {
 public:
  PlainConvolution(const ConvProblem& problem, Setup& setup);

  // The arrays are channels-last. Their dtypes may differ from each other and from the problem's.
  void enqueue(const Context& ctx, const AnyArray& image, const AnyArray& filter,
               const AnyArray& features) const;

 private:
  ConvProblem problem_;
  int64_t chunks_ = 0;  // into which a filter's gradient cuts its sum over the features' rows
  Operand partials_;    // {chunks, weights}
};

}  // namespace lockstep::cuda
