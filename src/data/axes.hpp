#pragma once

#include <string>
#include <vector>

#include "data/readers/readers.hpp"

// Infers which axis of a stored array is which. The results are permutations for Rows: the sample
// axis first, then the others in the model's order.

namespace lockstep::data {

// Refuses an ambiguous shape, unless --data-layout, the model, the names of the dimensions or the
// run's schema decides it.
std::vector<int> input_axes(const FileContents& contents, const DataRequest& request);

// `inputs` is from input_axes(). Refuses targets that are not one for each sample. Targets
// for each pixel that are stored like the samples are permuted like them.
std::vector<int> target_axes(const FileContents& contents, const std::vector<int>& inputs,
                             const DataRequest& request);

// The same for a further input that the file has. The caller checks the resulting shape.
std::vector<int> extra_input_axes(const FileContents& contents, const std::vector<int>& inputs,
                                  const Field& wanted, const DataRequest& request);

// A permutation as --data-layout spells it, such as "nhwc"; empty if the axes are in order.
std::string axis_letters(const std::vector<int>& axes);

// Whether two shapes are equal after squeezing out the axes of extent 1.
bool equal_when_squeezed(Shape first, Shape second);

}  // namespace lockstep::data
