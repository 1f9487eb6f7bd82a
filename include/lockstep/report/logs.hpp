#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "lockstep/report/events.hpp"

namespace lockstep {

// Which old steps a job's logs keep, and which new steps they record.
struct LogPlan {
  int64_t start_step = 0;         // of the checkpoint that the job resumes from
  bool keeps_validation = false;  // whether that checkpoint has the validation of its own step
  int64_t every = 0;              // 0 for every step
  int64_t total_steps = 0;
  int64_t monitor_every = 0;

  bool keeps(int64_t step, bool is_validation) const {
    return step < start_step || (step == start_step && (keeps_validation || !is_validation));
  }

  bool takes(int64_t step) const { return every == 0 || step % every == 0 || step == total_steps; }

  // A metric that is a list may be long, so only monitored steps log it.
  bool takes_lists(int64_t step) const { return monitor_every > 0 && step % monitor_every == 0; }
};

// metrics.jsonl and TensorBoard's event files. Opening either drops the steps that are about to be
// run again, so that each appears once. A step is written before the next one starts.
std::unique_ptr<Observer> open_metrics_log(const std::string& path, const LogPlan& plan);
std::unique_ptr<Observer> open_tensorboard_log(const std::string& folder, const LogPlan& plan,
                                               const std::string& recipe);

// A file that only grows. It has no buffer, so a kill loses nothing that was appended.
class LogFile {
 public:
  explicit LogFile(std::string path);  // creates it if need be
  ~LogFile();
  LogFile(const LogFile&) = delete;
  LogFile& operator=(const LogFile&) = delete;

  void append(std::string_view bytes);

 private:
  std::string path_;
  int descriptor_;
};

}  // namespace lockstep
