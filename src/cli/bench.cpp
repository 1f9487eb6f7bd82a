// Times the very step that `train` runs, and writes nothing.

#include <algorithm>
#include <cmath>

#include "cli/command_line.hpp"
#include "cli/memory.hpp"
#include "cli/train_options.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/checkpoint/first_tokenizer.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

constexpr int64_t warmup_steps = 3;

// A number of steps if that is positive, else a time.
struct Length {
  int64_t steps = 0;
  double seconds = 0;
};

struct Timing {
  int64_t steps = 0;
  int64_t samples = 0;
  double seconds = 0;
  TimeSplit split;
};

Timing time_steps(World& world, Stepper& stepper, int64_t first_step, Length length) {
  Timing timing;
  const Stopwatch stopwatch;
  for (uint32_t done = 0; done == 0; world.max({&done, 1})) {
    const StepReport report = stepper.run(first_step + timing.steps++);
    timing.samples += report.samples;
    timing.split += report.seconds;
    timing.seconds = stopwatch.seconds();
    done = (length.steps > 0 ? timing.steps == length.steps : timing.seconds >= length.seconds) ? 1
                                                                                                : 0;
  }
  return timing;
}

struct ProfileRow {
  std::string layer;
  std::string op;
  double seconds = 0;
};

// One grain on one worker: the median of several runs for each instruction, slowest first.
std::vector<ProfileRow> profile_grain(Device& device, Program& program, const Grain& grain) {
  constexpr int runs = 7;
  const std::vector<Instruction>& instructions = program.schedule().instructions;
  std::vector<std::vector<double>> samples(instructions.size());
  for (int run = 0; run < runs; ++run) {
    const std::vector<double> seconds = device.time_instructions(program, grain);
    for (size_t i = 0; i < seconds.size(); ++i) {
      samples[i].push_back(seconds[i]);
    }
  }
  std::vector<ProfileRow> rows;
  for (size_t i = 0; i < instructions.size(); ++i) {
    std::ranges::sort(samples[i]);
    rows.push_back({instructions[i].layer, op_name(instructions[i].op), samples[i][runs / 2]});
  }
  std::ranges::stable_sort(rows, std::greater(), &ProfileRow::seconds);
  return rows;
}

int64_t sum_over_ranks(World& world, int64_t own) {
  auto word = static_cast<uint64_t>(own);
  world.sum({&word, 1});
  return static_cast<int64_t>(word);
}

// What only the CPU back end can tell. The seconds and bytes are this rank's, for one step.
struct CpuResult {
  double peak_gigaflops = 0;  // of all ranks' threads
  double sum_seconds = 0;     // of the average worker
  double exchange_seconds = 0;
  int64_t sent_bytes = 0;
  double sent_during_backward = 0;
};

class CpuMeter {
 public:
  CpuMeter(World& world, const Hardware& hardware)
      : world_(world),
        hardware_(hardware),
        before_(cpu_sum_costs(*hardware.device)),
        sent_before_(world.ring_bytes_sent()) {}

  // Collective, so that all ranks load their cores at the same time.
  CpuResult read(int64_t steps) const {
    const SumCosts now = cpu_sum_costs(*hardware_.device);
    const int64_t sent = world_.ring_bytes_sent() - sent_before_;
    const int64_t late = now.exchange.bytes_after_backward - before_.exchange.bytes_after_backward;
    const double own_peak = measure_fma_peak(static_cast<int>(hardware_.threads));
    return {
        .peak_gigaflops = double(sum_over_ranks(world_, std::llround(own_peak))) / 1e9,
        .sum_seconds =
            (now.worker_seconds - before_.worker_seconds) / double(hardware_.threads * steps),
        .exchange_seconds =
            (now.exchange.seconds_under_way - before_.exchange.seconds_under_way) / double(steps),
        .sent_bytes = sent / steps,
        .sent_during_backward = sent > 0 ? double(sent - late) / double(sent) : 0};
  }

 private:
  World& world_;
  const Hardware& hardware_;
  SumCosts before_;
  int64_t sent_before_;
};

struct Result {
  Timing timing;
  double flops_per_sample = 0;
  int64_t peak_bytes = 0;
  std::optional<CpuResult> cpu;
  std::vector<ProfileRow> profile;

  double samples_per_second() const { return static_cast<double>(timing.samples) / timing.seconds; }
  double step_seconds() const { return timing.seconds / static_cast<double>(timing.steps); }
  double gigaflops() const { return flops_per_sample * samples_per_second() / 1e9; }
  double exposed_seconds() const { return timing.split.communication / double(timing.steps); }
};

