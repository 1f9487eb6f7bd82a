#include "lockstep/monitor/alerts.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/format.hpp"

namespace lockstep {
namespace {

constexpr size_t kept_windows = 8;
constexpr int64_t window_length = 32;  // in steps, for the loss and the gradient norm
constexpr int64_t settling_steps = 20;

constexpr double loss_rise = 4;
constexpr double gradient_rise = 10;
constexpr double spread_rise = 10;
constexpr double affected_rise = 3;  // enough to name a layer once an alert is raised
constexpr double collapse = 1000;
constexpr double learned_loss = 1e-3;
constexpr double max_update_ratio = 1e4;

// The first windows are short, so that a run has a range from its second step on.
void add_value(RecentRange& range, double value, int64_t window) {
  if (!std::isfinite(value)) {
    return;
  }
  const auto seen = static_cast<uint64_t>(++range.seen);
  range.first = seen == 1 ? value : range.first;
  if (std::has_single_bit(seen) || seen % window == 0) {
    range.lows.push_back(value);
    range.highs.push_back(value);
  }
  if (range.lows.size() > kept_windows) {
    range.lows.erase(range.lows.begin());
    range.highs.erase(range.highs.begin());
  }
  range.lows.back() = std::min(range.lows.back(), value);
  range.highs.back() = std::max(range.highs.back(), value);
}

// Leaves out the open window, unless it is the only one.
std::vector<double> closed_windows(const std::vector<double>& edges) {
  return {edges.begin(), edges.end() - (edges.size() > 1 ? 1 : 0)};
}

std::string range_text(double value, double low, double high) {
  return low == high ? fmt::format("{:.3g}, after {:.3g}", value, high)
                     : fmt::format("{:.3g}, after {:.3g} to {:.3g}", value, low, high);
}

// The rules for one step, against the ranges before it.
struct AlertRules {
  const AlertMemory& memory;
  const StepReport& report;
  int64_t batch;
  bool loss_is_in_nats;
  // While the loss falls fast, large changes in gradients and activations are normal.
  bool loss_is_at_new_low = memory.loss.seen > 0 &&
                            report.loss < std::ranges::min(closed_windows(memory.loss.lows));
  // A few samples may be alike, or all easy, by chance.
  bool can_show_collapse = report.samples == batch && report.targets >= 16;

  // The size that outputs may grow to in a healthy run: 1, or that of a regression's targets, which
  // its first error shows.
  double output_unit() const {
    const double first_loss = memory.loss.seen > 0 ? memory.loss.first : report.loss;
    return loss_is_in_nats ? 1 : std::max(1.0, std::sqrt(first_loss));
  }

  std::optional<Alert> model_alert(double update_ratio) const {
    std::optional<Alert> alert = loss_alert();
    if (!alert) {
      alert = gradient_alert();
    }
    if (!alert && update_ratio > max_update_ratio * output_unit()) {
      alert = {"update", "",
               fmt::format("the update was {:.3g} times the size of the weights", update_ratio)};
    }
    return alert;
  }

  // A healthy loss does not grow, so it is compared with a lagging level, the median of the
  // windows' highs. That catches a slow rise too.
  std::optional<Alert> loss_alert() const {
    const RecentRange& range = memory.loss;
    if (range.seen == 0) {
      return std::nullopt;
    }
    std::vector<double> highs = closed_windows(range.highs);
    std::ranges::sort(highs);
    const double high = highs[highs.size() / 2];
    if (!has_risen(report.loss, range, high, loss_is_in_nats ? loss_rise : loss_rise * loss_rise)) {
      return std::nullopt;
    }
    return Alert{"loss", "",
                 "the loss is " + range_text(report.loss, std::ranges::min(range.lows), high)};
  }

  // Gradients and spreads do grow in a healthy run, so only a sudden change counts.
  std::optional<Alert> gradient_alert() const {
    const RecentRange& range = memory.gradient_norm;
    if (range.seen == 0 || loss_is_at_new_low) {
      return std::nullopt;
    }
    const double norm = report.gradient_norm;
    const double low = std::ranges::min(range.lows);
    const double high = std::ranges::max(range.highs);
    // A batch that a classifier has learned has next to no gradient.
    const bool is_learned = loss_is_in_nats && std::abs(report.loss) < learned_loss;
    if (!has_risen(norm, range, high, gradient_rise) &&
        !(can_show_collapse && !is_learned && norm < low / collapse)) {
      return std::nullopt;
    }
    return Alert{"gnorm", "", "the gradient norm is " + range_text(norm, low, high)};
  }

