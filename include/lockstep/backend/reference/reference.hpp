#pragma once

#include <vector>

#include "lockstep/backend/device.hpp"

namespace lockstep {

// The elements of each value of a graph, by ValueId, in row-major order.
using ReferenceValues = std::vector<std::vector<double>>;

// A tensor's elements. Integers are exact up to 2^53.
std::vector<double> widened(const Tensor& tensor);

// The graph's inputs, parameters and buffers; computed values are left empty.
ReferenceValues reference_leaves(const Graph& graph, const ModelState& state, const Grain& grain);

// Computes the other values in float64, before any pass. It skips the ops that add to the sums.
void run_reference(const Graph& graph, const StepConstants& constants, const GrainSpan& span,
                   ReferenceValues& values);

}  // namespace lockstep
