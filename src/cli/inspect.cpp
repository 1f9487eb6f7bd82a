#include <algorithm>
#include <cmath>

#include "cli/command_line.hpp"
#include "cli/schema_text.hpp"
#include "cli/summary.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/schema_json.hpp"
#include "lockstep/report/chart.hpp"
#include "lockstep/report/console.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

// A skipped step has no gradient norm.
bool was_skipped(const History::Step& row) {
  return std::isnan(row.gradient_norm);
}

double next_loss_scale(const RunRecord& record) {
  return record.loss_scale.scale > 0 ? record.loss_scale.scale : record.recipe.loss_scale;
}

Json history_json(const History& history) {
  Json steps = Json::array();
  for (const History::Step& row : history.steps) {
    steps.push_back({{"step", steps.size() + 1},
                     {"loss", row.loss},
                     {"lr", row.lr},
                     {"gnorm", row.gradient_norm}});
  }
  Json validations = Json::array();
  for (const History::Validation& row : history.validations) {
    validations.push_back(evaluation_json(evaluation_of(history, row)));
  }
  return {{"train", std::move(steps)}, {"val", std::move(validations)}};
}

Json checkpoint_json(const Checkpoint& checkpoint, const std::vector<std::string>& damaged) {
  const RunRecord& record = checkpoint.record;
  Json recipe = Json::object();
  for (const OptionValue& option : recipe_values(record.recipe)) {
    if (!option.value.empty()) {
      recipe[option.name] = option.value;
    }
  }
  Json tensors = Json::object();
  for (const LazyTensor& tensor : model_tensors(checkpoint)) {
    tensors[tensor.name] = tensor.shape;
  }
  Json departures = Json::array();
  for (const Departure& departure : record.departures) {
    departures.push_back({{"step", departure.step}, {"text", departure.text}});
  }
  Json best = {{"step", record.best_step}, {"loss", record.best_loss}};
  best[record.validation.best_by] = record.best_value;
  Json json = {{"checkpoint", checkpoint.path},
               {"format_version", checkpoint.format},
               {"step", record.step},
               {"total_steps", record.total_steps},
               {"finished", record.is_finished()},
               {"state_hash", checkpoint.state_hash},
               {"damaged", damaged},
               {"data_fingerprint", record.data_fingerprint},
               {"machine_fingerprint", record.machine_fingerprint},
               {"kernel_plans", record.kernel_plans},
               {"class_names", class_names(record.schema)},
               {"schema", Json::parse(schema_json(record.schema))},
               {"departures", departures},
               {"best", record.best_step < 0 ? Json() : best},
               {"recipe", recipe},
               {"tensors", tensors},
               {"history", history_json(checkpoint.history)}};
  if (record.recipe.precision == Precision::fp16) {
    json["loss_scale"] = next_loss_scale(record);
    json["skipped_steps"] = record.loss_scale.skipped_steps;
  }
  return json;
}

void print_history(const History& history, const std::string& unit) {
  constexpr int64_t max_rows = 10;
  const int64_t steps = std::ssize(history.steps);
  const int64_t steps_per_row = ceil_div(steps, max_rows);
  fmt::print("\n{:>21} {:>10} {:>11} {:>10}\n", "steps", "mean loss", "last rate", "last gnorm");
  for (int64_t first = 0; first < steps; first += steps_per_row) {
    const int64_t end = std::min(first + steps_per_row, steps);
    Tally tally;
    std::string norm = "-";
    for (int64_t step = first; step < end; ++step) {
      const History::Step& row = history.steps[step];
      tally.add({.loss = row.loss, .skipped = was_skipped(row)});
      norm = was_skipped(row) ? norm : fmt::format("{:.3g}", row.gradient_norm);
    }
    const double loss = tally.loss.value();
    const char* loss_format = std::abs(loss) < 1e5 ? "{:.4f}" : "{:.3e}";
    fmt::print("{:>21} {:>10} {:>11.4g} {:>10}{}\n", fmt::format("{}-{}", first + 1, end),
               std::isnan(loss) ? "-" : fmt::format(fmt::runtime(loss_format), loss),
               history.steps[end - 1].lr, norm,
               tally.skipped > 0 ? fmt::format("  {} skipped", tally.skipped) : "");
  }
  const int64_t count = std::ssize(history.validations);
  for (int64_t i = std::max<int64_t>(count - max_rows, 0); i < count; ++i) {
    const Evaluation evaluation = evaluation_of(history, history.validations[i]);
    fmt::print("validation at step {}: {}\n", evaluation.step, evaluation_text(evaluation, unit));
  }
}

