// Checks a user's own machine, with the device and the ranks that a job would have.

#include <algorithm>
#include <iterator>

#include "cli/command_line.hpp"
#include "cli/train_options.hpp"
#include "lockstep/backend/checks/peer_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

using Faults = std::vector<std::string>;

Faults check_ops(Device& device, const std::vector<OpCase>& cases) {
  Faults faults;
  for (const OpCase& op_case : cases) {
    faults.push_back(check_op(device, op_case));
  }
  std::erase(faults, "");
  return faults;
}

Faults check_half_ops(Device& gpu, Device& cpu, const std::vector<OpCase>& cases) {
  Faults faults;
  for (const OpCase& op_case : cases) {
    for (const DType format : {DType::bf16, DType::f16}) {
      faults.push_back(check_against_peer(gpu, cpu, in_half_precision(op_case, format, 0)));
    }
  }
  std::erase(faults, "");
  return faults;
}

// Every rank can work out what the others sent.
Faults check_collectives(World& world) {
  Faults faults;
  for (const int64_t count : {int64_t{1}, int64_t{1000}, int64_t{300'007}}) {
    const auto word = [](int64_t i) { return uint64_t{random_words(0, 0, 0, i).word[0]} << 20; };
    const uint64_t sum_of_ranks = uint64_t(world.size()) * (world.size() + 1) / 2;
    std::vector<uint64_t> words(count);
    for (int64_t i = 0; i < count; ++i) {
      words[i] = word(i) * (world.rank() + 1);
    }
    std::vector<uint64_t> whole = words;
    world.sum(whole);
    world.reduce_scatter(words);
    const Range own = even_range(count, world.size(), world.rank());
    std::vector<float> marks(count);
    for (int64_t i = own.first; i < own.first + own.count; ++i) {
      marks[i] = words[i] == word(i) * sum_of_ranks ? float(i + 1) : 0;
    }
    world.all_gather(marks);
    for (int64_t i = 0; i < count; ++i) {
      if (whole[i] != word(i) * sum_of_ranks || marks[i] != float(i + 1)) {
        faults.push_back(fmt::format("word {} of a sum of {} is wrong", i, count));
        break;
      }
    }
  }
  return faults;
}

TrainingPlan job_of(Recipe recipe, Precision precision) {
  recipe.optimizer = {.kind = OptimizerKind::adamw, .weight_decay = 0.01, .clip_norm = 1};
  recipe.precision = precision;
  recipe.batch = 14;
  recipe.grain = 3;
  recipe.steps = 4;
  recipe.data.path = "synthetic";
  recipe.data.synthetic_samples = 33;
  resolve(recipe);
  resolve_model(recipe.model);
  return open_plan(recipe);
}

// Each has a short last batch, a short last grain, dropout and clipping. The first has batch norm,
// and on two ranks several buckets.
std::vector<TrainingPlan> small_jobs() {
  Recipe images = {.model = {.name = "cnn", .hidden = {300}, .dropout = 0.25}};
  images.data.synthetic_shape = {1, 8, 8};
  Recipe text = {.model = {.name = "gpt", .dropout = 0.25}};
  text.model.text = {.layers = 1, .heads = 2, .width = 16, .context = 8, .vocabulary = 24};
  std::vector<TrainingPlan> jobs;
  jobs.push_back(job_of(images, Precision::fp32));
  jobs.push_back(job_of(images, Precision::bf16));
  jobs.push_back(job_of(text, Precision::fp16));
  return jobs;
}

// The state hash at the end. At `restart_step` the state leaves the device and comes back.
std::string hash_of_training(const RankContext& context, const TrainingPlan& job,
                             int64_t restart_step) {
  ModelState state = starting_state(job.model, job.recipe);
  Observer nobody;
  LossScale loss_scale;
  int64_t step = 0;
  for (const int64_t end : {restart_step, job.batches.total_steps()}) {
    if (step == end) {
      continue;
    }
    context.device.load(job.model.spec(), state);
    Stepper stepper(context, job, nobody);
    stepper.resume_with(loss_scale);
    while (step < end) {
      stepper.run(step++);
    }
    context.device.store(state);
    loss_scale = stepper.loss_scale();
  }
  return state_hash(
      step, name_tensors(job.model.spec(), state, optimizer_slots(job.recipe.optimizer), step));
}

Faults check_promise(const RankContext& alone, const RankContext& all) {
  Faults faults;
  for (const TrainingPlan& job : small_jobs()) {
    const std::string expected = hash_of_training({alone.world, alone.device, 1}, job, 0);
    for (const auto& [in_flight, restart_step] : {std::pair(5, 0), {2, 2}}) {
      if (hash_of_training({all.world, all.device, in_flight}, job, restart_step) != expected) {
        faults.push_back(fmt::format(
            "{} in {} precision on {} with {} in flight{} gave other bits than this rank alone",
            job.recipe.model.name, job.recipe.precision == Precision::fp32 ? "full" : "half",
            counted(all.world.size(), "rank"), counted(in_flight, "grain"),
            restart_step > 0 ? " and a restart" : ""));
      }
    }
  }
  return faults;
}

}  // namespace

ExitCode run_selftest(const Invocation& invocation) {
  World& world = invocation.world;
  HardwareOptions options;
  bool json = false;
  const CommandLine line(invocation,
                         {{"Options", {json_setting(json)}}, hardware_settings(options)});
  world.set_hang_timeout(options.hang_timeout);
  std::FILE* stream = json ? stderr : stdout;

  HardwareOptions linked = options;
  linked.cuda.transport_when_alone = true;
  const Hardware hardware = take_hardware(world, linked, Precision::fp32);
  const std::unique_ptr<World> alone = world.alone();
  const Hardware own = take_hardware(*alone, options, Precision::fp32);
  if (world.is_root()) {
    print_hardware(stream, hardware);
    print_field(stream, "machine", machine_fingerprint(*hardware.device));
  }

  bool passed = true;
  Json::Members results;
  const auto report = [&](const std::string& name, const std::string& claim, const Faults& found) {
    Faults faults;
    const std::vector<std::string> by_rank = world.gather(join(found, "\n"));
    for (size_t rank = 0; rank < by_rank.size(); ++rank) {
      for (const std::string& fault : split(by_rank[rank], '\n')) {
        faults.push_back(fmt::format("rank {}: {}", rank, fault));
      }
    }
    passed = passed && faults.empty();
    results.emplace_back(name, Json::object({{"passed", faults.empty()}, {"faults", faults}}));
    if (world.is_root()) {
      print_field(stream, name,
                  faults.empty() ? "ok: " + claim : "FAILED\n  " + join(faults, "\n  "));
      std::fflush(stream);
    }
  };
  std::vector<OpCase> cases = op_cases();
  std::ranges::move(large_op_cases(), std::back_inserter(cases));
  report("ops", fmt::format("{} cases match the float64 reference and repeat", cases.size()),
         check_ops(*own.device, cases));
  if (own.is_gpu) {
    report("half", "in bf16 and fp16 they match the CPU's rounded results and repeat",
           check_half_ops(*own.device, *make_cpu_device(*alone, 1), cases));
  }
  report("collectives", "integer sums are exact on " + counted(world.size(), "rank"),
         check_collectives(world));
  report("promise",
         "one state hash in fp32, bf16 and fp16, whatever the ranks, the micro-batch and a restart",
         check_promise({*alone, *own.device}, {world, *hardware.device}));

  if (world.is_root() && json) {
    print_json({{"passed", passed},
                {"device", hardware.device->info().kind},
                {"checks", Json::object(results)}});
  }
  return passed ? ExitCode::finished : ExitCode::failure;
}

}  // namespace lockstep
