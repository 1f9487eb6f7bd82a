#include "lockstep/session/benchmark.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/backend/cpu/cpu.hpp"

namespace lockstep {
namespace {

// Runs `steps` if that is positive, and else until the first rank's clock shows `seconds`.
BenchResult time_steps(Session& session, int64_t steps, double seconds) {
  BenchResult timing;
  const Stopwatch stopwatch;
  for (uint32_t done = 0; done == 0; session.context().world.max({&done, 1})) {
    const StepReport report = session.step();
    ++timing.steps;
    timing.samples += report.samples;
    timing.split += report.seconds;
    timing.seconds = stopwatch.seconds();
    done = steps > 0 ? timing.steps == steps : timing.seconds >= seconds;
  }
  return timing;
}

// The median of several runs for each instruction.
std::vector<BenchResult::OpTime> profile_ops(Device& device, Program& program, const Grain& grain) {
  constexpr int max_runs = 7;
  constexpr double max_seconds = 3;
  const std::vector<Instruction>& instructions = program.schedule().instructions;
  std::vector<std::vector<double>> samples(instructions.size());
  int runs = 0;
  for (const Stopwatch spent; runs < max_runs && spent.seconds() < max_seconds; ++runs) {
    const std::vector<double> seconds = device.time_instructions(program, grain);
    for (size_t i = 0; i < seconds.size(); ++i) {
      samples[i].push_back(seconds[i]);
    }
  }
  std::vector<BenchResult::OpTime> rows;
  for (size_t i = 0; i < instructions.size(); ++i) {
    std::ranges::sort(samples[i]);
    rows.push_back({instructions[i].layer, op_name(instructions[i].op), samples[i][runs / 2]});
  }
  std::ranges::stable_sort(rows, std::greater(), &BenchResult::OpTime::seconds);
  return rows;
}

int64_t sum_over_ranks(World& world, int64_t own) {
  auto word = static_cast<uint64_t>(own);
  world.sum({&word, 1});
  return static_cast<int64_t>(word);
}

// The CPU back end's counters since `before`, for one step. Collective, so that all ranks measure
// their FMA peak at the same time.
BenchResult::Cpu measure_cpu(const Session& session, const SumCosts& before, int64_t sent_before,
                             int64_t steps) {
  World& world = session.context().world;
  const int64_t threads = session.hardware().threads;
  const SumCosts now = cpu_sum_costs(*session.hardware().device);
  const int64_t sent = world.ring_bytes_sent() - sent_before;
  const int64_t late = now.exchange.bytes_after_backward - before.exchange.bytes_after_backward;
  const double own_peak = measure_fma_peak(static_cast<int>(threads));
  return {.peak_gigaflops = double(sum_over_ranks(world, std::llround(own_peak))) / 1e9,
          .sum_seconds = (now.worker_seconds - before.worker_seconds) / double(threads * steps),
          .exchange_seconds =
              (now.exchange.seconds_in_flight - before.exchange.seconds_in_flight) / double(steps),
          .sent_bytes = sent / steps,
          .sent_during_backward = sent > 0 ? double(sent - late) / double(sent) : 0};
}

}  // namespace

BenchResult benchmark(Session& session, const BenchOptions& options) {
  constexpr int64_t warmup_steps = 3;
  World& world = session.context().world;
  Device& device = *session.hardware().device;
  const bool is_cpu = !session.hardware().is_gpu;
  const Grain grain = session.runner().read(session.plan().batches.span(0, 0));

  // A run's first steps also measure its gradients, so they are never timed.
  const BenchResult warmup = time_steps(session, warmup_steps, 0);
  uint32_t is_brief = warmup.seconds < options.seconds ? 1 : 0;
  world.max({&is_brief, 1});
  if (options.steps == 0 && is_brief != 0) {
    time_steps(session, 0, options.seconds / 10);
  }
  const SumCosts costs_before = is_cpu ? cpu_sum_costs(device) : SumCosts();
  const int64_t sent_before = world.ring_bytes_sent();
  BenchResult result = time_steps(session, options.steps, options.seconds);
  result.peak_bytes = sum_over_ranks(world, peak_resident_bytes());
  if (is_cpu) {
    result.cpu = measure_cpu(session, costs_before, sent_before, result.steps);
  }
  result.flops_per_sample =
      count_flops(session.model().graph(grain.shape(), Mode::train)) / double(grain.span.samples);
  if (options.profile) {
    world.on_root([&] {
      result.profile = profile_ops(device, session.runner().program(grain.shape()), grain);
    });
  }
  return result;
}

}  // namespace lockstep
