#include "data/axes.hpp"

#include <algorithm>
#include <optional>

#include "data/dimensions.hpp"
#include "data/rows.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

std::vector<int> stated_axes(const Array& array, const std::string& letters) {
  if (letters.size() != array.header.shape.size()) {
    refuse("--data-layout is {}, with {} axes, but {} has the shape {}", letters, letters.size(),
           array.header.place, shape_text(array.logical_shape()));
  }
  std::vector<int> axes;
  for (const char letter : std::string_view("ncdhwf")) {
    if (const size_t axis = letters.find(letter); axis != std::string::npos) {
      axes.push_back(static_cast<int>(axis));
    }
  }
  return axes;
}

// One axis moves to the front, and the others keep their order.
std::vector<int> axis_first(size_t count, size_t axis) {
  std::vector<int> axes = axes_in_order(count);
  const auto moved = axes.begin() + static_cast<int>(axis);
  std::rotate(axes.begin(), moved, moved + 1);
  return axes;
}

// The shape of one sample under a permutation.
Shape row_shape(const Shape& shape, const std::vector<int>& axes) {
  Shape row;
  for (const int axis : std::span(axes).subspan(1)) {
    row.push_back(shape[axis]);
  }
  return row;
}

// ---- The axes of the samples

bool can_be_targets_of(const Shape& targets, int64_t samples) {
  const int64_t values = element_count(targets);
  const bool is_vector = values == std::max(targets.front(), targets.back());
  return is_vector ? values == samples : targets.front() == samples || targets.back() == samples;
}

bool samples_are_last(const FileContents& contents, const Shape& model_shape,
                      const Field* trained) {
  const Shape shape = contents.inputs->logical_shape();
  if (contents.axes != Axes::samples_first_or_last || shape.size() == 1) {
    return false;
  }
  const auto fits = [&](int64_t samples) {
    if (!model_shape.empty()) {
      return element_count(shape) / samples == element_count(model_shape);
    }
    return !contents.targets || can_be_targets_of(contents.targets->logical_shape(), samples);
  };
  if (fits(shape.front()) && fits(shape.back())) {
    if (trained != nullptr && trained->axes.size() == shape.size()) {
      return trained->axes.ends_with('n');
    }
    const std::string rest =
        shape.size() == 2 ? "f" : std::string("hwc").substr(0, shape.size() - 1);
    refuse(
        "{} has the shape {}, so its samples could be first or last; state the axes, as "
        "--data-layout n{} or --data-layout {}n",
        contents.inputs->header.place, shape_text(shape), rest, rest);
  }
  return fits(shape.back());
}

// Whether an image's or volume's own extents put its channels last; nullopt if they could be
// either.
std::optional<bool> shape_says_channels_last(const Shape& sample) {
  const int64_t first = sample.front();
  const int64_t last = sample.back();
  if (first == 1 && (last == 1 || element_count(sample) == last)) {
    return false;
  }
  const auto is_grey_or_colour = [](int64_t extent) { return extent == 1 || extent == 3; };
  const bool ends_square = sample[sample.size() - 2] == last;
  const bool seems_last = is_grey_or_colour(last) || (last <= 4 && first > 4 && !ends_square);
  const bool seems_first = is_grey_or_colour(first) || ends_square || (first <= 4 && !seems_last);
  // Such as 8x8x8 or 3x3x200: a square with many bands.
  const bool may_be_bands =
      !seems_last && std::count(sample.begin(), sample.end() - 1, first) == std::ssize(sample) - 1;
  return may_be_bands || seems_first == seems_last ? std::nullopt : std::optional(seems_last);
}

// Later files may have images of another size, but have the channels of the training data.
std::optional<bool> schema_says_channels_last(const Shape& sample, const DataRequest& request) {
  const Field* trained = find_field(request.schema, samples_field);
  if (trained == nullptr || trained->shape.size() != sample.size()) {
    return std::nullopt;
  }
  const bool fits_first = sample.front() == trained->shape[0];
  const bool fits_last = sample.back() == trained->shape[0];
  if (fits_first && fits_last) {
    // Another run's files, or files without names for their arrays, say nothing about these.
    const bool is_known = !request.is_from_other_run && !(trained->axes + trained->array).empty();
    return is_known ? std::optional(trained->axes.find('c') > trained->axes.find('w'))
                    : std::nullopt;
  }
  return fits_first || fits_last ? std::optional(fits_last) : std::nullopt;
}

