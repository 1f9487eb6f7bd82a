#include "lockstep/report/console.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

constexpr double bar_interval_seconds = 0.25;
constexpr double line_interval_seconds = 10;

// Ignores errors: a closed pipe or a full disk behind the console must not end the training.
void put(std::FILE* stream, const std::string& text) {
  std::fputs(text.c_str(), stream);
  std::fflush(stream);
}

std::string or_dash(fmt::format_string<const double&> format, const double& value) {
  return std::isfinite(value) ? fmt::format(format, value) : "-";
}

int columns_of(int descriptor) {
  winsize size = {};
  if (ioctl(descriptor, TIOCGWINSZ, &size) != 0) {
    return 0;
  }
  return size.ws_col > 0 ? size.ws_col : 80;
}

// The /proc folder of the mpirun among this process's ancestors; empty if it is on another node.
std::string find_mpirun() {
  for (std::string process = std::to_string(getppid()); process != "0";) {
    std::ifstream status("/proc/" + process + "/status");
    std::string parent = "0";
    for (std::string line; std::getline(status, line);) {
      const std::vector<std::string> field = split(line, ':');
      if (field.size() == 2 && field[0] == "Name" &&
          (field[1].starts_with("mpi") || field[1] == "orterun" || field[1] == "prterun")) {
        return "/proc/" + process;
      }
      if (field.size() == 2 && field[0] == "PPid") {
        parent = field[1];
      }
    }
    process = parent;
  }
  return "";
}

}  // namespace

int terminal_columns(std::FILE* stream) {
  const char* kind = std::getenv("TERM");
  if (kind != nullptr && std::string(kind) == "dumb") {
    return 0;
  }
  if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr) {
    return columns_of(fileno(stream));
  }
  // mpirun gives each rank a pseudo-terminal even when logging to a file, so check its own stream.
  const std::string mpirun = find_mpirun();
  const std::string link = mpirun + "/fd/" + std::to_string(fileno(stream));
  char target[64] = {};
  if (mpirun.empty() || readlink(link.c_str(), target, sizeof(target) - 1) < 0 ||
      !std::string_view(target).starts_with("/dev/")) {
    return 0;
  }
  const int terminal = open(target, O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  if (terminal < 0) {
    return 0;
  }
  const int columns = columns_of(terminal);
  close(terminal);
  return columns;
}

void print_warning(const std::string& text) {
  std::fflush(stdout);
  put(stderr, "warning: " + text + "\n");
}

std::string evaluation_text(const Evaluation& evaluation, const std::string& unit) {
  std::string text = fmt::format("loss {:.4f}", evaluation.loss);
  if (evaluation.accuracy) {
    text += fmt::format(", accuracy {:.2f}%", 100 * *evaluation.accuracy);
  }
  for (const Metric& metric : evaluation.metrics) {
    if (metric.values.size() == 1) {
      text += fmt::format(", {} {:.5g}", metric.name, metric.values[0]);
    }
  }
  return text + " on " + counted(evaluation.samples, unit);
}

std::string rate_text(double per_second, const std::string& unit) {
  return fmt::format(
      "{} {}s/s",
      per_second < 10 ? fmt::format("{:.2g}", per_second) : count_text(std::llround(per_second)),
      unit);
}

std::string split_text(const TimeSplit& seconds) {
  const double percent = 100 / seconds.total();
  return fmt::format("compute {:.0f}%, communication {:.0f}%, data wait {:.0f}%",
                     seconds.compute * percent, seconds.communication * percent,
                     seconds.data_wait * percent);
}

void RunningMean::add(double term, double weight) {
  if (std::isfinite(term)) {
    sum += term * weight;
    weights += weight;
  }
}

void Tally::add(const StepReport& report) {
  ++steps;
  skipped += report.skipped ? 1 : 0;
  samples += report.samples;
  seconds += report.seconds;
  loss.add(report.loss, 1);
  is_translation = std::ranges::count(report.metrics, "wpb", &Metric::name) > 0;
  for (const auto& [name, values] : report.metrics) {
    if (values.size() != 1) {
      continue;
    }
    auto mean = std::ranges::find(metrics, name, &RunningMean::name);
    if (mean == metrics.end()) {
      mean = metrics.insert(mean, {name});
    }
    const bool is_per_token = is_translation && name != "wpb" && name != "bsz";
    mean->add(values[0], is_per_token ? static_cast<double>(report.targets) : 1);
  }
}

double Tally::metric(const std::string& name) const {
  const auto mean = std::ranges::find(metrics, name, &RunningMean::name);
  return mean == metrics.end() ? NAN : mean->value();
}

Console::Console(std::FILE* stream, Progress progress, int64_t total_steps, int64_t line_every,
                 std::string batch_unit, std::string target_unit)
    : stream_(stream),
      columns_(progress == Progress::lines ? 0 : terminal_columns(stream)),
      total_steps_(total_steps),
      line_every_(line_every),
      batch_unit_(std::move(batch_unit)),
      target_unit_(std::move(target_unit)) {
  if (progress == Progress::bar && columns_ == 0) {
    columns_ = 80;
  }
}

