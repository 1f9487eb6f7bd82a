#pragma once

#include "import/aten/file.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep::aten {

// Adds the captured graph of the net's mode and grain. Returns the prediction, or no_value.
ValueId add_captured_graph(Net& net);

// By field, whether a prediction reads it. The others are targets.
std::vector<bool> fields_of_prediction(const Description& description);

}  // namespace lockstep::aten
