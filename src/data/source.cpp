#include "data/source.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <utility>

#include "data/axes.hpp"
#include "data/order.hpp"
#include "data/readers/image_files.hpp"
#include "data/tables/roles.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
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

[[noreturn]] void refuse_non_integer(const Field& field, const std::string& place, int64_t index,
                                     double value) {
  if (field.role == Role::target) {
    refuse(
        "{}: the target is {}, but the model takes labels that are whole numbers and fit int32; "
        "for other values, export it with float targets or give --loss mse",
        place, value);
  }
  refuse(
      "{}: value {} is {}, but the model takes whole numbers that fit int32; correct it, or export "
      "the model with a float input",
      place, index, value);
}

// A table's reader finds its targets by name, but a packed file's are fixed.
void check_packed_targets(const FileContents& contents, const std::vector<Column>& wanted,
                          const Names& stated) {
  const Names found = names_of(contents.target_columns);
  const auto matches = [&](const Names& names) {
    return std::ranges::equal(found, names, {}, folded_name, folded_name);
  };
  if (!contents.packed_from.empty() && !found.empty() && !names_of(wanted).empty() &&
      !matches(names_of(wanted)) && !matches(stated)) {
    refuse("{} holds the targets {} in place of {}; pack it again with these as --label-column",
           contents.targets->header.place, name_list(found), name_list(names_of(wanted)));
  }
}

// The labels of a packed file are shifted already, which the model's were not.
void check_packed_offset(const FileContents& contents, const DataRequest& request) {
  const int64_t applied = original_of(contents, targets_field).label_offset;
  const Field* trained = find_field(request.schema, targets_field);
  if (contents.is_offset_applied && trained != nullptr && trained->classes.empty() &&
      applied != request.recipe.reading.label_offset && applied > trained->label_offset &&
      trained->low >= static_cast<double>(applied - trained->label_offset)) {
    refuse(
        "{} was packed with --label-offset {}, but the model was trained with {}; pack it again "
        "with that",
        contents.targets->header.place, applied, trained->label_offset);
  }
}

}  // namespace

Source::Source(DataRequest request) : classes_(request.classes) {
  Names& gap_marks = request.recipe.reading.missing_values;
  if (const Field* trained = find_field(request.schema, samples_field);
      trained != nullptr && gap_marks.empty()) {
    gap_marks = trained->missing_values;
  }
  caches_.resize(request.extra_inputs.size() + 3);
  std::ranges::generate(caches_, [] { return std::make_shared<SlabCache>(); });
  std::vector<FileContents> files = open_files(request);
  shards_.reserve(files.size());
  for (FileContents& contents : files) {
    add(std::move(contents), request);
  }
  const FileContents& first = shards_.front().contents;
  info_.format = shards_.size() == 1 ? first.format
                                     : fmt::format("{} files, {}", shards_.size(), first.format);
  info_.synthetic_key = first.synthetic_key;
  if (info_.has_targets() && is_label(info_.fields.back())) {
    info_.is_offset_applied = info_.fields.back().label_offset != 0 || first.is_offset_applied;
    resolve_class_names(request);
  }
}

void Source::add(FileContents contents, const DataRequest& request) {
  const std::vector<int> axes = input_axes(contents, request);
  Shard shard = {std::move(contents), info_.samples};
  add_samples(shard, axes, request);
  for (const Field& wanted : request.extra_inputs) {
    add_extra_input(shard, wanted, axes, request);
  }
  if (request.wants_targets()) {
    add_targets(shard, axes, request);
    add_weights(shard, request);
  }
  info_.needs_old_rules |= shard.contents.needs_old_rules;
  info_.samples += shard.rows[0].count();
  shards_.push_back(std::move(shard));
}

