#include "data/source.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "data/order.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/decode.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

std::string place_of(const FileContents& contents, const Rows& rows, int64_t row) {
  return contents.row_name ? contents.row_name(row) : fmt::format("{}, row {}", rows.place(), row);
}

Shape sample_shape(const Rows& inputs, const FileContents& contents, const Shape& stated) {
  const Shape& shape = inputs.shape();
  if (!stated.empty()) {
    if (element_count(stated) != element_count(shape)) {
      refuse("--sample-shape {} has {}, but a sample of {} has {}", shape_text(stated),
             counted(element_count(stated), "value"), inputs.place(),
             count_text(element_count(shape)));
    }
    return stated;
  }
  const bool is_grey_image = shape.size() == 2 && contents.axes != Axes::model_order;
  return shape.empty() || is_grey_image ? batched(1, shape) : shape;
}

template <class Number>
std::vector<Number> read_decoded(const Rows& rows, int64_t first, int64_t count) {
  std::vector<Number> numbers(count * element_count(rows.shape()));
  std::vector<std::byte> stored(numbers.size() * byte_size(rows.dtype()));
  rows.read(first, count, stored.data());
  decode(rows.dtype(), stored.data(), std::span(numbers));
  return numbers;
}

}  // namespace

Source::Source(const DataRequest& request)
    : label_offset_(request.recipe.reading.label_offset), classes_(request.classes) {
  info_.has_targets = request.wants_targets();
  info_.feature_names = request.feature_names;
  for (FileContents& contents : open_files(request)) {
    add(std::move(contents), request);
  }
  const FileContents& first = shards_.front().contents;
  info_.format = shards_.size() == 1 ? first.format
                                     : fmt::format("{} files, {}", shards_.size(), first.format);
  info_.synthetic_key = first.synthetic_key;
  info_.is_offset_applied = label_offset_ != 0 || first.is_offset_applied;
  if (info_.has_targets && request.targets == TargetKind::classes) {
    resolve_class_names(request);
  }
}

void Source::add(FileContents contents, const DataRequest& request) {
  const std::vector<int> axes = input_axes(contents, request);
  Rows inputs(contents.inputs, axes, input_cache_);
  const Shape shape = sample_shape(inputs, contents, request.recipe.reading.sample_shape);
  const DType dtype = contents.is_widened ? DType::f32 : inputs.dtype();
  if (shards_.empty()) {
    info_.dtype = dtype;
    info_.shape = shape;
    info_.notes = contents.notes;
    if (!std::ranges::is_sorted(axes)) {
      info_.notes.push_back("stored as " + shape_text(contents.inputs->logical_shape()));
    }
  } else if (dtype != info_.dtype || shape != info_.shape) {
    refuse("the files of one set must agree, but {} has {} {} samples and {} has {} {}",
           shards_[0].inputs.place(), shape_text(info_.shape), dtype_name(info_.dtype),
           inputs.place(), shape_text(shape), dtype_name(dtype));
  }
  if (info_.feature_names.empty()) {
    info_.feature_names = contents.feature_names;
  } else if (!contents.feature_names.empty() && contents.feature_names != info_.feature_names) {
    refuse(
        "{} has the features {}, but the training data has {}; give the tables the same columns "
        "and pack them again",
        inputs.place(), name_list(contents.feature_names), name_list(info_.feature_names));
  }
  std::unique_ptr<Rows> targets;
  if (info_.has_targets) {
    if (!contents.targets) {
      refuse("{}", contents.missing_targets);
    }
    targets = std::make_unique<Rows>(
        contents.targets, target_axes(contents, inputs.count(), axes[0] != 0), target_cache_);
    resolve_target_shape(*targets, contents, request.targets);
  }
  const int64_t first = std::exchange(info_.samples, info_.samples + inputs.count());
  shards_.push_back({std::move(contents), first, std::move(inputs), std::move(targets)});
}

