#include "lockstep/data/dataset.hpp"

#include <algorithm>
#include <thread>

#include "cli/command_line.hpp"
#include "cli/output_file.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/report/console.hpp"
#include "lockstep/report/json.hpp"
#include "lockstep/train/stopping.hpp"

namespace lockstep {
namespace {

// On standard error: one line that is redrawn on a terminal, or a new one every ten seconds.
class ProgressLine {
 public:
  ~ProgressLine() { std::fputs(is_drawn_ ? "\r\033[K" : "", stderr); }

  void show(int64_t done, int64_t samples) {
    if (done == 0) {
      since_start_.lap();
    }
    if (done == 0 || since_shown_.seconds() < (is_terminal_ ? 0.1 : 10)) {
      return;
    }
    since_shown_.lap();
    const double speed = static_cast<double>(done) / since_start_.seconds();
    const std::string text = fmt::format(
        "packed {} of {} ({}%)  {:.0f}/s  ETA {}", count_text(done), count_text(samples),
        100 * done / samples, speed, duration_text(static_cast<double>(samples - done) / speed));
    std::fprintf(stderr, is_terminal_ ? "\r%s\033[K" : "%s\n", text.c_str());
    is_drawn_ = is_terminal_;
  }

 private:
  bool is_terminal_ = terminal_columns(stderr) > 0;
  bool is_drawn_ = false;
  Stopwatch since_start_;
  Stopwatch since_shown_;
};

PackResult pack_with_progress(const DataRequest& request, const std::string& out, int64_t threads) {
  ProgressLine line;
  return pack_dataset(request, out, static_cast<int>(threads), [&](int64_t done, int64_t samples) {
    if (done == 0) {
      catch_stop_signals();  // from here on there is a partial file to remove
    }
    if (stop_signal() != 0) {
      fail("stopped by {}; {} was not written", signal_name(stop_signal()), out);
    }
    line.show(done, samples);
  });
}

}  // namespace

ExitCode run_pack(const Invocation& invocation) {
  DataRequest request;
  std::string out;
  bool has_targets = true;
  int64_t threads = std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, 16);
  bool overwrite = false;
  bool json = false;
  const CommandLine line(
      invocation,
      {{"Data", source_settings(request.recipe)},
       {"Options",
        {text_setting("out", "FILE", out, "the HDF5 file"), overwrite_setting(overwrite),
         choice_setting("loss", request.targets, {"cross-entropy", "mse"},
                        "whether the targets are classes or values"),
         flag_setting("targets", has_targets, "false packs samples alone, for predict"),
         integer_setting("threads", threads, {1, 1024}, "threads that read and decode"),
         json_setting(json)}}});
  request.use = DataUse::packing;
  request.reads_targets = has_targets;
  check_output(out, OutputKind::packed_data, overwrite, data_paths(request.recipe.path));

  const PackResult result = pack_with_progress(request, out, threads);
  mark_output(out, OutputKind::packed_data);
  if (json) {
    print_json({{"samples", result.samples},
                {"bytes", result.bytes},
                {"summary", result.summary},
                {"fingerprint", result.fingerprint},
                {"out", out}});
  } else {
    fmt::print("read {}\nwrote {} to {}\n", result.summary, bytes_text(result.bytes), out);
  }
  return ExitCode::finished;
}

}  // namespace lockstep