// The first file defines the fields, and the others must agree with it.
void Source::add_field(Shard& shard, Field field, Rows rows) {
  const size_t index = shard.rows.size();
  field.stored_dtype = rows.dtype();
  shard.rows.push_back(std::move(rows));
  if (shards_.empty()) {
    info_.fields.push_back(std::move(field));
    return;
  }
  Field& first = info_.fields[index];
  // Bytes may be pixels, so they mix with no other type. Any other two are widened.
  const bool can_mix = is_label(field) || is_integer(field.dtype) ||
                       (first.stored_dtype != DType::u8 && field.stored_dtype != DType::u8);
  if (field.shape != first.shape || field.divisor != first.divisor ||
      (field.stored_dtype != first.stored_dtype && !can_mix)) {
    const Rows& known = shards_[0].rows[index];
    refuse("the files of one set must agree, but {} has {} {} {} and {} has {} {}", known.place(),
           shape_text(first.shape), dtype_name(known.dtype()),
           field.role == Role::input ? "samples" : "targets", shard.rows[index].place(),
           shape_text(field.shape), dtype_name(*field.stored_dtype));
  }
  if (field.stored_dtype != first.stored_dtype) {
    first.stored_dtype = DType::f64;
  }
  first.label_offset = first.label_offset != 0 ? first.label_offset : field.label_offset;
}

void Source::add_samples(Shard& shard, const std::vector<int>& axes, const DataRequest& request) {
  const FileContents& contents = shard.contents;
  const Field& original = original_of(contents, samples_field);
  Rows rows(contents.inputs, axes, caches_[0]);
  Field field = {.name = samples_field,
                 .dtype = is_integer(request.input_dtype) ? DType::i32 : DType::f32,
                 .shape = sample_shape(rows, contents, request.recipe.reading.sample_shape),
                 .array = original.array + contents.input_name,
                 .axes = original.axes + axis_letters(axes),
                 .divisor = contents.divisor};
  if (shards_.empty()) {
    field.columns = contents.columns;
    const Names& gap_marks = request.recipe.reading.missing_values;
    field.missing_values = gap_marks.empty() ? original.missing_values : gap_marks;
    field.image_size = field.shape.size() == 3 ? Shape{field.shape[1], field.shape[2]} : Shape();
    info_.notes = contents.notes;
    if (!std::ranges::is_sorted(axes)) {
      info_.notes.push_back("stored as " + shape_text(contents.inputs->logical_shape()));
    }
  }
  add_field(shard, std::move(field), std::move(rows));
}

void Source::add_extra_input(Shard& shard, const Field& wanted, const std::vector<int>& sample_axes,
                             const DataRequest& request) {
  const auto found = shard.contents.extra_inputs.find(wanted.name);
  if (found == shard.contents.extra_inputs.end()) {
    refuse(
        "the model has the input {}, but the file of {} has no array of that name; save one beside "
        "the samples, or give --loss output if that input is the targets",
        excerpt(wanted.name), shard.rows[0].place());
  }
  const std::vector<int> axes = extra_input_axes(shard.contents, sample_axes, wanted, request);
  Rows rows(found->second, axes, caches_[shard.rows.size()]);
  if (rows.count() != shard.rows[0].count() || !equal_when_squeezed(rows.shape(), wanted.shape)) {
    refuse("{} has the shape {}, but the model's input needs {}", rows.place(),
           shape_text(found->second->logical_shape()),
           shape_text(batched(shard.rows[0].count(), wanted.shape)));
  }
  Field field = wanted;
  field.array = wanted.name;
  field.axes = axis_letters(axes);
  field.divisor = 0;
  add_field(shard, std::move(field), std::move(rows));
}