void Source::resolve_target_shape(const Rows& targets, const FileContents& contents,
                                  TargetKind kind) {
  const Shape& stored = targets.shape();
  if (kind == TargetKind::classes) {
    if (!equal_when_squeezed(stored, {element_count(stored)})) {
      refuse(
          "{} has targets of shape {}, neither labels nor one-hot; for regression use --loss mse",
          targets.place(), shape_text(stored));
    }
    info_.one_hot_width = std::max(info_.one_hot_width, element_count(stored));
    return;
  }
  if (!contents.class_names.empty()) {
    refuse("--loss mse needs numbers as targets, but {} has the class names {}", targets.place(),
           name_list(contents.class_names));
  }
  const Shape shape = stored.empty() ? Shape{1} : stored;
  if (!shards_.empty() && shape != info_.target_shape) {
    refuse("the files of one set must agree, but {} has targets of shape {} after others of {}",
           targets.place(), shape_text(shape), shape_text(info_.target_shape));
  }
  info_.target_shape = shape;
}

// Each file numbers its class names in its own way. The classes are numbered by the model's list if
// there is one, and else by the sorted union of the names.
void Source::resolve_class_names(const DataRequest& request) {
  std::set<std::string> found;
  for (const Shard& shard : shards_) {
    if (shard.contents.class_names.empty() != shards_[0].contents.class_names.empty()) {
      refuse("of {} and {}, one names its classes and the other numbers them",
             shards_[0].inputs.place(), shard.inputs.place());
    }
    found.insert(shard.contents.class_names.begin(), shard.contents.class_names.end());
  }
  std::vector<std::string>& names = info_.class_names;
  names = request.class_names;
  if (names.empty()) {
    names.assign(found.begin(), found.end());
    sort_class_names(names);
  }
  // If the model has no names, a set that lacks a class would be numbered differently from it.
  const bool must_be_complete = request.use != DataUse::training && request.class_names.empty();
  if (classes_ > 0 && !found.empty() &&
      (must_be_complete ? std::ssize(names) != classes_ : std::ssize(names) > classes_)) {
    refuse("{} has {} ({}), but the model has {}", request.recipe.path,
           counted(std::ssize(names), "class"), name_list(names), classes_);
  }
  std::map<std::string, int32_t> index;
  for (const std::string& name : names) {
    index.emplace(name, static_cast<int32_t>(index.size()));
  }
  for (Shard& shard : shards_) {
    for (const std::string& name : shard.contents.class_names) {
      if (!index.contains(name)) {
        refuse("{} has the class {}, which the model was not trained on; its classes are {}",
               shard.inputs.place(), excerpt(name), name_list(names));
      }
      shard.class_of_label.push_back(index[name]);
    }
  }
}

const Source::Shard& Source::shard_of(int64_t row) const {
  return *std::prev(std::partition_point(shards_.begin(), shards_.end(),
                                         [&](const Shard& shard) { return shard.first <= row; }));
}

// Splits the rows at file boundaries, and calls visit(shard, first row within the shard, count,
// rows visited so far) for each run.
template <class Visit>
void Source::for_each_run(int64_t first, int64_t count, const Visit& visit) const {
  if (first < 0 || first + count > info_.samples) {
    fail("rows {} to {} were asked of a set of {}", first, first + count - 1, info_.samples);
  }
  for (int64_t done = 0; done < count;) {
    const Shard& shard = shard_of(first + done);
    const int64_t within = first + done - shard.first;
    const int64_t taken = std::min(count - done, shard.inputs.count() - within);
    visit(shard, within, taken, done);
    done += taken;
  }
}

void Source::read_inputs(int64_t first, int64_t count, std::byte* out) const {
  for_each_run(first, count, [&](const Shard& shard, int64_t row, int64_t rows, int64_t done) {
    std::byte* start = out + done * info_.sample_bytes();
    if (shard.contents.is_widened) {
      const std::vector<float> values = read_decoded<float>(shard.inputs, row, rows);
      std::ranges::copy(std::as_bytes(std::span(values)), start);
    } else {
      shard.inputs.read(row, rows, start);
    }
  });
}

std::vector<int32_t> Source::read_integers(int64_t first, int64_t count) const {
  const int64_t width = info_.sample_values();
  std::vector<int32_t> integers(count * width);
  for_each_run(first, count, [&](const Shard& shard, int64_t row, int64_t rows, int64_t done) {
    const std::vector<double> values = read_decoded<double>(shard.inputs, row, rows);
    for (int64_t at = 0; at < std::ssize(values); ++at) {
      // Small values are judged in float32, which forgives a float64's rounding errors.
      const double value =
          std::abs(values[at]) < 0x1p24 ? static_cast<float>(values[at]) : values[at];
      if (value != std::trunc(value) || value < INT32_MIN || value > INT32_MAX) {
        refuse(
            "{}: value {} is {}, but the model takes whole numbers that fit int32; correct it, or "
            "export the model with a float input",
            input_place(first + done + at / width), at % width, values[at]);
      }
      integers[done * width + at] = static_cast<int32_t>(value);
    }
  });
  return integers;
}

