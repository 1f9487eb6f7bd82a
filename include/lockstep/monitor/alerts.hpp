#pragma once

#include <optional>

#include "lockstep/monitor/alert_memory.hpp"
#include "lockstep/report/events.hpp"

namespace lockstep {

// Compares each step's signals with their recent ranges. docs/monitoring.md lists the rules.
class Alerts {
 public:
  // `batch` is the full batch size. A loss in nats has a natural scale; a squared error has none.
  Alerts(AlertMemory& memory, int64_t batch, bool loss_is_in_nats)
      : memory_(memory), batch_(batch), loss_is_in_nats_(loss_is_in_nats) {}

  // `update_ratio` is the whole model's, or NaN where it was not measured.
  std::optional<Alert> check(const StepReport& report, double update_ratio);

 private:
  std::optional<Alert> model_alert(const StepReport& report, double update_ratio) const;
  std::optional<Alert> loss_alert(const StepReport& report) const;
  std::optional<Alert> gradient_alert(const StepReport& report) const;
  std::optional<Alert> layer_alert(const StepReport& report, double factor) const;
  bool has_risen(const StepReport& report, double value, const RecentRange& range, double high,
                 double factor) const;
  bool loss_is_at_new_low(const StepReport& report) const;
  bool can_show_collapse(const StepReport& report) const;
  void update_ranges(const StepReport& report);

  AlertMemory& memory_;
  int64_t batch_;
  bool loss_is_in_nats_;
};

}  // namespace lockstep
