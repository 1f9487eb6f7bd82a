#pragma once

#include <optional>
#include <string>

#include "lockstep/report/events.hpp"
#include "lockstep/report/log_file.hpp"

namespace lockstep {

// TensorBoard's event files. Each job adds one, which a TensorBoard that is already running finds.
class TensorBoardLog : public Observer {
 public:
  // Drops the events that are about to be written again, so that each step stands once.
  TensorBoardLog(const std::string& folder, const LogPlan& plan, const std::string& recipe);

  void stepped(const StepReport& report) override;
  void validated(const Evaluation& evaluation) override;

 private:
  void write(int64_t step, const std::string& summary);

  LogPlan plan_;
  std::string path_;
  std::string new_recipe_;       // as a summary; empty if the earlier files have it
  std::optional<LogFile> file_;  // made for the first event, so a job with no work leaves none
};

}  // namespace lockstep
