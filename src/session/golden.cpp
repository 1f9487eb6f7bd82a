#include "session/golden.hpp"

#include <algorithm>
#include <map>

#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/session/session.hpp"

namespace lockstep {
namespace {

constexpr const char* common_options =
    "data=synthetic synthetic-samples=16 batch=4 grain=2 steps=2 lr=0.01 ";

// Between them, the models also cover the optimizers, schedules and augmentations.
const std::map<std::string, std::string> options_by_model = {
    {"mlp",
     "synthetic-shape=1x19x19 hidden=300,21 dropout=0.25 optimizer=rmsprop momentum=0.9 "
     "lr-decay=0.9 epochs-per-decay=0.3"},
    {"cnn",
     "data=synthetic-bytes synthetic-shape=3x16x16 augment=resized-crop,flip crop-size=12 "
     "hidden=20 optimizer=adam lr-schedule=cosine"},
    {"resnet20",
     "synthetic-shape=3x8x8 width-multiplier=0.75 augment=pad-crop label-smoothing=0.1 "
     "momentum=0.9 nesterov=true"},
    {"resnet18", "synthetic-shape=3x33x33 width-multiplier=0.125 vq-codes=12 vq-splits=2"},
    {"resnet50", "synthetic-shape=3x33x33 width-multiplier=0.0625 weight-decay=1e-4"},
    {"mobilenet_v1", "synthetic-shape=3x33x33 width-multiplier=0.125 momentum=0.9"},
    {"gpt",
     "layers=2 heads=2 width=40 context=19 vocabulary=61 dropout=0.1 optimizer=adamw "
     "weight-decay=0.1 clip-norm=0.5"},
    {"transformer",
     "layers=1 heads=2 width=24 vocabulary=61 batch=96 grain=48 dropout=0.1 label-smoothing=0.1 "
     "optimizer=adamw"},
    {"bruno",
     "data=synthetic-bytes synthetic-shape=1x4x4 synthetic-samples=128 hidden=8,8 "
     "dense-couplings=2 conv-filters=3 conv-blocks=1 sequence-length=4 optimizer=rmsprop-tf"},
};

// From words of the form name=value. A later word overrides an earlier one.
Recipe recipe_from_options(const std::string& words) {
  Recipe recipe;
  std::map<std::string, Setting> settings;
  for (const SettingGroup& group : recipe_settings(recipe)) {
    for (const Setting& setting : group.settings) {
      settings[setting.name] = setting;
    }
  }
  for (const std::string& word : split(words, ' ')) {
    const std::vector<std::string> parts = split(word, '=');
    settings.at(parts.at(0)).parse(parts.at(1));
  }
  return recipe;
}

}  // namespace

std::vector<GoldenRun> golden_runs() {
  std::map<std::string, std::string> hashes = {
#include "session/golden_hashes.inc"
  };
  std::vector<GoldenRun> runs;
  for (const auto& [model, options] : options_by_model) {
    for (const char* precision : {"fp32", "bf16"}) {
      const std::string name = model + "/" + precision;
      const std::string words =
          fmt::format("{}{} model={} precision={}", common_options, options, model, precision);
      runs.push_back({name, recipe_from_options(words), hashes[name]});
    }
  }
  return runs;
}

bool gives_golden_hashes(const World& world, int64_t threads) {
  const std::unique_ptr<World> alone = world.alone();
  const auto gives_its_hash = [&](const GoldenRun& run) {
    Session session(*alone, run.recipe,
                    {.hardware = {.device = DeviceChoice::cpu, .layout = {.threads = threads}},
                     .loop = {.monitor = {.every = 0}}});
    try {
      while (session.record().step < run.recipe.steps) {
        session.step();
      }
    } catch (const SharedError&) {
      return false;  // it diverged
    }
    return session.state_hash() == run.state_hash;
  };
  return std::ranges::all_of(golden_runs(), gives_its_hash);
}

}  // namespace lockstep
