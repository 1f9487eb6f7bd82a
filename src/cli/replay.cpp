#include "lockstep/session/replay.hpp"

#include "cli/command_line.hpp"
#include "cli/train_options.hpp"
#include "lockstep/report/console.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

Setting stretch_setting(ReplayOptions& options) {
  const auto parse = [&options](const std::string& text) {
    const size_t colon = text.find(':');
    if (colon == std::string::npos) {
      refuse("--steps takes A:B, as in 1000:1200, not '{}'", text);
    }
    const auto step_in = [](const std::string& part, int64_t otherwise) {
      return part.empty() ? otherwise : parse_integer("steps", part, {0, 1e15});
    };
    options.first = step_in(text.substr(0, colon), 0);
    options.last = step_in(text.substr(colon + 1), -1);
  };
  return {
      "steps", "A:B",
      "from the state after step A to that after step B; it starts at the last checkpoint up to "
      "A, or else at step 0 (default: between the two newest checkpoints)",
      parse, [] { return std::string(); }};
}

// Warnings, and a sign of life in a long replay.
class ReplayProgress : public Observer {
 public:
  explicit ReplayProgress(bool prints) : prints_(prints) {}

  void warn(const std::string& text) override { print_warning(text); }

  void stepped(const StepReport& report) override {
    if (prints_ && since_line_.seconds() >= 10) {
      since_line_.lap();
      fmt::print(stderr, "replayed step {}\n", report.step);
    }
  }

 private:
  bool prints_;
  Stopwatch since_line_;
};

}  // namespace

ExitCode run_replay(const Invocation& invocation) {
  World& world = invocation.world;
  ReplayOptions options;
  bool json = false;
  const CommandLine line(
      invocation, {{"Options",
                    {stretch_setting(options),
                     text_setting("data", "PATH", options.data, "the run's data, if it has moved"),
                     json_setting(json)}},
                   training_hardware_settings(options.hardware)});
  options.folder = line.operands()[0];
  world.set_hang_timeout(options.hardware.hang_timeout);
  ReplayProgress progress(world.is_root());
  const ReplayResult result = replay_run(world, options, progress);

  const bool agrees = result.differing_step < 0;
  if (world.is_root() && json) {
    print_json({{"agrees", agrees},
                {"from_step", result.start},
                {"to_step", result.last},
                {"compared_steps", result.compared_steps},
                {"compared_checkpoints", result.compared_checkpoints},
                {"differing_step", agrees ? Json() : Json(result.differing_step)},
                {"difference", agrees ? Json() : Json(result.difference)}});
  } else if (world.is_root() && agrees) {
    fmt::print("steps {} to {} agree, bit for bit, with {} and {}\n", result.start + 1, result.last,
               counted(result.compared_steps, "logged step"),
               counted(result.compared_checkpoints, "checkpoint"));
  } else if (world.is_root()) {
    fmt::print("step {} is the first that differs, replayed from step {}: {}\n",
               result.differing_step, result.start, result.difference);
  }
  return agrees ? ExitCode::finished : ExitCode::failure;
}

}  // namespace lockstep