// The position in `axes` of the channels of an image or volume.
size_t channel_position(const Array& array, const std::vector<int>& axes, const Shape& model_shape,
                        const DataRequest& request) {
  const Shape sample = row_shape(array.logical_shape(), axes);
  const Field* trained = find_field(request.schema, samples_field);
  Shape rotated = sample;
  std::rotate(rotated.begin(), rotated.end() - 1, rotated.end());
  for (const Shape& wanted : {model_shape, trained != nullptr ? trained->shape : Shape()}) {
    if ((wanted == rotated) != (wanted == sample)) {
      return wanted == rotated ? sample.size() : 1;
    }
  }
  if (const auto named = named_channel_position(dimensions_of(array, request), axes)) {
    return *named;
  }
  std::optional<bool> are_last = schema_says_channels_last(sample, request);
  are_last = are_last ? are_last : shape_says_channels_last(sample);
  if (!are_last) {
    const auto layout = [&](std::string letters) { return letters.insert(axes[0], "n"); };
    const std::string space = sample.size() == 3 ? "hw" : "dhw";
    refuse(
        "{} has samples of shape {}, so its channels could be first or last; state the axes, as "
        "--data-layout {} or --data-layout {}",
        array.header.place, shape_text(sample), layout("c" + space), layout(space + "c"));
  }
  return *are_last ? sample.size() : 1;
}

// ---- The axes of the arrays beside the samples

// Moves only the axis that counts the samples; nullopt if no axis does.
std::optional<std::vector<int>> plain_axes(const Array& array, const FileContents& contents,
                                           const std::vector<int>& inputs,
                                           const DataRequest& request) {
  const Shape shape = array.logical_shape();
  const int64_t samples = contents.inputs->logical_shape()[inputs[0]];
  if (const Names names = dimensions_of(*contents.inputs, request); !names.empty()) {
    const std::optional<int> named = axis_named(dimensions_of(array, request), names[inputs[0]]);
    if (named && shape[*named] == samples) {
      return axis_first(shape.size(), *named);
    }
  }
  const bool samples_last = inputs[0] != 0;
  if (shape.front() == samples && !(samples_last && shape.back() == samples)) {
    return axes_in_order(shape.size());
  }
  if (shape.back() == samples &&
      (shape.size() == 2 || samples_last || element_count(shape) == samples)) {
    return axis_first(shape.size(), shape.size() - 1);
  }
  return std::nullopt;
}

// For an array with values at each pixel that is stored like the samples: their permutation, less
// the channels if it has none.
std::optional<std::vector<int>> pixel_axes(const Array& array, const FileContents& contents,
                                           const std::vector<int>& inputs,
                                           const DataRequest& request) {
  if (auto named = axes_by_name(dimensions_of(array, request),
                                dimensions_of(*contents.inputs, request), inputs)) {
    return named;
  }
  const Shape shape = array.logical_shape();
  const Shape of_inputs = contents.inputs->logical_shape();
  std::vector<int> axes = inputs;
  if (shape.size() + 1 == axes.size() && shape.size() >= 3) {
    axes.erase(axes.begin() + 1);
    std::ranges::for_each(axes, [&](int& axis) { axis -= axis > inputs[1] ? 1 : 0; });
  }
  if (shape.size() != axes.size() || shape.size() < 3 || shape[axes[0]] != of_inputs[inputs[0]]) {
    return std::nullopt;
  }
  const auto space = static_cast<int>(inputs.size()) - 2;
  const Shape sample = row_shape(of_inputs, inputs);
  const auto covers_pixels = [&](const Shape& row) {
    return std::equal(row.end() - space, row.end(), sample.end() - space);
  };
  if (covers_pixels(row_shape(shape, axes))) {
    return axes;
  }
  // Of another resolution, unless it is plainly in the model's order already.
  const Shape stored(shape.begin() + 1, shape.end());
  const bool is_image = shape.size() == inputs.size() && shape.size() >= 4;
  const bool is_in_order = axes[0] == 0 && is_image &&
                           (covers_pixels(stored) || shape_says_channels_last(stored) == false);
  return is_image && !is_in_order ? std::optional(axes) : std::nullopt;
}

}  // namespace