bool Console::is_due(int64_t step) const {
  if (step == total_steps_) {
    return true;
  }
  if (columns_ == 0 && line_every_ > 0) {
    return step % line_every_ == 0;
  }
  const double interval = columns_ > 0 ? bar_interval_seconds : line_interval_seconds;
  return total_.steps == 1 || since_shown_.seconds() >= interval;
}

void Console::stepped(const StepReport& report) {
  if (total_.steps == 0) {
    since_start_.lap();
  }
  if (report.alert && report.alert->is_settled()) {
    note(fmt::format("step {}: {}", report.step, report.alert->text));
  } else if (report.alert) {
    warn(fmt::format("alert at step {}: {}", report.step, report.alert->text));
  }
  total_.add(report);
  recent_.add(report);
  if (!is_due(report.step)) {
    return;
  }
  if (columns_ > 0) {
    draw_bar(report);
  } else {
    print_step_line(report);
  }
  recent_ = {};
  since_shown_.lap();
}

// A translation batch's size includes padding, so its throughput counts target tokens instead.
std::string Console::speed_text(const Tally& tally) const {
  const double count =
      tally.is_translation ? tally.metric("wpb") * double(tally.steps) : double(tally.samples);
  return rate_text(count / tally.seconds.total(), batch_unit_);
}

// By wall time, which includes validation and saving. The slow first step is left out.
std::string Console::time_left(int64_t step) const {
  if (total_.steps < 2) {
    return "?";
  }
  const double per_step = since_start_.seconds() / static_cast<double>(total_.steps - 1);
  return duration_text(per_step * static_cast<double>(total_steps_ - step));
}

void Console::draw_bar(const StepReport& report) {
  const std::string left = fmt::format("epoch {} [", report.epoch);
  const std::string loss = recent_.is_translation
                               ? or_dash("{:.3f} bits", recent_.metric("loss_bits"))
                               : or_dash("{:.4f}", recent_.loss.value());
  const std::string scale =
      report.loss_scale > 0 ? fmt::format("  loss_scale {:.6g}", report.loss_scale) : "";
  const std::string right = fmt::format("] {}/{}  loss {}  {}  ETA {}{}", report.step, total_steps_,
                                        loss, speed_text(recent_), time_left(report.step), scale);
  const int64_t width = std::clamp<int64_t>(columns_ - 76 - std::ssize(scale), 10, 40);
  const int64_t filled = std::min(width, width * report.step / total_steps_);
  const std::string bar =
      left + std::string(filled, '=') + std::string(width - filled, ' ') + right;
  put(stream_, "\r" + bar.substr(0, columns_ - 1) + "\033[K");
  bar_is_shown_ = true;
}

// Translation shows fairseq's metrics, whose losses are in bits.
std::string Console::metrics_text() const {
  if (recent_.is_translation) {
    const double nll_bits = recent_.metric("nll_loss_bits");
    const double updates = static_cast<double>(recent_.steps) / recent_.seconds.total();
    return fmt::format(
        "loss {}  nll_loss {}  ppl {}  wps {:.0f}  ups {:.2f}  wpb {:.1f}  bsz {:.1f}",
        or_dash("{:.3f}", recent_.metric("loss_bits")), or_dash("{:.3f}", nll_bits),
        or_dash("{:.2f}", elementary::pow(2.0, nll_bits)), recent_.metric("wpb") * updates, updates,
        recent_.metric("wpb"), recent_.metric("bsz"));
  }
  std::string text = "loss " + or_dash("{:.4f}", recent_.loss.value());
  for (const RunningMean& metric : recent_.metrics) {
    text += fmt::format("  {} {}", metric.name, or_dash("{:.5g}", metric.value()));
  }
  return text;
}

void Console::print_step_line(const StepReport& report) {
  std::string line =
      fmt::format("step {}/{}  epoch {}  {}  lr {:.4g}  gnorm {}", report.step, total_steps_,
                  report.epoch, metrics_text(), report.lr, or_dash("{:.3g}", report.gradient_norm));
  if (report.loss_scale > 0) {
    line += fmt::format("  loss_scale {:.6g}", report.loss_scale);
  }
  if (recent_.skipped > 0) {
    line += fmt::format("  skipped {}", recent_.skipped);
  }
  line += recent_.is_translation ? " " : "  " + speed_text(recent_);
  note(fmt::format("{} ({})  ETA {}", line, split_text(recent_.seconds), time_left(report.step)));
}

void Console::clear_bar() {
  if (bar_is_shown_) {
    put(stream_, "\r\033[K");
  }
  bar_is_shown_ = false;
}

void Console::validated(const Evaluation& evaluation) {
  note(fmt::format("validation at step {}: {}", evaluation.step,
                   evaluation_text(evaluation, target_unit_)));
}

void Console::note(const std::string& text) {
  clear_bar();
  put(stream_, text + "\n");
}

void Console::warn(const std::string& text) {
  clear_bar();
  print_warning(text);
}

void Console::print_totals() {
  if (total_.steps > 0) {
    note(fmt::format("{} in {}: {} ({})", counted(total_.steps, "step"),
                     duration_text(total_.seconds.total()), speed_text(total_),
                     split_text(total_.seconds)));
  }
  if (total_.skipped > 0) {
    note(fmt::format("{} of them overflowed in fp16 and made no update",
                     count_text(total_.skipped)));
  }
}

}  // namespace lockstep