void Source::add_targets(Shard& shard, const std::vector<int>& sample_axes,
                         const DataRequest& request) {
  const FileContents& contents = shard.contents;
  if (!contents.targets) {
    refuse("{}", contents.missing_targets);
  }
  const ReadingOptions& options = request.recipe.reading;
  const std::vector<int> axes = target_axes(contents, sample_axes, request);
  Rows rows(contents.targets, axes, caches_[shard.rows.size()]);
  const Shape& stored = rows.shape();
  const Field& original = original_of(contents, targets_field);
  if (!shards_.empty()) {
    check_packed_targets(contents, info_.fields.back().columns, {});
  } else if (!request.is_for_training()) {
    check_packed_targets(contents, trained_columns(request, targets_field), options.label_columns);
  }
  check_packed_offset(contents, request);
  const bool are_labels = request.targets == TargetKind::classes;
  Field field = {.name = targets_field,
                 .role = Role::target,
                 .dtype = are_labels || request.integer_targets ? DType::i32 : DType::f32,
                 .array = original.array + contents.target_name,
                 .axes = original.axes + axis_letters(axes),
                 .columns = contents.target_columns,
                 .divisor = contents.target_divisor};
  if (are_labels || request.cross_entropy) {
    field.label_offset = options.label_offset != 0 ? options.label_offset : original.label_offset;
    field.void_label = original.void_label;
  }
  if (options.void_label != no_void_label) {
    const bool packs_labels = are_labels && request.use == DataUse::packing;
    if (!request.cross_entropy && !request.integer_targets && !packs_labels) {
      refuse("--void-label is for cross-entropy, or for a mask of labels; leave it out");
    }
    field.void_label = options.void_label;
  } else if (const Field* trained = find_field(request.schema, targets_field);
             trained != nullptr && are_labels && !field.void_label) {
    field.void_label = trained->void_label;
  }
  if (are_labels) {
    if (!equal_when_squeezed(stored, {element_count(stored)})) {
      refuse(
          "{} has targets of shape {}, neither labels nor one-hot; for regression use --loss mse",
          rows.place(), shape_text(stored));
    }
    info_.one_hot_width = std::max(info_.one_hot_width, element_count(stored));
  } else if (!contents.class_names.empty()) {
    refuse("this loss needs numbers as targets, but {} has the class names {}", rows.place(),
           name_list(contents.class_names));
  } else {
    field.shape = stored.empty() ? Shape{1} : stored;
  }
  add_field(shard, std::move(field), std::move(rows));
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
    const int64_t taken = std::min(count - done, shard.rows[0].count() - within);
    visit(shard, within, taken, done);
    done += taken;
  }
}

void Source::read_stored(size_t field, int64_t first, int64_t count, std::byte* out) const {
  for_each_run(first, count, [&](const Shard& shard, int64_t row, int64_t rows, int64_t done) {
    std::byte* start = done == 0 ? out : out + done * info_.bytes(field);
    if (shard.rows[field].dtype() == info_.fields[field].stored_dtype) {
      shard.rows[field].read(row, rows, start);
    } else {
      const std::vector<double> values = read_decoded<double>(shard.rows[field], row, rows);
      std::ranges::copy(std::as_bytes(std::span(values)), start);
    }
  });
}

void Source::read_box(size_t field, int64_t row, const Box& box, std::byte* out) const {
  const Field& wanted = info_.fields[field];
  for_each_run(row, 1, [&](const Shard& shard, int64_t within, int64_t, int64_t) {
    const Rows& rows = shard.rows[field];
    if (rows.dtype() == wanted.stored_dtype && rows.shape() == wanted.shape) {
      rows.read_box(within, box, out);
    } else {
      read_stored(field, row, 1, out);
    }
  });
}

bool Source::holds_photos(size_t field) const {
  return std::ranges::all_of(shards_, [&](const Shard& shard) {
    const Rows& rows = shard.rows[field];
    const Shape& stored = rows.array().header.shape;
    return rows.array().holds_photos() && rows.dtype() == info_.fields[field].stored_dtype &&
           batched(rows.count(), info_.fields[field].shape) == stored;
  });
}

std::vector<std::byte> Source::read_whole_photo(size_t field, int64_t row) const {
  const Shard& shard = shard_of(row);
  const Shape size = shard.rows[field].array().photo_size(row - shard.first);
  const Shape& shape = info_.fields[field].shape;
  std::vector<std::byte> stored(info_.bytes(field) / shape.end()[-2] / shape.back() *
                                element_count(size));
  const auto whole = [&](int64_t, int64_t) { return Box{0, 0, size[0], size[1]}; };
  read_cut(field, row, whole, size, stored.data());
  return stored;
}

void Source::read_cut(size_t field, int64_t row, const BoxChooser& choose, const Shape& size,
                      std::byte* out) const {
  const Shard& shard = shard_of(row);
  shard.rows[field].array().read_cut(row - shard.first, choose, size, out);
}

