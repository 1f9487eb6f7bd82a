#pragma once

#include "lockstep/report/events.hpp"
#include "lockstep/runtime/grain_runner.hpp"

namespace lockstep {

// Statistics of each monitored layer over the global batch. `own` has the outputs of this rank's
// grains. Collective.
std::vector<Activation> pool_activations(World& world, const Model& model, const GrainOutputs& own);

}  // namespace lockstep
