#pragma once

#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

#include "lockstep/core/stopwatch.hpp"
#include "lockstep/report/events.hpp"

namespace lockstep {

enum class Progress { automatic, bar, lines };

// The width of the terminal that shows `stream`, also under mpirun; 0 for a file or a pipe.
int terminal_columns(std::FILE* stream);

void print_warning(const std::string& text);
// `unit` is what the evaluation counted: samples, or tokens.
std::string evaluation_text(const Evaluation& evaluation, const std::string& unit);
// "12,345 samples/s", or for a large model "0.19 samples/s".
std::string rate_text(double per_second, const std::string& unit);
std::string split_text(const TimeSplit& seconds);

// A weighted mean that leaves out values that are not finite, such as a skipped step's.
struct RunningMean {
  std::string name;
  double sum = 0;
  double weights = 0;

  void add(double term, double weight);
  double value() const { return weights > 0 ? sum / weights : NAN; }
};

// Totals and means over several steps.
struct Tally {
  int64_t steps = 0;
  int64_t skipped = 0;
  int64_t samples = 0;
  TimeSplit seconds;
  RunningMean loss;
  std::vector<RunningMean> metrics;  // the model's scalar ones
  bool is_translation = false;       // each step's losses are then weighted by its tokens

  void add(const StepReport& report);
  double metric(const std::string& name) const;
};

// A progress bar on a terminal, plain lines anywhere else.
class Console : public Observer {
 public:
  // With `line_every` 0, a plain line is printed every ten seconds. The units are what a batch and
  // a validation count.
  Console(std::FILE* stream, Progress progress, int64_t total_steps, int64_t line_every,
          std::string batch_unit, std::string target_unit);
  ~Console() override { clear_bar(); }
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;

  void stepped(const StepReport& report) override;
  void validated(const Evaluation& evaluation) override;
  void note(const std::string& text) override;
  void warn(const std::string& text) override;

  // Prints this job's steps, throughput and time split.
  void print_totals();

 private:
  bool is_due(int64_t step) const;
  std::string speed_text(const Tally& tally) const;
  std::string metrics_text() const;
  std::string time_left(int64_t step) const;
  void draw_bar(const StepReport& report);
  void print_step_line(const StepReport& report);
  void clear_bar();

  std::FILE* stream_;
  int columns_;  // 0 for plain lines
  int64_t total_steps_;
  int64_t line_every_;
  std::string batch_unit_;
  std::string target_unit_;
  Stopwatch since_start_;
  Stopwatch since_shown_;
  Tally total_;   // since this job started
  Tally recent_;  // since the last line or redraw
  bool bar_is_shown_ = false;
};

}  // namespace lockstep
