#include "lockstep/report/tensorboard.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <map>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "report/event_file.hpp"

namespace lockstep {
namespace {

// TensorBoard reads the files in the order of their names, so they hold a count and not a time.
std::string event_file_name(int64_t job) {
  return fmt::format("events.out.tfevents.{:06}.lockstep", job);
}

// By their jobs' numbers. Other programs' files are left alone.
std::map<int64_t, std::string> own_event_files(const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  const std::filesystem::directory_iterator listing =
      error ? std::filesystem::directory_iterator()
            : std::filesystem::directory_iterator(folder, error);
  if (error) {
    fail("cannot use the folder {}: {}", folder, error.message());
  }
  std::map<int64_t, std::string> files;
  for (const std::filesystem::directory_entry& entry : listing) {
    const std::filesystem::path& file = entry.path();
    const std::string number = file.stem().extension();  // with its point
    const int64_t job = number.empty() ? 0 : std::atoll(number.c_str() + 1);
    if (job > 0 && file.filename() == event_file_name(job)) {
      files[job] = file;
    }
  }
  return files;
}

bool stays(const StoredEvent& event, const LogPlan& plan) {
  return plan.keeps(event.step, event.first_tag.starts_with("val/"));
}

// TensorBoard would read a temporary file whose name is like an event file's.
void rewrite_events(const std::string& folder, const std::string& path, const LogPlan& plan) {
  constexpr size_t piece_bytes = 1 << 20;
  const std::string temporary = folder + "/rewritten";
  AtomicFile file(temporary);
  std::string kept;
  read_events(path, [&](const StoredEvent& event) {
    kept += stays(event, plan) ? event.record : "";
    if (kept.size() >= piece_bytes) {
      file.write(std::exchange(kept, {}));
    }
  });
  file.write(kept);
  file.commit();
  std::error_code error;
  std::filesystem::rename(temporary, path, error);
  if (error) {
    fail("cannot write {}: {}", path, error.message());
  }
}

// Builds a summary. A value that does not exist, such as a skipped step's norm, leaves a gap.
struct Summary {
  std::string bytes;

  void add(const std::string& tag, double value) {
    bytes += std::isnan(value) ? "" : scalar_summary(tag, value);
  }

  void add(const std::string& prefix, const std::vector<Metric>& metrics, bool with_lists) {
    const auto is_finite = [](double value) { return std::isfinite(value); };
    for (const auto& [name, values] : metrics) {
      if (values.size() == 1) {
        add(prefix + name, values[0]);
      } else if (with_lists && !values.empty() && std::ranges::all_of(values, is_finite)) {
        bytes += histogram_summary(prefix + name, values);
      }
    }
  }

  void add_training(const StepReport& report) {
    add("train/loss", report.loss);
    add("train/lr", report.lr);
    add("train/gnorm", report.gradient_norm);
    add("train/samples_per_s", static_cast<double>(report.samples) / report.seconds.total());
    if (report.loss_scale > 0) {
      add("train/loss_scale", report.loss_scale);
      add("train/skipped", report.skipped ? 1 : 0);
    }
  }

  void add_parameter(const ParameterSummary& parameter) {
    const std::string prefix = "parameters/" + parameter.name;
    if (!parameter.is_view) {
      add(prefix + "/gnorm", parameter.gradient_norm);
      add(prefix + "/update_ratio", parameter.update_ratio);
    }
    add(prefix + "/min", parameter.least);
    add(prefix + "/median", parameter.median);
    add(prefix + "/max", parameter.greatest);
    for (const auto& [threshold, count] : parameter.above) {
      add(fmt::format("{}/above_{}", prefix, threshold), static_cast<double>(count));
    }
  }
};

}  // namespace

TensorBoardLog::TensorBoardLog(const std::string& folder, const LogPlan& plan,
                               const std::string& recipe)
    : plan_(plan), new_recipe_(text_summary("recipe", recipe)) {
  const std::map<int64_t, std::string> files = own_event_files(folder);
  const int64_t last_job = files.empty() ? 0 : files.rbegin()->first;
  std::string last_recipe;
  for (const auto& [job, path] : files) {
    bool all_stay = true;
    const bool is_sound = read_events(path, [&](const StoredEvent& event) {
      all_stay = all_stay && stays(event, plan);
      if (stays(event, plan) && event.first_tag == "recipe") {
        last_recipe = event.summary;
      }
    });
    // A suspended run whose folder was taken over still has the last file open.
    if (!is_sound || !all_stay || job == last_job) {
      rewrite_events(folder, path, plan);
    }
  }
  path_ = folder + "/" + event_file_name(last_job + 1);
  if (last_recipe == new_recipe_) {
    new_recipe_.clear();
  }
}

void TensorBoardLog::stepped(const StepReport& report) {
  Summary summary;
  if (plan_.takes(report.step)) {
    summary.add_training(report);
    summary.add("train/", report.metrics, plan_.takes_lists(report.step));
  }
  for (const Activation& activation : report.activations) {
    summary.add("activations/" + activation.layer + "/mean", activation.mean);
    summary.add("activations/" + activation.layer + "/spread", activation.spread);
  }
  for (const ParameterSummary& parameter : report.parameters) {
    summary.add_parameter(parameter);
  }
  if (report.alert) {
    summary.bytes += text_summary("alerts", report.alert->text);
  }
  write(report.step, summary.bytes);
}

void TensorBoardLog::validated(const Evaluation& evaluation) {
  Summary summary;
  summary.add("val/loss", evaluation.loss);
  summary.add("val/accuracy", evaluation.accuracy.value_or(NAN));
  summary.add("val/", evaluation.metrics, true);
  write(evaluation.step, summary.bytes);
}

void TensorBoardLog::write(int64_t step, const std::string& summary) {
  std::string records;
  if (!file_) {
    file_.emplace(path_);
    records = opening_records(plan_.start_step + 1);
    records += new_recipe_.empty() ? "" : summary_record(plan_.start_step + 1, new_recipe_);
  }
  file_->append(summary.empty() ? records : records + summary_record(step, summary));
}

}  // namespace lockstep
