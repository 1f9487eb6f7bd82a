// Times the step that `train` runs, and writes nothing.

#include <algorithm>
#include <cmath>

#include "cli/command_line.hpp"
#include "cli/summary.hpp"
#include "cli/train_options.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/report/json.hpp"
#include "lockstep/session/benchmark.hpp"

namespace lockstep {
namespace {

Json bench_json(const BenchResult& result, const std::string& device) {
  const TimeSplit& split = result.split;
  Json json = {{"device", device},
               {"steps", result.steps},
               {"samples_per_s", result.samples_per_second()},
               {"step_seconds", result.step_seconds()},
               {"gflop_per_s", result.gigaflops()},
               {"peak_memory_bytes", result.peak_bytes},
               {"compute_share", split.compute / split.total()},
               {"communication_share", split.communication / split.total()},
               {"data_wait_share", split.data_wait / split.total()},
               {"communication_seconds", result.exposed_seconds()}};
  if (const std::optional<BenchResult::Cpu>& cpu = result.cpu) {
    json["fma_peak_gflop_per_s"] = cpu->peak_gigaflops;
    json["fma_peak_share"] = result.gigaflops() / cpu->peak_gigaflops;
    json["integer_sum_share"] = cpu->sum_seconds / result.step_seconds();
    json["exchange_seconds"] = cpu->exchange_seconds;
    json["sent_bytes"] = cpu->sent_bytes;
    json["sent_during_backward_share"] = cpu->sent_during_backward;
  }
  Json& profile = json["profile"] = Json::array();
  for (const BenchResult::OpTime& row : result.profile) {
    profile.push_back({{"layer", row.layer}, {"op", row.op}, {"seconds", row.seconds}});
  }
  return json;
}

void print_cpu_fields(const BenchResult& result, const BenchResult::Cpu& cpu) {
  print_field(stdout, "FMA peak",
              fmt::format("{:.1f} GFLOP/s, of which the step reaches {:.0f}%", cpu.peak_gigaflops,
                          100 * result.gigaflops() / cpu.peak_gigaflops));
  print_field(stdout, "integer sum",
              fmt::format("{:.1f}% of a step, to add, convert and clear",
                          100 * cpu.sum_seconds / result.step_seconds()));
  if (cpu.sent_bytes > 0) {
    print_field(stdout, "exchange",
                fmt::format("{} a step from rank 0, {:.0f}% of it during the backward pass; {:.2f} "
                            "ms under way, {:.2f} ms exposed",
                            bytes_text(cpu.sent_bytes), 100 * cpu.sent_during_backward,
                            1e3 * cpu.exchange_seconds, 1e3 * result.exposed_seconds()));
  }
}

void print_profile(const std::vector<BenchResult::OpTime>& profile) {
  constexpr size_t max_rows = 16;
  double total = 0;
  for (const BenchResult::OpTime& row : profile) {
    total += row.seconds;
  }
  fmt::print("\none grain on one worker takes {:.3f} ms; the slowest of its {} ops:\n", 1e3 * total,
             profile.size());
  for (size_t i = 0; i < std::min(max_rows, profile.size()); ++i) {
    const BenchResult::OpTime& row = profile[i];
    fmt::print("{:>9.3f} ms {:>5.1f}%  {:<18} {}\n", 1e3 * row.seconds, 100 * row.seconds / total,
               row.op, row.layer);
  }
}

void print_as_text(const BenchResult& result, const std::string& unit) {
  print_field(stdout, "speed",
              fmt::format("{}, {:.2f} ms a step, {:.1f} GFLOP/s, over {}",
                          rate_text(result.samples_per_second(), unit), 1e3 * result.step_seconds(),
                          result.gigaflops(), counted(result.steps, "step")));
  print_field(stdout, "time", split_text(result.split));
  if (result.cpu) {
    print_cpu_fields(result, *result.cpu);
  }
  print_field(stdout, "memory",
              bytes_text(result.peak_bytes) + " on the hosts at the peak, all ranks");
  if (!result.profile.empty()) {
    print_profile(result.profile);
  }
}

}  // namespace

ExitCode run_bench(const Invocation& invocation) {
  World& world = invocation.world;
  TrainOptions options;
  options.recipe.data.path = "synthetic";
  BenchOptions bench;
  std::vector<SettingGroup> groups = train_settings(options);
  groups.insert(groups.begin(),
                {"Bench",
                 {duration_setting("seconds", bench.seconds, "how long to measure"),
                  flag_setting("profile", bench.profile, "time each op of a grain afterwards")}});
  const CommandLine line(invocation, groups);
  const HardwareOptions& hardware = options.session.hardware;
  world.set_hang_timeout(hardware.hang_timeout);

  Session session(world, options.recipe, {.hardware = hardware, .loop = {.monitor = {.every = 0}}});
  if (world.is_root()) {
    print_start(options.json ? stderr : stdout, session);
    std::fflush(stdout);
  }
  // The `steps` of a recipe file are the length of its run, not of a benchmark.
  if (line.has_argument("steps") && !line.has("seconds")) {
    bench.steps = session.plan().recipe.steps;
  }
  const BenchResult result = benchmark(session, bench);
  if (world.is_root() && options.json) {
    print_json(bench_json(result, session.hardware().device->info().kind));
  } else if (world.is_root()) {
    print_as_text(result, session.plan().data->info().unit);
  }
  return ExitCode::finished;
}

}  // namespace lockstep
