#pragma once

#include <optional>
#include <string>

#include "lockstep/report/events.hpp"
#include "lockstep/report/log_file.hpp"

namespace lockstep {

namespace tfevents {
class Summary;
}

// Writes TensorBoard's event files. Each job adds a file, so that a running TensorBoard notices it.
class TensorBoardLog : public Observer {
 public:
  // Drops the events after the checkpoint from earlier files, so that each step appears once.
  TensorBoardLog(const std::string& folder, const LogPlan& plan, const std::string& recipe);

  void stepped(const StepReport& report) override;
  void validated(const Evaluation& evaluation) override;

 private:
  void write(int64_t step, const tfevents::Summary& summary);

  LogPlan plan_;
  std::string path_;
  std::string new_recipe_;       // empty if it is the last recipe in the earlier files
  std::optional<LogFile> file_;  // created at the first event, so an idle job leaves no file
};

}  // namespace lockstep
