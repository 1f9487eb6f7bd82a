#include "data/axes.hpp"

#include <algorithm>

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

std::vector<int> last_axis_first(size_t count) {
  std::vector<int> axes = axes_in_order(count);
  std::rotate(axes.begin(), axes.end() - 1, axes.end());
  return axes;
}

bool can_be_targets_of(const Shape& targets, int64_t samples) {
  const int64_t values = element_count(targets);
  const bool is_vector = values == std::max(targets.front(), targets.back());
  return is_vector ? values == samples : targets.front() == samples || targets.back() == samples;
}

bool samples_are_last(const FileContents& contents, const Shape& model_shape) {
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
    const std::string rest =
        shape.size() == 2 ? "f" : std::string("hwc").substr(0, shape.size() - 1);
    refuse(
        "{} has the shape {}, so its samples could be first or last; state the axes, as "
        "--data-layout n{} or --data-layout {}n",
        contents.inputs->header.place, shape_text(shape), rest, rest);
  }
  return fits(shape.back());
}

// For a sample of shape {first, middle, last}.
bool channels_are_last(const Array& array, const Shape& sample, const Shape& model_shape,
                       bool samples_last) {
  const int64_t first = sample[0];
  const int64_t middle = sample[1];
  const int64_t last = sample[2];
  const bool model_says_last = model_shape == Shape{last, first, middle};
  if (model_says_last != (model_shape == sample)) {
    return model_says_last;
  }
  const auto is_grey_or_colour = [](int64_t extent) { return extent == 1 || extent == 3; };
  const bool seems_last = is_grey_or_colour(last) || (last <= 4 && first > 4 && middle != last);
  const bool seems_first = is_grey_or_colour(first) || middle == last;
  // Such as 64x64x13 or 8x8x8: a square with many bands.
  const bool may_be_bands = !seems_last && first == middle && last <= first && first > 1;
  if (first == 1 && last == 1) {
    return false;
  }
  if (may_be_bands || (seems_first && seems_last)) {
    refuse(
        "{} has samples of shape {}, so its channels could be first or last; state the axes, as "
        "--data-layout {} or --data-layout {}",
        array.header.place, shape_text(sample), samples_last ? "chwn" : "nchw",
        samples_last ? "hwcn" : "nhwc");
  }
  return seems_last;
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
  const bool samples_last = samples_are_last(contents, model_shape);
  std::vector<int> axes =
      samples_last ? last_axis_first(shape.size()) : axes_in_order(shape.size());
  if (axes.size() == 4) {
    const Shape sample = {shape[axes[1]], shape[axes[2]], shape[axes[3]]};
    if (channels_are_last(*contents.inputs, sample, model_shape, samples_last)) {
      std::rotate(axes.begin() + 1, axes.end() - 1, axes.end());
    }
  }
  return axes;
}

std::vector<int> target_axes(const FileContents& contents, const std::vector<int>& inputs,
                             const DataRequest& /*request*/) {
  const int64_t samples = contents.inputs->logical_shape()[inputs[0]];
  const bool samples_are_last = inputs[0] != 0;
  const Shape shape = contents.targets->logical_shape();
  if (shape.front() == samples && !(samples_are_last && shape.back() == samples)) {
    return axes_in_order(shape.size());
  }
  if (shape.back() == samples &&
      (shape.size() == 2 || samples_are_last || element_count(shape) == samples)) {
    return last_axis_first(shape.size());
  }
  const int64_t targets = shape.front() == 1 ? shape.back() : shape.front();
  const bool fits_last =
      contents.inputs->logical_shape().back() == targets && contents.axes != Axes::model_order;
  refuse("{} has {} (shape {}), but {} has {}{}", contents.targets->header.place,
         counted(targets, "target"), shape_text(shape), contents.inputs->header.place,
         counted(samples, "sample"),
         fits_last ? "; if its last axis counts the samples, say so with --data-layout" : "");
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
