#pragma once

#include <span>
#include <vector>

#include "backend/cuda/arrays.hpp"
#include "backend/cuda/communicator.hpp"
#include "backend/cuda/runtime.hpp"
#include "lockstep/backend/state_layout.hpp"
#include "lockstep/backend/statistics.hpp"

namespace lockstep::cuda {

class Staging;

// Computes the monitor's statistics of all parameters on the GPU. `spec` and `layout` must outlive
// it.
class ParameterMeter {
 public:
  struct Arrays {
    Array<float> before;  // the rank's own parameters
    Array<float> after;   // all parameters
  };

  ParameterMeter(const ModelSpec& spec, const StateLayout& layout, const Stream& stream, Wait wait,
                 Communicator& comm);

  // As Device::measure_parameters(), but without the gradients' squares. It waits once.
  std::vector<ParameterStatistics> measure(const Arrays& arrays,
                                           std::span<const StatisticsRequest> requests,
                                           Staging& staging) const;

 private:
  void sum_slices(const Arrays& arrays) const;
  void summarise(const Arrays& arrays) const;
  void count_above(Array<float> values, double threshold) const;

  const ModelSpec& spec_;
  const StateLayout& layout_;
  const Stream& stream_;
  Wait wait_;
  Communicator& comm_;
  int64_t slice_count_;
  Range own_slices_;
  Memory slices_;
  Memory slice_sums_;
  Memory extents_;  // these four by tensor
  Memory summaries_;
  Memory histograms_;
  Memory counts_;
};

}  // namespace lockstep::cuda