std::vector<int32_t> Source::read_integers(size_t field, int64_t first, int64_t count) const {
  const int64_t width = info_.values(field);
  std::vector<int32_t> integers(count * width);
  for_each_run(first, count, [&](const Shard& shard, int64_t row, int64_t rows, int64_t done) {
    const Rows& stored = shard.rows[field];
    if (stored.dtype() == DType::i32 ||
        (byte_size(stored.dtype()) < 4 && !is_float(stored.dtype()))) {
      std::ranges::copy(read_decoded<int32_t>(stored, row, rows), &integers[done * width]);
      return;
    }
    const std::vector<double> values = read_decoded<double>(stored, row, rows);
    for (int64_t at = 0; at < std::ssize(values); ++at) {
      // Small values are judged in float32, which forgives a float64's rounding errors.
      const double value =
          std::abs(values[at]) < 0x1p24 ? static_cast<float>(values[at]) : values[at];
      if (value != std::trunc(value) || value < INT32_MIN || value > INT32_MAX) {
        refuse_non_integer(info_.fields[field], place(field, first + done + at / width), at % width,
                           values[at]);
      }
      integers[done * width + at] = static_cast<int32_t>(value);
    }
  });
  return integers;
}

void Source::read_labels(int64_t first, std::span<int32_t> out) const {
  for_each_run(
      first, std::ssize(out), [&](const Shard& shard, int64_t row, int64_t rows, int64_t done) {
        const Rows& labels = shard.rows.back();
        // The loader asks for one label at a time, which is not worth two allocations.
        if (rows == 1 && info_.one_hot_width == 1) {
          std::array<std::byte, sizeof(double)> bytes = {};
          double label = 0;
          labels.read(row, 1, bytes.data());
          decode(labels.dtype(), bytes.data(), std::span(&label, 1));
          out[done] = label_of(shard, row, {&label, 1});
          return;
        }
        const std::vector<double> stored = read_decoded<double>(labels, row, rows);
        const size_t width = stored.size() / rows;
        for (int64_t i = 0; i < rows; ++i) {
          out[done + i] = label_of(shard, row + i, std::span(stored).subspan(i * width, width));
        }
      });
}

void Source::prefetch(int64_t row) const {
  const Shard& shard = shard_of(row);
  for (const Rows& rows : shard.rows) {
    rows.prefetch(row - shard.first);
  }
}

void Source::prepare_for_shuffling() {
  const int64_t block =
      std::min(block_rows(info_.values(0)), ceil_div(info_.samples, window_blocks));
  for (Shard& shard : shards_) {
    for (Rows& rows : shard.rows) {
      rows.prepare_for_shuffling(block);
    }
    if (shard.weights) {
      shard.weights->prepare_for_shuffling(block);
    }
  }
}

std::string Source::place(size_t field, int64_t row) const {
  const Shard& shard = shard_of(row);
  return place_of(shard.contents, shard.rows[field], row - shard.first);
}

std::string Source::file_name(int64_t row) const {
  const Shard& shard = shard_of(row);
  return shard.contents.file_name ? name_as_text(shard.contents.file_name(row - shard.first)) : "";
}

void write_cache_markers(const FileContents& contents, const std::string& folder) {
  for (const std::string& marker : contents.cache_markers) {
    // Without the marker, the next job only repeats a check.
    std::error_code ignored;
    std::filesystem::create_directories(folder, ignored);
    const std::ofstream file(std::filesystem::path(folder) / marker);
  }
}

void Source::write_cache(const std::string& folder) const {
  for (const Shard& shard : shards_) {
    write_cache_markers(shard.contents, folder);
  }
}

std::vector<std::string> Source::files() const {
  std::vector<std::string> paths;
  for (const Shard& shard : shards_) {
    paths.insert(paths.end(), shard.contents.files.begin(), shard.contents.files.end());
    for (int64_t row = 0; shard.contents.file_name && row < shard.rows[0].count(); ++row) {
      paths.push_back(shard.contents.file_name(row));
    }
  }
  return paths;
}

}  // namespace lockstep::data
