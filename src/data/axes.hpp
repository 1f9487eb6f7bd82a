#pragma once

#include <vector>

#include "data/readers/readers.hpp"

// Infers which axis of a stored array is which. Both results are permutations for Rows: the sample
// axis first, then the others in the model's order.

namespace lockstep::data {

// Refuses an ambiguous shape, unless --data-layout or the model's input shape decides it.
std::vector<int> input_axes(const FileContents& contents, const DataRequest& request);

// Refuses targets that are not one for each of the `samples`.
std::vector<int> target_axes(const FileContents& contents, int64_t samples, bool samples_are_last);

// Whether two shapes are equal after squeezing out the axes of extent 1.
bool equal_when_squeezed(Shape first, Shape second);

}  // namespace lockstep::data
