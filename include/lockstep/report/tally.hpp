#pragma once

#include <string>
#include <vector>

#include "lockstep/report/events.hpp"

namespace lockstep {

// Running means over several steps. Values that are not finite, such as a skipped step's, are left
// out. The mean of no values is NaN.
class Tally {
 public:
  void add(const StepReport& report);

  int64_t steps() const { return steps_; }
  int64_t skipped() const { return skipped_; }
  const TimeSplit& seconds() const { return seconds_; }
  double samples_per_second() const { return static_cast<double>(samples_) / seconds_.total(); }
  double loss() const { return loss_.value(); }

  // The model's scalar metrics. In translation, each step's losses are weighted by its tokens.
  std::vector<std::string> metric_names() const;
  double metric(const std::string& name) const;
  bool is_translation() const { return is_translation_; }

 private:
  struct Mean {
    std::string name;
    double sum = 0;
    double weights = 0;

    void add(double term, double weight);
    double value() const;
  };

  int64_t steps_ = 0;
  int64_t skipped_ = 0;
  int64_t samples_ = 0;
  TimeSplit seconds_;
  Mean loss_;
  std::vector<Mean> metrics_;
  bool is_translation_ = false;
};

}  // namespace lockstep