std::vector<int> input_axes(const FileContents& contents, const DataRequest& request) {
  const Shape shape = contents.inputs->logical_shape();
  if (contents.axes == Axes::model_order) {
    return axes_in_order(shape.size());
  }
  if (!request.recipe.reading.axes.empty()) {
    return stated_axes(*contents.inputs, request.recipe.reading.axes);
  }
  const Shape model_shape = request.recipe.crop_size.empty() ? request.input_shape : Shape();
  const bool samples_last =
      samples_are_last(contents, model_shape, find_field(request.schema, samples_field));
  std::vector<int> axes =
      axis_first(shape.size(), samples_last ? shape.size() - 1 : sample_axis(contents, request));
  if (axes.size() == 4 || axes.size() == 5) {
    const auto channels = axes.begin() + static_cast<int>(channel_position(*contents.inputs, axes,
                                                                           model_shape, request));
    std::rotate(axes.begin() + 1, channels, channels + 1);
  }
  return axes;
}

std::vector<int> target_axes(const FileContents& contents, const std::vector<int>& inputs,
                             const DataRequest& request) {
  const Shape shape = contents.targets->logical_shape();
  const auto plain = plain_axes(*contents.targets, contents, inputs, request);
  if (const auto like_samples = pixel_axes(*contents.targets, contents, inputs, request)) {
    // A model of format 1 or 2 learned its targets in their stored order.
    const Field* trained = find_field(request.schema, targets_field);
    const bool keeps_order =
        plain && trained != nullptr && row_shape(shape, *plain) == trained->shape &&
        (is_migrated(request.schema) || row_shape(shape, *like_samples) != trained->shape);
    return keeps_order ? *plain : *like_samples;
  }
  if (plain) {
    return *plain;
  }
  const int64_t targets = shape.front() == 1 ? shape.back() : shape.front();
  const bool fits_last =
      contents.inputs->logical_shape().back() == targets && contents.axes != Axes::model_order;
  refuse("{} has {} (shape {}), but {} has {}{}", contents.targets->header.place,
         counted(targets, "target"), shape_text(shape), contents.inputs->header.place,
         counted(contents.inputs->logical_shape()[inputs[0]], "sample"),
         fits_last ? "; if its last axis counts the samples, say so with --data-layout" : "");
}

std::vector<int> extra_input_axes(const FileContents& contents, const std::vector<int>& inputs,
                                  const Field& wanted, const DataRequest& request) {
  const Array& array = *contents.extra_inputs.at(wanted.name);
  const auto like_samples = pixel_axes(array, contents, inputs, request);
  if (like_samples &&
      equal_when_squeezed(row_shape(array.logical_shape(), *like_samples), wanted.shape)) {
    return *like_samples;
  }
  return plain_axes(array, contents, inputs, request)
      .value_or(axes_in_order(array.header.shape.size()));
}

std::string axis_letters(const std::vector<int>& axes) {
  constexpr std::string_view by_rank[] = {"n", "nf", "nhw", "nchw", "ncdhw", "ncdhwf"};
  if (std::ranges::is_sorted(axes) || axes.size() > std::size(by_rank)) {
    return "";
  }
  std::string letters(axes.size(), ' ');
  for (size_t i = 0; i < axes.size(); ++i) {
    letters[axes[i]] = by_rank[axes.size() - 1][i];
  }
  return letters;
}

bool equal_when_squeezed(Shape first, Shape second) {
  std::erase(first, 1);
  std::erase(second, 1);
  return first == second;
}

}  // namespace lockstep::data
