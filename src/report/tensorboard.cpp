// TensorBoard's event files: Event messages (tfevents.proto), each framed as a TFRecord.

#include <algorithm>
#include <bit>
#include <boost/algorithm/string/replace.hpp>
#include <boost/crc.hpp>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <tfevents.pb.cc>  // NOLINT(bugprone-suspicious-include)
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/report/logs.hpp"

namespace lockstep {
namespace {

template <class Number>
std::string little_endian(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// The bytes, followed by their masked CRC-32C. A TFRecord is a length and a payload in this form.
std::string with_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return bytes + little_endian(std::rotr(static_cast<uint32_t>(crc.checksum()), 15) + 0xA282EAD8U);
}

// Reads `count` bytes and their checksum, and appends both to `record`.
bool read_checked(std::istream& file, size_t count, std::string& bytes, std::string& record) {
  std::string stored(count + sizeof(uint32_t), '\0');
  file.read(stored.data(), std::ssize(stored));
  bytes = stored.substr(0, count);
  record += stored;
  return file.good() && with_checksum(bytes) == stored;
}

bool read_event(std::istream& file, tfevents::Event& event, std::string& record) {
  constexpr uint64_t max_event_bytes = 1 << 30;
  std::string bytes;
  uint64_t length = 0;
  if (!read_checked(file, sizeof length, bytes, record)) {
    return false;
  }
  std::memcpy(&length, bytes.data(), sizeof length);
  return length <= max_event_bytes && read_checked(file, length, bytes, record) &&
         event.ParseFromString(bytes);
}

using EventVisitor = std::function<void(const tfevents::Event&, const std::string& record)>;

// Stops at the first truncated or damaged record. Returns whether the whole file was valid.
bool read_events(const std::string& path, const EventVisitor& visit) {
  std::ifstream file(path, std::ios::binary);
  bool is_valid = true;
  while (is_valid && file.peek() != EOF) {
    tfevents::Event event;
    std::string record;
    is_valid = read_event(file, event, record);
    if (is_valid) {
      visit(event, record);
    }
  }
  if (!file.is_open() || file.bad()) {
    fail("cannot read {}: {}", path, std::strerror(errno));
  }
  return is_valid;
}

std::string event_record(int64_t step, tfevents::Event& event) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  event.set_wall_time(now.count());
  event.set_step(step);
  const std::string bytes = event.SerializeAsString();
  return with_checksum(little_endian<uint64_t>(bytes.size())) + with_checksum(bytes);
}

std::string summary_record(int64_t step, const tfevents::Summary& summary) {
  tfevents::Event event;
  *event.mutable_summary() = summary;
  return event_record(step, event);
}

// The start of a file. It makes a running TensorBoard discard its events from `first_step` on.
std::string opening_records(int64_t first_step) {
  tfevents::Event version;
  version.set_file_version("brain.Event:2");
  tfevents::Event start;
  start.mutable_session_log()->set_status(tfevents::SessionLog::START);
  const std::string first = event_record(0, version);
  return first + event_record(first_step, start);
}

// TensorBoard rejects a whole event if one of its tags is not valid UTF-8.
tfevents::Value& add_tagged(tfevents::Summary& summary, const std::string& tag) {
  tfevents::Value& value = *summary.add_value();
  value.set_tag(valid_utf8(tag));
  return value;
}

// A NaN, such as a skipped step's gradient norm, is left out, so the curve has a gap.
void add_scalar(tfevents::Summary& summary, const std::string& tag, double value) {
  if (!std::isnan(value)) {
    add_tagged(summary, tag).set_simple_value(static_cast<float>(value));
  }
}

void add_histogram(tfevents::Summary& summary, const std::string& tag,
                   std::span<const double> values) {
  tfevents::HistogramProto& histogram = *add_tagged(summary, tag).mutable_histo();
  const auto [low, high] = std::ranges::minmax(values);
  const int buckets = low < high ? 30 : 1;
  const double width = (high - low) / buckets;
  histogram.set_min(low);
  histogram.set_max(high);
  histogram.set_num(static_cast<double>(values.size()));
  for (int bucket = 0; bucket < buckets; ++bucket) {
    histogram.add_bucket_limit(low + width * (bucket + 1));
    histogram.add_bucket(0);
  }
  for (const double value : values) {
    const int at = buckets > 1 ? std::min(static_cast<int>((value - low) / width), buckets - 1) : 0;
    histogram.set_bucket(at, histogram.bucket(at) + 1);
    histogram.set_sum(histogram.sum() + value);
    histogram.set_sum_squares(histogram.sum_squares() + value * value);
  }
}

void add_text(tfevents::Summary& summary, const std::string& tag, const std::string& text) {
  // TensorBoard renders Markdown, which shows an indented block verbatim.
  const std::string block = "    " + boost::replace_all_copy(valid_utf8(text), "\n", "\n    ");
  tfevents::Value& value = add_tagged(summary, tag);
  value.mutable_tensor()->set_dtype(tfevents::TensorProto::DT_STRING);
  value.mutable_tensor()->set_tensor_shape("");
  value.mutable_tensor()->add_string_val(block);
  value.mutable_metadata()->mutable_plugin_data()->set_plugin_name("text");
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
  const std::string temporary = folder + "/.lockstep-rewritten";
  std::error_code error;
  std::filesystem::remove(temporary + ".partial", error);  // a killed job's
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
  std::filesystem::rename(temporary, path, error);
  if (error) {
    fail("cannot write {}: {}", path, error.message());
  }
}

// Each job adds a file, so that a running TensorBoard notices it.
class TensorBoardLog : public Observer {
 public:
  TensorBoardLog(const std::string& folder, const LogPlan& plan, const std::string& recipe)
      : plan_(plan), new_recipe_(recipe) {
    const std::map<int64_t, std::string> files = own_event_files(folder);
    const int64_t last_job = files.empty() ? 0 : files.rbegin()->first;
    std::string last_recipe;
    for (const auto& [job, path] : files) {
      bool keeps_all = true;
      bool has_events = false;
      const bool is_valid =
          read_events(path, [&](const tfevents::Event& event, const std::string&) {
            has_events = true;
            if (!is_kept(event, plan)) {
              keeps_all = false;
            } else if (first_tag(event) == "recipe") {
              last_recipe = event.summary().SerializeAsString();
            }
          });
      // The last file is always replaced: a suspended run that lost the folder may have it open. A
      // file without one valid event may be someone else's, and shows nothing in TensorBoard.
      if (has_events && (!is_valid || !keeps_all || job == last_job)) {
        rewrite_events(folder, path, plan);
      }
    }
    path_ = folder + "/" + event_file_name(last_job + 1);
    if (last_recipe == recipe_summary(recipe).SerializeAsString()) {
      new_recipe_.clear();
    }
  }

  void stepped(const StepReport& report) override {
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

  void validated(const Evaluation& evaluation) override {
    tfevents::Summary summary;
    add_scalar(summary, "val/loss", evaluation.loss);
    add_scalar(summary, "val/accuracy", evaluation.accuracy.value_or(NAN));
    add_metrics(summary, "val/", evaluation.metrics, true);
    write(evaluation.step, summary);
  }

 private:
  void write(int64_t step, const tfevents::Summary& summary) {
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

  LogPlan plan_;
  std::string path_;
  std::string new_recipe_;       // empty if it is the last recipe in the earlier files
  std::optional<LogFile> file_;  // created at the first event, so an idle job leaves no file
};

}  // namespace

std::unique_ptr<Observer> open_tensorboard_log(const std::string& folder, const LogPlan& plan,
                                               const std::string& recipe) {
  return std::make_unique<TensorBoardLog>(folder, plan, recipe);
}

}  // namespace lockstep