// Replays the loss scale from the skipped steps. There is no curve if the replay misses the stored
// scale, which means that the loss scale options changed during the run.
std::vector<ChartPoint> loss_scale_curve(const Checkpoint& checkpoint) {
  const Recipe& recipe = checkpoint.record.recipe;
  LossScale scale = {.scale = recipe.loss_scale};
  std::vector<ChartPoint> points;
  for (const History::Step& row : checkpoint.history.steps) {
    points.push_back({static_cast<double>(points.size() + 1), scale.scale});
    if (was_skipped(row)) {
      scale.overflowed();
    } else {
      scale.updated(recipe.loss_scale_window);
    }
  }
  return scale.scale == checkpoint.record.loss_scale.scale ? points : std::vector<ChartPoint>();
}

void print_curves(const Checkpoint& checkpoint) {
  std::vector<ChartPoint> losses;
  std::vector<ChartPoint> lrs;
  for (const History::Step& row : checkpoint.history.steps) {
    const auto step = static_cast<double>(losses.size() + 1);
    losses.push_back({step, row.loss});
    lrs.push_back({step, row.lr});
  }
  std::vector<ChartPoint> validation_losses;
  std::vector<ChartPoint> accuracies;
  for (const History::Validation& row : checkpoint.history.validations) {
    validation_losses.push_back({row.step, row.loss});
    accuracies.push_back({row.step, 100 * row.accuracy});
  }
  ChartStyle style = chart_style(stdout);
  const auto draw = [&](const char* title, const std::vector<ChartPoint>& points, int rows) {
    style.rows = rows;
    const std::string chart = draw_chart(title, points, checkpoint.record.step, style);
    fmt::print("{}{}", chart.empty() ? "" : "\n", chart);
  };
  draw("training loss", losses, 10);
  draw("validation loss", validation_losses, 6);
  draw("validation accuracy, %", accuracies, 6);
  draw("learning rate", lrs, 5);
  if (checkpoint.record.recipe.precision == Precision::fp16) {
    draw("loss scale", loss_scale_curve(checkpoint), 5);
  }
}

void print_as_text(const Checkpoint& checkpoint, const std::vector<std::string>& damaged) {
  const RunRecord& record = checkpoint.record;
  print_field(stdout, "checkpoint",
              fmt::format("{} (format {})", checkpoint.path, checkpoint.format));
  print_field(stdout, "integrity", "sound: the file and the state match their hashes");
  for (const std::string& fault : damaged) {
    print_field(stdout, "passed over", fault);
  }
  print_field(stdout, "step", fmt::format("{} of {}", record.step, record.total_steps));
  print_field(stdout, "state hash", checkpoint.state_hash);
  print_field(stdout, "data",
              fmt::format("{}, fingerprint {}", counted(record.data_samples, "sample"),
                          record.data_fingerprint));
  for (const Field& field : record.schema) {
    print_field(stdout, field.role == Role::input ? "input" : "target",
                field.name + ": " + field_text(field));
  }
  print_field(stdout, "machine", record.machine_fingerprint);
  if (record.best_step >= 0) {
    print_field(stdout, "best",
                fmt::format("validation {} {:.4f} at step {}", record.validation.best_by,
                            record.best_value, record.best_step));
  }
  if (record.recipe.precision == Precision::fp16) {
    print_field(stdout, "loss scale",
                fmt::format("{:.6g}; {} skipped", next_loss_scale(record),
                            counted(record.loss_scale.skipped_steps, "step")));
  }
  if (record.alerts.raised_step > 0) {
    print_field(
        stdout, "alert",
        fmt::format(
            "that of step {} has not settled; the job's output and TensorBoard have its cause",
            record.alerts.raised_step));
  }
  for (const Departure& departure : record.departures) {
    print_field(stdout, "departure",
                fmt::format("from step {}: {}", departure.step, departure.text));
  }
  fmt::print("\n{}", recipe_text(record.recipe));
  print_history(checkpoint.history, target_unit(record));
  fmt::print("\n");
  for (const LazyTensor& tensor : model_tensors(checkpoint)) {
    fmt::print("{:<32} {}\n", tensor.name, shape_text(tensor.shape));
  }
  print_curves(checkpoint);
}

}  // namespace

ExitCode run_inspect(const Invocation& invocation) {
  bool json = false;
  const CommandLine line(invocation, {{"Options", {json_setting(json)}}});
  std::vector<std::string> damaged;
  const Checkpoint checkpoint = open_run_and_warn(line.operands()[0], &damaged);
  if (json) {
    print_json(checkpoint_json(checkpoint, damaged));
  } else {
    print_as_text(checkpoint, damaged);
  }
  return ExitCode::finished;
}

}  // namespace lockstep
