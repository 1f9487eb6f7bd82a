#include "lockstep/report/tensorboard.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "report/event_file.hpp"

namespace lockstep {
namespace {

// TensorBoard reads the files in the order of their names, so a name has a counter, not a time.
std::string event_file_name(int64_t job) {
  return fmt::format("events.out.tfevents.{:06}.lockstep", job);
}

// Paths by job number. Other programs' files are left alone.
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
    const std::string number = file.stem().extension();  // ".000001"
    const int64_t job = number.empty() ? 0 : std::atoll(number.c_str() + 1);
    if (job > 0 && file.filename() == event_file_name(job)) {
      files[job] = file;
    }
  }
  return files;
}

std::string first_tag(const tfevents::Event& event) {
  return event.summary().value().empty() ? "" : event.summary().value(0).tag();
}

bool is_kept(const tfevents::Event& event, const LogPlan& plan) {
  return plan.keeps(event.step(), first_tag(event).starts_with("val/"));
}

// Goes through another name, because TensorBoard would read AtomicFile's PATH.partial as events.
void rewrite_events(const std::string& folder, const std::string& path, const LogPlan& plan) {
  constexpr size_t buffer_bytes = 1 << 20;
  const std::string temporary = folder + "/rewritten";
  AtomicFile file(temporary);
  std::string kept;
  read_events(path, [&](const tfevents::Event& event, const std::string& record) {
    kept += is_kept(event, plan) ? record : "";
    if (kept.size() >= buffer_bytes) {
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

void add_metrics(tfevents::Summary& summary, const std::string& prefix,
                 const std::vector<Metric>& metrics, bool with_lists) {
  const auto is_finite = [](double value) { return std::isfinite(value); };
  for (const auto& [name, values] : metrics) {
    if (values.size() == 1) {
      add_scalar(summary, prefix + name, values[0]);
    } else if (with_lists && !values.empty() && std::ranges::all_of(values, is_finite)) {
      add_histogram(summary, prefix + name, values);
    }
  }
}

void add_training(tfevents::Summary& summary, const StepReport& report) {
  add_scalar(summary, "train/loss", report.loss);
  add_scalar(summary, "train/lr", report.lr);
  add_scalar(summary, "train/gnorm", report.gradient_norm);
  add_scalar(summary, "train/samples_per_s",
             static_cast<double>(report.samples) / report.seconds.total());
  if (report.loss_scale > 0) {
    add_scalar(summary, "train/loss_scale", report.loss_scale);
    add_scalar(summary, "train/skipped", report.skipped ? 1 : 0);
  }
}

void add_parameter(tfevents::Summary& summary, const ParameterSummary& parameter) {
  const std::string prefix = "parameters/" + parameter.name;
  if (!parameter.is_view) {
    add_scalar(summary, prefix + "/gnorm", parameter.gradient_norm);
    add_scalar(summary, prefix + "/update_ratio", parameter.update_ratio);
  }
  add_scalar(summary, prefix + "/min", parameter.least);
  add_scalar(summary, prefix + "/median", parameter.median);
  add_scalar(summary, prefix + "/max", parameter.greatest);
  for (const auto& [threshold, count] : parameter.above) {
    add_scalar(summary, fmt::format("{}/above_{}", prefix, threshold), static_cast<double>(count));
  }
}

tfevents::Summary recipe_summary(const std::string& recipe) {
  tfevents::Summary summary;
  add_text(summary, "recipe", recipe);
  return summary;
}

}  // namespace

TensorBoardLog::TensorBoardLog(const std::string& folder, const LogPlan& plan,
                               const std::string& recipe)
    : plan_(plan), new_recipe_(recipe) {
  const std::map<int64_t, std::string> files = own_event_files(folder);
  const int64_t last_job = files.empty() ? 0 : files.rbegin()->first;
  std::string last_recipe;
  for (const auto& [job, path] : files) {
    bool keeps_all = true;
    const bool is_valid = read_events(path, [&](const tfevents::Event& event, const std::string&) {
      if (!is_kept(event, plan)) {
        keeps_all = false;
      } else if (first_tag(event) == "recipe") {
        last_recipe = event.summary().SerializeAsString();
      }
    });
    // The last file is always replaced: a suspended run that lost the folder may have it open.
    if (!is_valid || !keeps_all || job == last_job) {
      rewrite_events(folder, path, plan);
    }
  }
  path_ = folder + "/" + event_file_name(last_job + 1);
  if (last_recipe == recipe_summary(recipe).SerializeAsString()) {
    new_recipe_.clear();
  }
}

void TensorBoardLog::stepped(const StepReport& report) {
  tfevents::Summary summary;
  if (plan_.takes(report.step)) {
    add_training(summary, report);
    add_metrics(summary, "train/", report.metrics, plan_.takes_lists(report.step));
  }
  for (const Activation& activation : report.activations) {
    add_scalar(summary, "activations/" + activation.layer + "/mean", activation.mean);
    add_scalar(summary, "activations/" + activation.layer + "/spread", activation.spread);
  }
  for (const ParameterSummary& parameter : report.parameters) {
    add_parameter(summary, parameter);
  }
  if (report.alert) {
    add_text(summary, "alerts", report.alert->text);
  }
  write(report.step, summary);
}

void TensorBoardLog::validated(const Evaluation& evaluation) {
  tfevents::Summary summary;
  add_scalar(summary, "val/loss", evaluation.loss);
  add_scalar(summary, "val/accuracy", evaluation.accuracy.value_or(NAN));
  add_metrics(summary, "val/", evaluation.metrics, true);
  write(evaluation.step, summary);
}

void TensorBoardLog::write(int64_t step, const tfevents::Summary& summary) {
  std::string records;
  if (!file_) {
    file_.emplace(path_);
    records = opening_records(plan_.start_step + 1);
    if (!new_recipe_.empty()) {
      records += summary_record(plan_.start_step + 1, recipe_summary(new_recipe_));
    }
  }
  file_->append(summary.value().empty() ? records : records + summary_record(step, summary));
}

}  // namespace lockstep