  std::optional<Alert> layer_alert(double factor) const {
    for (const Activation& activation : report.activations) {
      const auto range = memory.spreads.find(activation.layer);
      if (range == memory.spreads.end() || range->second.seen == 0) {
        continue;
      }
      const double spread = activation.spread;
      const double low = std::ranges::min(range->second.lows);
      const double high = std::ranges::max(range->second.highs);
      // Outputs rightly shrink along with the error when a regression's targets are tiny.
      const double floor = loss_is_in_nats ? low : std::min(low, std::sqrt(report.loss));
      if (!(spread <= factor * std::max(high, output_unit())) ||
          (can_show_collapse && spread < floor / collapse)) {
        return Alert{"spread", activation.layer,
                     fmt::format("the first layer affected is {}, with a spread of {}",
                                 activation.layer, range_text(spread, low, high))};
      }
    }
    return std::nullopt;
  }

  bool has_risen(double value, const RecentRange& range, double high, double factor) const {
    // One hard sample among those that a model has learned must not look like an explosion.
    const double min_scale = std::max(std::abs(range.first) / 8, loss_is_in_nats ? 0.25 : 0);
    const double scale = std::max(std::abs(high), min_scale);
    // A mean of few terms is noisy: the factor grows 1,000 times for 2 targets, 1.5 times for 32.
    const double noise =
        elementary::pow(1e6, 1 / static_cast<double>(std::max<int64_t>(report.targets, 1)));
    const double shortness = static_cast<double>(batch) / static_cast<double>(report.samples);
    return scale > 0 && value > high + (factor * noise * shortness - 1) * scale;
  }
};

void update_ranges(AlertMemory& memory, const StepReport& report, int64_t batch) {
  if (report.samples == batch) {
    add_value(memory.loss, report.loss, window_length);
    add_value(memory.gradient_norm, report.gradient_norm, window_length);
  }
  // Until an alert has named a layer, the layers keep the ranges that they had before it.
  const bool awaits_layer = memory.raised_step > 0 && !memory.has_named_layer;
  for (const Activation& activation : report.activations) {
    RecentRange& range = memory.spreads[activation.layer];
    if (!awaits_layer || range.seen == 0) {
      add_value(range, activation.spread, 1);
    }
  }
}

}  // namespace

std::optional<Alert> check_alerts(AlertMemory& memory, const StepReport& report,
                                  double update_ratio, int64_t batch, bool loss_is_in_nats) {
  const AlertRules rules = {memory, report, batch, loss_is_in_nats};
  const std::optional<Alert> cause = rules.model_alert(update_ratio);
  // Layers before a batch norm change their scale in the first steps, even in a healthy run.
  const bool is_unsteady = report.step <= window_length || rules.loss_is_at_new_low;
  const double max_rise = is_unsteady ? spread_rise * spread_rise : spread_rise;
  const bool is_outside = cause || rules.layer_alert(max_rise);
  memory.outside_step = is_outside ? report.step : memory.outside_step;

  // An alert is raised once, names a layer in this step or a later one, and then settles.
  std::optional<Alert> alert;
  if (memory.raised_step == 0 && is_outside) {
    memory.raised_step = report.step;
    alert = cause;
  }
  if (memory.raised_step > 0 && !memory.has_named_layer) {
    if (const std::optional<Alert> layer = rules.layer_alert(affected_rise)) {
      memory.has_named_layer = true;
      alert = alert ? Alert{alert->signal, layer->layer, alert->text + "; " + layer->text} : layer;
    }
  }
  if (!alert && memory.raised_step > 0 && report.step >= memory.outside_step + settling_steps) {
    alert = {.text = fmt::format("the alert of step {} has settled, at a loss of {:.4g}",
                                 memory.raised_step, report.loss)};
    memory.raised_step = 0;
    memory.has_named_layer = false;
  }
  update_ranges(memory, report, batch);
  return alert;
}

}  // namespace lockstep
