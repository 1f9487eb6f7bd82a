#pragma once

#include <span>
#include <vector>

#include "backend/cuda/arrays.hpp"
#include "backend/cuda/runtime.hpp"
#include "lockstep/backend/statistics.hpp"
#include "lockstep/graph/model_spec.hpp"

namespace lockstep::cuda {

class Staging;

// Computes the monitor's statistics of all parameters on the GPU. `spec` must outlive it.
class ParameterMeter {
 public:
  // Laid out as the parameters.
  struct Arrays {
    Array<float> before;
    Array<float> after;
    Array<float> gradient;
  };

  static int64_t device_bytes(const ModelSpec& spec);

  ParameterMeter(const ModelSpec& spec, const Stream& stream, Wait wait);

  // Takes a request for each parameter, and waits once.
  std::vector<ParameterStatistics> measure(const Arrays& arrays,
                                           std::span<const StatisticsRequest> requests,
                                           Staging& staging) const;

 private:
  void summarise(const Arrays& arrays) const;
  void count_above(Array<float> values, double threshold) const;

  const ModelSpec& spec_;
  const Stream& stream_;
  Wait wait_;
  int64_t slice_count_;
  Memory slices_;
  Memory slice_sums_;
  Memory extents_;  // these four by tensor
  Memory summaries_;
  Memory histograms_;
  Memory counts_;
};

}  // namespace lockstep::cuda
