#include "lockstep/session/selftest.hpp"

#include <algorithm>
#include <iterator>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/session/session.hpp"

namespace lockstep {
namespace {

using Faults = std::vector<std::string>;

Faults check_ops(Device& device, const std::vector<OpCase>& cases) {
  Faults faults;
  for (const OpCase& op_case : cases) {
    faults.push_back(check_op(device, op_case));
  }
  return faults;
}

Faults check_half_ops(Device& gpu, Device& cpu, const std::vector<OpCase>& cases) {
  Faults faults;
  for (const OpCase& op_case : cases) {
    for (const DType format : {DType::bf16, DType::f16}) {
      faults.push_back(check_against_peer(gpu, cpu, in_half_precision(op_case, format, 0)));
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

// The state hash after the last step. A `restart_step` of 0 is none.
std::string hash_of_training(World& world, const Hardware& hardware, const Recipe& recipe,
                             int64_t grains_in_flight, int64_t restart_step) {
  Session session(world, recipe,
                  {.hardware = {.layout = {.micro_batch = grains_in_flight * recipe.grain}},
                   .shared_hardware = hardware,
                   .loop = {.monitor = {.every = 0}}});
  while (session.record().step < recipe.steps) {
    if (session.step().step == restart_step) {
      session.reload();
    }
  }
  return session.state_hash();
}

Faults check_promise(World& world, const Hardware& hardware, World& alone,
                     const Hardware& alone_hardware) {
  Faults faults;
  for (const Recipe& recipe : small_recipes()) {
    std::string expected;
    world.together([&] { expected = hash_of_training(alone, alone_hardware, recipe, 1, 0); });
    for (const auto& [in_flight, restart_step] : {std::pair(5, 0), {2, 2}}) {
      if (hash_of_training(world, hardware, recipe, in_flight, restart_step) != expected) {
        faults.push_back(fmt::format(
            "{} in {} precision on {} with {} in flight{} gave other bits than this rank alone",
            recipe.model.name, recipe.precision == Precision::fp32 ? "full" : "half",
            counted(world.size(), "rank"), counted(in_flight, "grain"),
            restart_step > 0 ? " and a restart" : ""));
      }
    }
  }
  return faults;
}

}  // namespace

void selftest(World& world, const Hardware& hardware, const HardwareOptions& options,
              const std::function<void(const MachineCheck&)>& report) {
  const std::unique_ptr<World> alone = world.alone();
  const Hardware alone_hardware = open_hardware(*alone, options, Precision::fp32);
  const auto finish = [&](const std::string& name, const std::string& claim, Faults own) {
    std::erase(own, "");  // the ops that passed
    MachineCheck check = {name, claim};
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
  finish("ops", fmt::format("{} cases match the float64 reference and repeat", cases.size()),
         check_ops(device, cases));
  if (alone_hardware.is_gpu) {
    finish("half", "in bf16 and fp16 they match the CPU's rounded results and repeat",
           check_half_ops(device, *make_cpu_device(*alone, 1), cases));
  }
  finish("collectives", "integer sums are exact on " + counted(world.size(), "rank"),
         check_collectives(world));
  finish("promise",
         "one state hash in fp32, bf16 and fp16, whatever the ranks, the micro-batch and a restart",
         check_promise(world, hardware, *alone, alone_hardware));
}

}  // namespace lockstep
