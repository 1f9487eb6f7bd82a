#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/core/metric.hpp"

namespace lockstep {

// Where one rank's time went.
struct TimeSplit {
  double compute = 0;
  double communication = 0;  // with the wait for slower ranks
  double data_wait = 0;

  double total() const { return compute + communication + data_wait; }

  void operator+=(const TimeSplit& more) {
    compute += more.compute;
    communication += more.communication;
    data_wait += more.data_wait;
  }
};

// Of a layer's output over the global batch.
struct Activation {
  std::string layer;
  double mean = 0;
  double spread = 0;  // the largest distance from the mean
};

// Of a parameter, or of a model's view of one, after an update.
struct ParameterSummary {
  struct Count {
    double threshold;
    int64_t count;
  };

  std::string name;
  bool is_view = false;      // then it lacks the next two
  double gradient_norm = 0;  // before clipping
  double update_ratio = 0;   // the norm of the change, over that of the values before it
  double least = 0;
  double median = 0;
  double greatest = 0;
  std::vector<Count> above;
};

// A signal has left its recent range, or all are back in theirs.
struct Alert {
  std::string signal;  // "loss", "gnorm", "spread" or "update"; empty once all have settled
  std::string layer;   // the first one affected, where that is known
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
  double loss_scale = 0;     // as this step used it; 0 but in fp16
  bool skipped = false;      // fp16 overflowed, so nothing moved, and there is no gradient norm
  double gradient_unit = 1;  // Device::store_gradient() times this is the mean gradient
  std::vector<Metric> metrics;
  std::vector<Activation> activations;  // if the step was tapped
  std::vector<ParameterSummary> parameters;
  std::optional<Alert> alert;
};

struct Evaluation {
  int64_t step = 0;
  int64_t samples = 0;
  double loss = 0;
  std::optional<double> accuracy;  // of a classifier
  std::vector<Metric> metrics;
};

// Sees what the trainer does, on rank 0. Nothing that it does can change the result.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void stepped(const StepReport& /*report*/) {}
  virtual void validated(const Evaluation& /*evaluation*/) {}
  virtual void note(const std::string& /*text*/) {}
  virtual void warn(const std::string& /*text*/) {}
};

}  // namespace lockstep