void Source::read_labels(int64_t first, std::span<int32_t> out) const {
  for_each_run(
      first, std::ssize(out), [&](const Shard& shard, int64_t row, int64_t rows, int64_t done) {
        const std::vector<double> stored = read_decoded<double>(*shard.targets, row, rows);
        const size_t width = stored.size() / rows;
        for (int64_t i = 0; i < rows; ++i) {
          out[done + i] = label_of(shard, row + i, std::span(stored).subspan(i * width, width));
        }
      });
}

void Source::read_targets(int64_t first, int64_t count, void* out) const {
  if (info_.target_shape.empty()) {
    return read_labels(first, std::span(static_cast<int32_t*>(out), count));
  }
  const int64_t width = element_count(info_.target_shape);
  for_each_run(first, count, [&](const Shard& shard, int64_t row, int64_t rows, int64_t done) {
    const std::vector<float> values = read_decoded<float>(*shard.targets, row, rows);
    std::ranges::copy(values, static_cast<float*>(out) + done * width);
  });
}

// `stored` is a row's target: one-hot, an index into the file's class names, or a plain label.
int32_t Source::label_of(const Shard& shard, int64_t row, std::span<const double> stored) const {
  const auto place = [&] { return place_of(shard.contents, *shard.targets, row); };
  const bool is_one_hot = stored.size() > 1;
  const bool is_named = !is_one_hot && !shard.class_of_label.empty();
  const auto one = std::ranges::find(stored, 1);
  if (is_one_hot &&
      (one == stored.end() || std::ranges::count(stored, 0) != std::ssize(stored) - 1)) {
    refuse(
        "{}: the {} targets are not one-hot (a single 1 among zeros); for regression use --loss "
        "mse",
        place(), stored.size());
  }
  const double value = is_one_hot ? static_cast<double>(one - stored.begin()) : stored[0];
  const int64_t offset =
      is_one_hot || is_named || shard.contents.is_offset_applied ? 0 : label_offset_;
  const int64_t model_classes = classes_ > 0 ? classes_ : max_classes;
  const int64_t classes = is_named ? std::ssize(shard.class_of_label) : model_classes;
  if (!std::isfinite(value) || value != std::trunc(value)) {
    refuse("{}: the label is {}, but must be a whole number{}", place(), value,
           std::isfinite(value) ? "; for regression use --loss mse" : "");
  }
  const double label = value - static_cast<double>(offset);
  if (label < 0) {
    refuse("{}: the label is {}, but labels start at {}; give the lowest label as --label-offset",
           place(), value, offset);
  }
  if (label >= static_cast<double>(classes)) {
    refuse("{}: the label is {}, but {} have the labels {} to {}; {}", place(), value,
           counted(classes, "class"), offset, offset + classes - 1,
           offset == 0 ? "if the labels start at 1, pass --label-offset 1, or else check --classes"
                       : "check --label-offset and --classes");
  }
  const auto index = static_cast<int32_t>(label);
  return is_named ? shard.class_of_label[index] : index;
}

void Source::prefetch(int64_t row) const {
  const Shard& shard = shard_of(row);
  shard.inputs.prefetch(row - shard.first);
  if (shard.targets) {
    shard.targets->prefetch(row - shard.first);
  }
}

void Source::prepare_for_shuffling() {
  const int64_t rows =
      std::min(block_rows(info_.sample_values()), ceil_div(info_.samples, window_blocks));
  for (Shard& shard : shards_) {
    shard.inputs.prepare_for_shuffling(rows);
    if (shard.targets) {
      shard.targets->prepare_for_shuffling(rows);
    }
  }
}

std::string Source::input_place(int64_t row) const {
  const Shard& shard = shard_of(row);
  return place_of(shard.contents, shard.inputs, row - shard.first);
}

std::string Source::target_place(int64_t row) const {
  const Shard& shard = shard_of(row);
  return place_of(shard.contents, *shard.targets, row - shard.first);
}

}  // namespace lockstep::data
