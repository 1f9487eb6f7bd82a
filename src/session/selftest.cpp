#include "lockstep/session/selftest.hpp"

#include <algorithm>
#include <iterator>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/numerics.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/session/session.hpp"
#include "session/golden.hpp"

namespace lockstep {
namespace {

using Faults = std::vector<std::string>;

Faults check_ops(Device& device, const std::vector<OpCase>& cases,
                 const SelftestOptions& selection) {
  Faults faults;
  for (const OpCase& op_case : cases) {
    selection.announce(op_case.name);
    faults.push_back(check_op(device, op_case));
  }
  return faults;
}

Faults check_half_ops(Device& gpu, Device& cpu, const std::vector<OpCase>& cases,
                      const SelftestOptions& selection) {
  Faults faults;
  for (const OpCase& op_case : cases) {
    for (const DType format : {DType::bf16, DType::f16}) {
      OpCase rounded = in_half_precision(op_case, format, 0);
      selection.announce(rounded.name);
      faults.push_back(check_against_peer(gpu, cpu, std::move(rounded)));
    }
  }
  return faults;
}

// Rank r sends r + 1 times the same words, so every rank can compute the expected sums.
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

// Each recipe has a short last batch, a short last grain, dropout and clipping. The cnn has batch
// norm, and on two ranks several buckets.
std::vector<Recipe> small_recipes() {
  Recipe images = {.model = {.name = "cnn", .hidden = {300}, .dropout = 0.25}};
  images.data.synthetic_shape = {1, 8, 8};
  Recipe text = {.model = {.name = "gpt", .dropout = 0.25}, .precision = Precision::fp16};
  text.model.text = {.layers = 1, .heads = 2, .width = 16, .context = 8, .vocabulary = 24};
  std::vector<Recipe> recipes = {images, images, text};
  recipes[1].precision = Precision::bf16;
  for (Recipe& recipe : recipes) {
    recipe.optimizer = {.kind = OptimizerKind::adamw, .weight_decay = 0.01, .clip_norm = 1};
    recipe.batch = 14;
    recipe.grain = 3;
    recipe.steps = 4;
    recipe.data.path = "synthetic";
    recipe.data.synthetic_samples = 33;
  }
  return recipes;
}

// One way to train a recipe.
struct Trial {
  int64_t grains_in_flight = 1;
  int64_t restart_step = 0;   // 0 for none
  bool saves_memory = false;  // by sharding all it can, and by recomputing
};

// The state hash after the last step.
std::string hash_of_training(World& world, const Hardware& hardware, const Recipe& recipe,
                             Trial trial) {
  Session session(
      world, recipe,
      {.hardware = {.layout = {.micro_batch = trial.grains_in_flight * recipe.grain},
                    .shard = trial.saves_memory ? ShardChoice::full : ShardChoice::off,
                    .recompute = trial.saves_memory ? RecomputeChoice::on : RecomputeChoice::off},
       .shared_hardware = hardware,
       .loop = {.monitor = {.every = 0}}});
  while (session.record().step < recipe.steps) {
    if (session.step().step == trial.restart_step) {
      session.reload();
    }
  }
  return session.state_hash();
}

Faults check_promise(World& world, const Hardware& hardware, World& alone,
                     const Hardware& alone_hardware) {
  const Trial trials[] = {{.grains_in_flight = 5},
                          {.grains_in_flight = 2, .restart_step = 2},
                          {.grains_in_flight = 2, .restart_step = 2, .saves_memory = true}};
  Faults faults;
  for (const Recipe& recipe : small_recipes()) {
    std::string expected;
    world.together([&] { expected = hash_of_training(alone, alone_hardware, recipe, {}); });
    for (const Trial& trial : trials) {
      if (hash_of_training(world, hardware, recipe, trial) != expected) {
        faults.push_back(fmt::format(
            "{} in {} precision on {} with {} in flight{}{} gave other bits than this rank alone",
            recipe.model.name, recipe.precision == Precision::fp32 ? "full" : "half",
            counted(world.size(), "rank"), counted(trial.grains_in_flight, "grain"),
            trial.saves_memory ? ", sharding, recomputation" : "",
            trial.restart_step > 0 ? " and a restart" : ""));
      }
    }
  }
  return faults;
}

// Fills in `hashes`. Every rank checks its own processor, also in a job that trains on GPUs.
Faults check_golden(World& alone, HardwareOptions options, const SelftestOptions& selection,
                    std::map<std::string, std::string>& hashes) {
  options.device = DeviceChoice::cpu;
  const Hardware cpu = open_hardware(alone, options, Precision::fp32);
  Faults faults;
  for (const GoldenRun& run : golden_runs()) {
    selection.announce(run.name);
    hashes[run.name] = hash_of_training(alone, cpu, run.recipe, {.grains_in_flight = 2});
    if (hashes[run.name] != run.state_hash) {
      faults.push_back(fmt::format("{} gave the state hash {}, not {}", run.name, hashes[run.name],
                                   run.state_hash));
    }
  }
  return faults;
}

// A layer that starts at zero would give its inputs no gradient, and so hide their faults.
void fill_zero_tensors(const ModelSpec& spec, ModelState& state) {
  for (const TensorSpec& parameter : spec.parameters) {
    const auto values = std::span(state.parameters).subspan(parameter.offset, parameter.size());
    if (std::ranges::count(values, 0.0F) == parameter.size()) {
      RandomSequence random(random_key(0, parameter.name));
      std::ranges::generate(values, [&] { return random.uniform(-0.1F, 0.1F); });
    }
  }
}

// For fp32 it is that of a long sum.
double rounding_of(Precision precision) {
  switch (precision) {
    case Precision::fp32:
      return 0x1p-16;
    case Precision::bf16:
      return 0x1p-8;
    default:
      return 0x1p-10;
  }
}

}  // namespace

GrainReport check_first_grain(Session& session, const SelftestOptions& selection) {
  const TrainingPlan& plan = session.plan();
  const Hardware& hardware = session.hardware();
  GrainCheck check = {.spec = plan.model.spec(),
                      .grain = session.runner().read(plan.batches.span(0, 0)),
                      .rounding = rounding_of(plan.recipe.precision),
                      .peer_threads = static_cast<int>(hardware.threads),
                      .announce = selection.announce};
  check.graph = session.runner().graph(check.grain.shape());
  ModelState state;
  hardware.device->store(state);
  fill_zero_tensors(check.spec, state);
  hardware.device->replace(state);
  state.slots.clear();
  state.average.clear();
  const std::unique_ptr<Device> cpu = make_cpu_device(session.context().world, check.peer_threads);
  cpu->load(check.spec, state);
  // The gradient is the grain's mean, or in fp16 its sum, which keeps clear of underflow.
  const int64_t targets = check.grain.span.samples * plan.data->info().targets_per_sample;
  const bool is_fp16 = plan.recipe.precision == Precision::fp16;
  check.constants = {.loss_seed = is_fp16 ? 1 : 1 / static_cast<float>(targets),
                     .stats = StatsScope::whole};
  return check_grain(*hardware.device, *cpu, check);
}

void selftest(World& world, const HardwareOptions& options, const SelftestOptions& selection,
              const std::function<void(const MachineCheck&)>& report) {
  const auto wants = [&](const std::string& name) {
    return selection.only.empty() || std::ranges::count(selection.only, name) > 0;
  };
  const std::unique_ptr<World> alone = world.alone();
  const Hardware alone_hardware = open_hardware(*alone, options, Precision::fp32);
  const auto finish = [&](const std::string& name, const std::string& claim, Faults own,
                          const std::map<std::string, std::string>& hashes = {}) {
    std::erase(own, "");  // the ops that passed
    MachineCheck check = {.name = name, .claim = claim, .hashes = hashes};
    const std::vector<std::string> by_rank = world.gather(join(own, "\n"));
    for (size_t rank = 0; rank < by_rank.size(); ++rank) {
      for (const std::string& fault : split(by_rank[rank], '\n')) {
        check.faults.push_back(fmt::format("rank {}: {}", rank, fault));
      }
    }
    report(check);
  };
  Device& device = *alone_hardware.device;
  std::vector<OpCase> cases = op_cases();
  std::ranges::move(large_op_cases(), std::back_inserter(cases));
  if (wants("ops")) {
    finish("ops", fmt::format("{} cases match the float64 reference and repeat", cases.size()),
           check_ops(device, cases, selection));
  }
  if (wants("half") && alone_hardware.is_gpu) {
    finish("half", "in bf16 and fp16 they match the CPU's rounded results and repeat",
           check_half_ops(device, *make_cpu_device(*alone, 1), cases, selection));
  }
  if (wants("golden")) {
    std::map<std::string, std::string> hashes;
    const Faults faults = check_golden(*alone, options, selection, hashes);
    finish("golden",
           fmt::format("on the CPU, {} runs of the built-in models give the hashes of numerics {}",
                       hashes.size(), numerics_version()),
           faults, hashes);
  }
  if (wants("collectives")) {
    selection.announce("collectives");
    finish("collectives", "integer sums are exact on " + counted(world.size(), "rank"),
           check_collectives(world));
  }
  if (wants("promise")) {
    selection.announce("promise");
    // NCCL is opened only now, so that its failure cannot hide the results above.
    HardwareOptions with_transport = options;
    with_transport.cuda.transport_when_alone = true;
    const Hardware hardware = open_hardware(world, with_transport, Precision::fp32);
    finish("promise", "one state hash in fp32, bf16 and fp16, on any layout and across a restart",
           check_promise(world, hardware, *alone, alone_hardware));
  }
}

}  // namespace lockstep
