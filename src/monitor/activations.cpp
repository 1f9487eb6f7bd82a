#include "lockstep/monitor/activations.hpp"

#include <algorithm>
#include <cmath>
#include <map>

namespace lockstep {
namespace {

struct PooledTaps {
  double sum = 0;
  double count = 0;
  double least = INFINITY;
  double most = -INFINITY;

  void add(std::span<const float> tap) {
    sum += static_cast<double>(tap[0]) * tap[3];
    least = std::min<double>(least, tap[1]);
    most = std::max<double>(most, tap[2]);
    count += tap[3];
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

  // A layer that runs twice has two taps, and stands once.
  std::map<std::string, PooledTaps> pooled;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    PooledTaps& pool = pooled[layers[layer]];
    // Grains are added in the order of the batch, whichever rank ran them.
    for (const std::vector<Tensor>& grain : stats) {
      pool.add(grain[layer].as<float>());
    }
  }
  std::vector<Activation> activations;
  for (const std::string& layer : layers) {
    if (const auto taken = pooled.extract(layer)) {
      const PooledTaps& pool = taken.mapped();
      const double mean = pool.sum / pool.count;
      activations.push_back({layer, mean, std::max(pool.most - mean, mean - pool.least)});
    }
  }
  return activations;
}

}  // namespace lockstep
