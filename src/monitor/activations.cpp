#include "lockstep/monitor/activations.hpp"

#include <algorithm>
#include <cmath>
#include <map>

namespace lockstep {
namespace {

struct PooledStats {
  double sum = 0;
  double count = 0;
  double min = INFINITY;
  double max = -INFINITY;

  // An ActivationStats output: {mean, min, max, count}.
  void add(std::span<const float> stats) {
    sum += static_cast<double>(stats[0]) * stats[3];
    min = std::min<double>(min, stats[1]);
    max = std::max<double>(max, stats[2]);
    count += stats[3];
  }
};

}  // namespace

std::vector<Activation> pool_activations(World& world, const Model& model,
                                         const GrainOutputs& own) {
  const std::vector<std::string>& layers = model.traits().monitored_layers;
  GrainOutputs stats;
  for (const std::vector<Tensor>& outputs : own) {
    stats.emplace_back(outputs.begin(), outputs.begin() + std::ssize(layers));
  }
  stats = gather_outputs(world, stats);

  // A layer that runs twice has two ActivationStats ops, and is reported once.
  std::map<std::string, PooledStats> pooled;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    PooledStats& pool = pooled[layers[layer]];
    // Grains are added in the order of the batch, whichever rank ran them.
    for (const std::vector<Tensor>& grain : stats) {
      pool.add(grain[layer].as<float>());
    }
  }
  std::vector<Activation> activations;
  for (const std::string& layer : layers) {
    if (const auto entry = pooled.extract(layer)) {
      const auto [sum, count, min, max] = entry.mapped();
      const double mean = sum / count;
      activations.push_back({layer, mean, std::max(max - mean, mean - min)});
    }
  }
  return activations;
}

}  // namespace lockstep
