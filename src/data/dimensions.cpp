#include "data/dimensions.hpp"

#include <algorithm>
#include <set>

#include "data/readers/named_arrays.hpp"
#include "data/rows.hpp"

namespace lockstep::data {
namespace {

const std::set<std::string> sample_dimensions = {"sample", "batch", "example", "instance"};
const std::set<std::string> channel_dimensions = {"c",          "channel", "channels", "band",
                                                  "bands",      "rgb",     "color",    "colour",
                                                  "wavelength", "variable"};
const std::set<std::string> space_dimensions = {
    "x",      "y",     "z",   "h",    "w",   "lat",  "lon",    "latitude", "longitude",
    "height", "width", "row", "rows", "col", "cols", "column", "columns"};

bool is_dimension_of(const std::set<std::string>& kind, const std::string& dimension) {
  const Names words = words_of(dimension);
  return !words.empty() && kind.contains(words.back());
}

// The samples are along a dimension that the inputs share with the targets. Of several, it is the
// one named like "sample".
int sample_axis_from_targets(const FileContents& contents, const Names& dimensions,
                             const Names& of_targets) {
  std::vector<int> shared;
  for (int axis = 0; axis < std::ssize(dimensions); ++axis) {
    if (!axis_named(of_targets, dimensions[axis])) {
      continue;
    }
    if (is_dimension_of(sample_dimensions, dimensions[axis])) {
      return axis;
    }
    shared.push_back(axis);
  }
  // The first axes may match although they have no names.
  const bool first_axes_match = of_targets.size() > 1 && contents.targets->header.shape[0] ==
                                                             contents.inputs->header.shape[0];
  return shared.size() == 1 && !first_axes_match ? shared[0] : 0;
}

// Without targets, it is an axis that leaves samples of the size that the model was trained on.
int sample_axis_from_schema(const Shape& shape, const Names& dimensions, const Field& trained) {
  const auto fits = [&](size_t axis) {
    return axis < shape.size() &&
           element_count(shape) / shape[axis] == element_count(trained.shape);
  };
  for (int axis = 0; axis < std::ssize(dimensions); ++axis) {
    if (is_dimension_of(sample_dimensions, dimensions[axis]) && fits(axis)) {
      return axis;
    }
  }
  const size_t as_trained = trained.axes.find('n');
  return fits(as_trained) ? static_cast<int>(as_trained) : 0;
}

}  // namespace

Names dimensions_of(const Array& array, const DataRequest& request) {
  return is_migrated(request.schema) || array.header.reversed ? Names() : array.header.dimensions;
}

std::optional<int> axis_named(const Names& dimensions, const std::string& name) {
  if (name.empty() || std::ranges::count(dimensions, name) != 1) {
    return std::nullopt;
  }
  return static_cast<int>(std::ranges::find(dimensions, name) - dimensions.begin());
}

int sample_axis(const FileContents& contents, const DataRequest& request) {
  const Names dimensions = dimensions_of(*contents.inputs, request);
  const Field* trained = find_field(request.schema, samples_field);
  if (contents.targets) {
    return sample_axis_from_targets(contents, dimensions,
                                    dimensions_of(*contents.targets, request));
  }
  return trained == nullptr || dimensions.empty()
             ? 0
             : sample_axis_from_schema(contents.inputs->logical_shape(), dimensions, *trained);
}

std::optional<size_t> named_channel_position(const Names& dimensions,
                                             const std::vector<int>& axes) {
  std::vector<size_t> channels;
  std::vector<size_t> not_spatial;
  for (size_t at = 1; at < dimensions.size(); ++at) {
    if (is_dimension_of(channel_dimensions, dimensions[axes[at]])) {
      channels.push_back(at);
    }
    if (!is_dimension_of(space_dimensions, dimensions[axes[at]])) {
      not_spatial.push_back(at);
    }
  }
  if (channels.size() == 1 || not_spatial.size() == 1) {
    return channels.size() == 1 ? channels[0] : not_spatial[0];
  }
  return std::nullopt;
}

std::optional<std::vector<int>> axes_by_name(const Names& own, const Names& of_inputs,
                                             const std::vector<int>& inputs) {
  std::vector<int> axes;
  for (size_t at = 0; at < of_inputs.size(); ++at) {
    if (const std::optional<int> axis = axis_named(own, of_inputs[inputs[at]])) {
      axes.push_back(*axis);
    } else if (at != 1) {
      return std::nullopt;
    }
  }
  for (int axis = 0; axis < std::ssize(own) && axes.size() >= 3; ++axis) {
    if (std::ranges::count(axes, axis) == 0) {
      axes.insert(axes.begin() + 1, axis);
    }
  }
  const bool is_permutation = std::ranges::is_permutation(axes, axes_in_order(own.size()));
  return is_permutation && own.size() >= 3 && own.size() <= of_inputs.size() ? std::optional(axes)
                                                                             : std::nullopt;
}

}  // namespace lockstep::data
