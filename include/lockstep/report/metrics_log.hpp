#pragma once

#include <string>

#include "lockstep/report/events.hpp"
#include "lockstep/report/json.hpp"
#include "lockstep/report/log_file.hpp"

namespace lockstep {

// The keys of a `val` line, which `eval --json` has too.
Json evaluation_json(const Evaluation& evaluation);

// metrics.jsonl. A step's lines reach the operating system before the next step starts.
class MetricsLog : public Observer {
 public:
  // Drops the lines that are about to be written again, so that each step appears once.
  MetricsLog(const std::string& path, const LogPlan& plan);

  void stepped(const StepReport& report) override;
  void validated(const Evaluation& evaluation) override;

 private:
  LogPlan plan_;
  LogFile file_;
};

}  // namespace lockstep
