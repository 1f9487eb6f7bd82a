#pragma once

#include <optional>

#include "import/aten/call.hpp"

// What the metrics can measure of a captured model: its prediction against its target field.

namespace lockstep::aten {

// The index of that field. Also notes in `scoring` what the graphs say about the two, or why there
// is none. `prediction` may be null.
std::optional<size_t> scored_field(const Description& description, const AtenGraph& evaluation,
                                   const AtenGraph* prediction, Scoring& scoring);

// Hands both to the call's net, if their shapes go together.
void score_prediction(Call& call, const AtenGraph& evaluation, const Proxy& scores,
                      const Proxy& targets);

}  // namespace lockstep::aten
