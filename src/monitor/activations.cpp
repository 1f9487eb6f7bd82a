#include "lockstep/monitor/monitor.hpp"

#include <algorithm>
#include <cmath>
#include <map>

namespace lockstep {

std::vector<Activation> pool_activations(World& world, const Model& model,
                                         const GrainOutputs& own) {
  const std::vector<std::string>& layers = model.traits().monitored_layers;
  GrainOutputs stats;
  for (const std::vector<Tensor>& outputs : own) {
    stats.emplace_back(outputs.begin(), outputs.begin() + std::ssize(layers));
  }
  stats = gather_outputs(world, stats);

  struct Pool {
    double sum = 0;
    double count = 0;
    double min = INFINITY;
    double max = -INFINITY;
  };
  // A layer that runs twice has two ActivationStats ops, and is reported once.
  std::map<std::string, Pool> pooled;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    Pool& pool = pooled[layers[layer]];
    // Grains are added in the order of the batch, whichever rank ran them.
    for (const std::vector<Tensor>& grain : stats) {
      const std::span<const float> one = grain[layer].as<float>();  // {mean, min, max, count}
      pool.sum += static_cast<double>(one[0]) * one[3];
      pool.min = std::min<double>(pool.min, one[1]);
      pool.max = std::max<double>(pool.max, one[2]);
      pool.count += one[3];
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