void print_as_json(const Result& result, const std::string& device) {
  std::vector<Json> profile;
  for (const ProfileRow& row : result.profile) {
    profile.push_back(
        Json::object({{"layer", row.layer}, {"op", row.op}, {"seconds", row.seconds}}));
  }
  const TimeSplit& split = result.timing.split;
  Json::Members members = {{"device", device},
                           {"steps", result.timing.steps},
                           {"samples_per_s", result.samples_per_second()},
                           {"step_seconds", result.step_seconds()},
                           {"gflop_per_s", result.gigaflops()},
                           {"peak_memory_bytes", result.peak_bytes},
                           {"compute_share", split.compute / split.total()},
                           {"communication_share", split.communication / split.total()},
                           {"data_wait_share", split.data_wait / split.total()},
                           {"communication_seconds", result.exposed_seconds()}};
  if (const std::optional<CpuResult>& cpu = result.cpu) {
    members.insert(members.end(), {{"fma_peak_gflop_per_s", cpu->peak_gigaflops},
                                   {"fma_peak_share", result.gigaflops() / cpu->peak_gigaflops},
                                   {"integer_sum_share", cpu->sum_seconds / result.step_seconds()},
                                   {"exchange_seconds", cpu->exchange_seconds},
                                   {"sent_bytes", cpu->sent_bytes},
                                   {"sent_during_backward_share", cpu->sent_during_backward}});
  }
  members.emplace_back("profile", profile);
  print_json(members);
}

void print_cpu_fields(const Result& result, const CpuResult& cpu) {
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

void print_profile(const std::vector<ProfileRow>& profile) {
  constexpr size_t max_rows = 16;
  double total = 0;
  for (const ProfileRow& row : profile) {
    total += row.seconds;
  }
  fmt::print("\none grain on one worker takes {:.3f} ms; the slowest of its {} ops:\n", 1e3 * total,
             profile.size());
  for (size_t i = 0; i < std::min(max_rows, profile.size()); ++i) {
    const ProfileRow& row = profile[i];
    fmt::print("{:>9.3f} ms {:>5.1f}%  {:<18} {}\n", 1e3 * row.seconds, 100 * row.seconds / total,
               row.op, row.layer);
  }
}

void print_as_text(const Result& result, const std::string& unit) {
  print_field(stdout, "speed",
              fmt::format("{} {}s/s, {:.2f} ms a step, {:.1f} GFLOP/s, over {}",
                          count_text(std::llround(result.samples_per_second())), unit,
                          1e3 * result.step_seconds(), result.gigaflops(),
                          counted(result.timing.steps, "step")));
  print_field(stdout, "time", split_text(result.timing.split));
  if (result.cpu) {
    print_cpu_fields(result, *result.cpu);
  }
  print_field(stdout, "memory",
              bytes_text(result.peak_bytes) + " on the hosts at the peak, all ranks");
  if (!result.profile.empty()) {
    print_profile(result.profile);
  }
}

Result measure(World& world, const Hardware& hardware, Stepper& stepper, Length length) {
  const Length warmup = {length.steps > 0 ? warmup_steps : 0, length.seconds / 10};
  const int64_t first_step = time_steps(world, stepper, 0, warmup).steps;
  std::optional<CpuMeter> meter;
  if (!hardware.is_gpu) {
    meter.emplace(world, hardware);
  }
  Result result = {time_steps(world, stepper, first_step, length)};
  result.peak_bytes = sum_over_ranks(world, peak_resident_bytes());
  if (meter) {
    result.cpu = meter->read(result.timing.steps);
  }
  return result;
}

}  // namespace

ExitCode run_bench(const Invocation& invocation) {
  World& world = invocation.world;
  TrainOptions options;
  options.recipe.data.path = "synthetic";
  double seconds = 5;
  bool profiles = true;
  std::vector<SettingGroup> groups = train_settings(options);
  groups.insert(groups.begin(),
                {"Bench",
                 {duration_setting("seconds", seconds, "how long to measure"),
                  flag_setting("profile", profiles, "time each op of a grain afterwards")}});
  const CommandLine line(invocation, groups);
  world.set_hang_timeout(options.hardware.hang_timeout);

  Layout& layout = options.hardware.layout;
  layout.ranks = world.size();
  int64_t in_flight = 0;
  std::optional<TrainingPlan> job;
  const Assets tokenizer = first_tokenizer(world, options.recipe.model);
  world.together([&] {
    in_flight = settle_recipe(options.recipe, layout);
    job = open_plan(options.recipe, tokenizer);
    check_memory(*job, world, options.hardware.device);
  });
  const Hardware hardware = take_hardware(world, options.hardware, job->recipe.precision);
  const RankContext context = {world, *hardware.device, in_flight, hardware.loader_threads};
  Observer nobody;
  std::optional<Stepper> stepper;
  world.together([&] {
    context.device.load(job->model.spec(), starting_state(job->model, job->recipe));
    stepper.emplace(context, *job, nobody);
  });
  if (world.is_root()) {
    print_start(options.json ? stderr : stdout, *job, hardware, layout,
                stepper->runner().grains_in_flight());
    std::fflush(stdout);
  }

  const int64_t steps = line.has_argument("steps") && !line.has("seconds") ? job->recipe.steps : 0;
  const Grain grain = job->data->read(job->batches.span(0, 0));
  const int64_t samples = grain.span.samples;
  Result result = measure(world, hardware, *stepper, {steps, seconds});
  result.flops_per_sample =
      count_flops(job->model.graph(grain.shape(), Mode::train)) / double(samples);
  world.on_root([&] {
    if (profiles) {
      result.profile =
          profile_grain(context.device, stepper->runner().program(grain.shape()), grain);
    }
    if (options.json) {
      print_as_json(result, context.device.info().kind);
    } else {
      print_as_text(result, job->data->info().unit);
    }
  });
  return ExitCode::finished;
}

}  // namespace lockstep
