#pragma once

#include <span>
#include <vector>

#include "lockstep/comm/world.hpp"

namespace lockstep {

// For each class, the logarithm of its softmax's odds. They order the samples as the probabilities
// do, but do not all round to one value near 1.
std::vector<float> log_odds(std::span<const float> logits);

// The area under the ROC curve, averaged over the classes that have scores of both kinds; NaN if
// none has. Each rank gives its own scores, by class. A tie counts half. Collective.
double mean_auc(World& world, const std::vector<std::vector<float>>& positives,
                const std::vector<std::vector<float>>& negatives);

}  // namespace lockstep
