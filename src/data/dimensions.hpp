#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/readers/readers.hpp"

// What the names of an array's dimensions, as netCDF and h5py store them, say about its axes.

namespace lockstep::data {

// None for a run of checkpoint format 1 or 2, which ignored them.
Names dimensions_of(const Array& array, const DataRequest& request);

// The one axis with this name.
std::optional<int> axis_named(const Names& dimensions, const std::string& name);

// The axis of the inputs that counts the samples: the first, unless the names say otherwise.
int sample_axis(const FileContents& contents, const DataRequest& request);

// The position in `axes` of the one axis that is named as channels, or that alone is not spatial.
std::optional<size_t> named_channel_position(const Names& dimensions, const std::vector<int>& axes);

// Orders the axes by the names that they share with the inputs. One without a match is channels.
std::optional<std::vector<int>> axes_by_name(const Names& own, const Names& of_inputs,
                                             const std::vector<int>& inputs);

}  // namespace lockstep::data
