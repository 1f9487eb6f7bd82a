#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

// A figure of a model's own, for a step or a validation. Its name is its key in the logs.
struct Metric {
  std::string name;
  std::vector<double> values;  // one, or a list
};

// Where one rank's time went.
struct TimeSplit {
  double compute = 0;
  double communication = 0;  // includes the wait for slower ranks
  double data_wait = 0;

  double total() const { return compute + communication + data_wait; }

  void operator+=(const TimeSplit& more) {
    compute += more.compute;
    communication += more.communication;
    data_wait += more.data_wait;
  }
};

// Statistics of a layer's output over the global batch.
struct Activation {
  std::string layer;
  double mean = 0;
  double spread = 0;  // the largest distance from the mean
};

// Statistics of a parameter, or of a ParameterView, after an update.
struct ParameterSummary {
  struct Count {
    double threshold;
    int64_t count;
  };

  std::string name;
  bool is_view = false;      // a view has no gradient norm or update ratio
  double gradient_norm = 0;  // before clipping
  double update_ratio = 0;   // |update| / |values before the update|
  double least = 0;
  double median = 0;
  double greatest = 0;
  std::vector<Count> above;
};

// A signal has left its recent range, or all signals are back in range.
struct Alert {
  std::string signal;  // "loss", "gnorm", "spread" or "update"; empty once all have settled
  std::string layer;   // the first layer affected, if known
  std::string text;

  bool is_settled() const { return signal.empty(); }
};

struct StepReport {
  int64_t step = 0;   // finished updates, so the first is 1
  int64_t epoch = 0;  // from 1
  int64_t samples = 0;
  double loss = 0;
  double lr = 0;
  double gradient_norm = 0;  // before clipping
  TimeSplit seconds;
  int64_t targets = 0;       // what the loss is a mean over: samples, or tokens
  double loss_scale = 0;     // the scale that this step used; 0 except in fp16
  bool skipped = false;      // fp16 overflowed, so there is no update and no gradient norm
  double gradient_unit = 1;  // Device::store_gradient() times this is the mean gradient
  std::vector<Metric> metrics;
  std::vector<Activation> activations;  // only in monitored steps
  std::vector<ParameterSummary> parameters;
  std::optional<Alert> alert;
};

struct Evaluation {
  int64_t step = 0;
  int64_t samples = 0;
  double loss = 0;
  std::optional<double> accuracy;  // of a classifier
  std::vector<Metric> metrics;
  std::vector<std::vector<int64_t>> confusion;  // if asked for: by label, then by predicted class

  // The loss, the accuracy, and the metrics that are one number.
  std::vector<std::pair<std::string, double>> scalars() const {
    std::vector<std::pair<std::string, double>> all = {{"loss", loss}};
    if (accuracy) {
      all.emplace_back("accuracy", *accuracy);
    }
    for (const Metric& metric : metrics) {
      if (metric.values.size() == 1) {
        all.emplace_back(metric.name, metric.values[0]);
      }
    }
    return all;
  }

  // NaN for a name that is not among them.
  double scalar(const std::string& name) const {
    for (const auto& [own, value] : scalars()) {
      if (own == name) {
        return value;
      }
    }
    return NAN;
  }
};

// Receives the trainer's events on rank 0. An observer cannot change the result.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void stepped(const StepReport& /*report*/) {}
  virtual void validated(const Evaluation& /*evaluation*/) {}
  virtual void note(const std::string& /*text*/) {}
  virtual void warn(const std::string& /*text*/) {}
};

}  // namespace lockstep
