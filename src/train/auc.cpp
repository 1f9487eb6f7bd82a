#include "train/auc.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/core/elementary.hpp"
#include "lockstep/runtime/grain_runner.hpp"

namespace lockstep {

std::vector<float> log_odds(std::span<const float> logits) {
  const size_t best = std::ranges::max_element(logits) - logits.begin();
  // The others are summed relative to the second best, so that they cannot all underflow.
  double second = -INFINITY;
  for (size_t k = 0; k < logits.size(); ++k) {
    second = k == best ? second : std::max<double>(second, logits[k]);
  }
  std::vector<double> terms(logits.size());
  double others = 0;
  for (size_t k = 0; k < logits.size(); ++k) {
    terms[k] = k == best ? 0 : logits[k] == second ? 1 : elementary::exp(logits[k] - second);
    others += terms[k];
  }
  const double top = logits[best];
  const double scale = elementary::exp(second - top);
  std::vector<float> odds(logits.size());
  for (size_t k = 0; k < logits.size(); ++k) {
    odds[k] = static_cast<float>(k == best ? top - second - elementary::log(others)
                                           : logits[k] - top -
                                                 elementary::log1p((others - terms[k]) * scale));
  }
  return odds;
}

// Only the positives travel, which for many classes are few. Each rank sets its negatives against
// them all.
double mean_auc(World& world, const std::vector<std::vector<float>>& positives,
                const std::vector<std::vector<float>>& negatives) {
  GrainOutputs own(1);
  for (const std::vector<float>& scores : positives) {
    own[0].push_back(Tensor::zeros(DType::f32, {std::ssize(scores)}));
    std::ranges::copy(scores, own[0].back().as<float>().begin());
  }
  const GrainOutputs by_rank = gather_outputs(world, own);
  std::vector<uint64_t> half_wins(positives.size());
  std::vector<uint64_t> pairs(positives.size());
  for (size_t k = 0; k < positives.size(); ++k) {
    std::vector<float> all;
    for (const std::vector<Tensor>& scores : by_rank) {
      all.insert(all.end(), scores[k].as<float>().begin(), scores[k].as<float>().end());
    }
    std::ranges::sort(all);
    for (const float negative : negatives[k]) {
      const auto [first_equal, first_above] = std::equal_range(all.begin(), all.end(), negative);
      half_wins[k] += (all.end() - first_equal) + (all.end() - first_above);
    }
    pairs[k] = all.size() * negatives[k].size();
    world.heartbeat();
  }
  world.sum(half_wins);
  world.sum(pairs);
  double sum = 0;
  double classes = 0;
  for (size_t k = 0; k < pairs.size(); ++k) {
    if (pairs[k] > 0) {
      sum += static_cast<double>(half_wins[k]) / (2 * static_cast<double>(pairs[k]));
      ++classes;
    }
  }
  return classes > 0 ? sum / classes : NAN;
}

}  // namespace lockstep
