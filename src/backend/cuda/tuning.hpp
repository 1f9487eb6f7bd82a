#pragma once

#include <vector>

#include "lockstep/compiler/schedule.hpp"

namespace lockstep::cuda {

// lower(), with the changes that only a GPU wants:
// - Casts of weights are gone. Their readers name the weights in the narrow format, and filters in
//   cuDNN's order; ResidentState keeps such copies.
// - A filter's gradient that is only added up stays in cuDNN's order and format.
Schedule lower_for_gpu(Graph graph);

bool same_place(const Operand& a, const Operand& b);

// The later instructions that read an output of `writer`, which is one of the schedule's own.
std::vector<size_t> readers_of(const Schedule& schedule, const Instruction& writer, size_t output);

// Over channels-last feature maps, such a convolution is one matrix product.
bool is_pointwise(const Conv& conv);

}  // namespace lockstep::cuda
