#include "lockstep/data/dataset.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "data/augment/value_augmentation.hpp"
#include "data/axes.hpp"
#include "data/dataset_kinds.hpp"
#include "data/fields/fields.hpp"
#include "data/grain_rows.hpp"
#include "data/scan.hpp"
#include "data/transform.hpp"
#include "lockstep/core/cast.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace data {
namespace {

Shape input_shape(const Shape& found, const DataRequest& request) {
  if (request.input_shape.empty()) {
    return found;
  }
  if (!equal_when_squeezed(found, request.input_shape)) {
    refuse("{} has samples of shape {}, but the model takes {}{}", request.recipe.path,
           shape_text(found), shape_text(request.input_shape),
           element_count(found) == element_count(request.input_shape)
               ? "; --data-layout or --sample-shape may settle it"
               : "");
  }
  return request.input_shape;
}

// --mean and --std apply to the samples alone.
Scaler scaler_for(const Field& field, const DataRecipe& recipe) {
  return field.name == samples_field ? normalizing_scaler(field, recipe)
                                     : Scaler(field.stored_dtype.value(), field.divisor);
}

// Whether every field that moves with the samples' pixels comes from image files.
bool has_only_photos(const Source& source, const DataRequest& request) {
  const Schema& fields = source.info().fields;
  const bool has_masks = fields.size() > 1 && !is_label(fields[1]) && !request.recipe.fixed_targets;
  return source.holds_photos(0) && (!has_masks || source.holds_photos(1));
}

// Samples from arrays, tables and image folders.
class ArrayDataset final : public DatasetBase {
 public:
  explicit ArrayDataset(const DataRequest& request)
      : DatasetBase(request),
        source_(request),
        geometry_(source_.info().fields[0].shape, request, has_only_photos(source_, request)),
        gives_weights_(request.gives_weights && request.wants_targets()),
        takes_bytes_(request.input_dtype == DType::u8),
        normalizes_(request.recipe.normalizes()),
        cross_entropy_(request.cross_entropy),
        cache_folder_(request.cache_folder) {
    const Shape model_shape = input_shape(geometry_.output_shape(), request);
    if (shuffles_) {
      source_.prepare_for_shuffling();
    }
    Scan found = scan_once(source_.files(), request, source_.info().fields, [&] {
      return scan(source_, request, geometry_.cuts_photos() && !request.recipe.fixed_targets);
    });
    for (Field& field : found.schema) {
      const bool is_fixed = field.role == Role::target && request.recipe.fixed_targets;
      if (geometry_.cuts_photos() && !is_label(field) && !is_fixed) {
        std::ranges::copy(crop_size(), field.shape.end() - 2);
      }
      field.shape =
          transforms_.emplace_back(field, scaler_for(field, request.recipe), geometry_, request)
              .output_shape();
    }
    found.schema[0].shape = model_shape;
    info_.byte_values = byte_values(found.schema[0], transforms_[0].scaler());
    Field& last = found.schema.back();
    // A mask may come with or without an axis for its one channel.
    if (const Field* trained = find_field(request.schema, targets_field);
        trained != nullptr && last.role == Role::target && !trained->shape.empty() &&
        !is_label(last) && equal_when_squeezed(last.shape, trained->shape)) {
      last.shape = trained->shape;
    }
    if (last.role == Role::target && is_integer(last.dtype) && transforms_.back().follows_crop() &&
        geometry_.pads() && !cross_entropy_ && !last.void_label) {
      refuse(
          "--augment pad-crop adds pixels that have no label; give --void-label the label that "
          "the model's loss ignores, such as -100");
    }
    info_.samples = source_.info().samples;
    info_.schema = std::move(found.schema);
    // The schema stays marked as migrated, so that validation and later jobs read such files by
    // the same rules as this one.
    if (source_.info().needs_old_rules) {
      for (Field& field : info_.schema) {
        field.stored_dtype.reset();
      }
    }
    info_.classes = found.classes;
    info_.class_counts = std::move(found.class_counts);
    info_.summary = found.summary;
    info_.fingerprint_covers_all = found.covers_all;
    fingerprint_ = found.fingerprint;
    // The scan saw only the photos' centres, which are also all that a packed copy has.
    if (geometry_.cuts_photos()) {
      Hasher hasher;
      hasher.add_text(fingerprint_ + " of whole photos");
      fingerprint_ = hasher.hex();
      info_.fingerprint_covers_all = false;
      info_.summary += ", cropped from the whole photos";
    }
  }

  Grain read(const GrainSpan& span) const override { return read_grain(span, false); }

  Grain read_bytes(const GrainSpan& span) const override {
    return read_grain(span, info_.byte_values.has_value());
  }

  std::string file_name(int64_t sample) const override { return source_.file_name(sample); }
  std::vector<std::string> files() const override { return source_.files(); }

  void write_cache() const override {
    if (!cache_folder_.empty()) {
      source_.write_cache(cache_folder_);
    }
  }

  std::vector<std::string> places(const GrainSpan& span) const override {
    std::vector<std::string> found;
    for (const int64_t row : rows_of(span)) {
      found.push_back(source_.place(0, row));
    }
    return found;
  }

 private:
  Grain read_grain(const GrainSpan& span, bool keeps_bytes) const {
    const std::vector<int64_t> rows = rows_of(span);
    // Shuffled rows are scattered, so all are prefetched first, and the disk is waited for once.
    for (size_t i = 0; shuffles_ && i < rows.size(); ++i) {
      source_.prefetch(rows[i]);
    }
    std::vector<Crop> crops(rows.size());
    for (int64_t i = 0; i < span.samples && geometry_.moves_pixels(); ++i) {
      crops[i] = geometry_.choose(span.step, span.position + i);
    }
    Grain grain = {span, {}};
    for (size_t field = 0; field < info_.schema.size(); ++field) {
      grain.inputs.push_back(field == 0 && keeps_bytes ? read_unscaled_samples(rows, crops)
                                                       : read_field(field, rows, crops));
    }
    if (gives_weights_) {
      Tensor& weights = grain.inputs.emplace_back(Tensor::zeros(DType::f32, {span.samples, 1}));
      for (size_t i = 0; i < rows.size(); ++i) {
        source_.read_weights(rows[i], weights.as<float>().subspan(i, 1));
      }
    }
    return grain;
  }

  std::vector<int64_t> rows_of(const GrainSpan& span) const {
    return grain_rows(span, shuffles_, info_.samples, source_.info().values(0), seed_);
  }

  Shape crop_size() const {
    return {geometry_.output_shape().end() - 2, geometry_.output_shape().end()};
  }

  bool is_cut(size_t index, const Crop& crop) const {
    return crop.cut && transforms_[index].follows_crop();
  }

  std::vector<int32_t> read_cut_integers(size_t index, int64_t row, const Crop& crop) const {
    std::vector<std::byte> stored(source_.info().bytes(index));
    source_.read_cut(index, row, crop.cut, crop_size(), stored.data());
    std::vector<double> values(element_count(transforms_[index].output_shape()));
    decode(source_.info().fields[index].stored_dtype.value(), stored.data(), std::span(values));
    std::vector<int32_t> integers(values.size());
    std::ranges::transform(values, integers.begin(), [](double x) { return cast_to<int32_t>(x); });
    return integers;
  }

  void read_for_crop(size_t index, int64_t row, const Crop& crop, std::byte* out) const {
    if (is_cut(index, crop)) {
      source_.read_cut(index, row, crop.cut, crop_size(), out);
    } else if (const std::optional<Box> box = transforms_[index].needed_box(crop)) {
      source_.read_box(index, row, *box, out);
    } else {
      source_.read_stored(index, row, 1, out);
    }
  }

  Tensor read_unscaled_samples(const std::vector<int64_t>& rows,
                               const std::vector<Crop>& crops) const {
    Tensor tensor = {DType::u8, batched(std::ssize(rows), info_.schema[0].shape)};
    tensor.bytes.reserve(element_count(tensor.shape));
    std::vector<std::byte> stored(source_.info().bytes(0));
    for (size_t i = 0; i < rows.size(); ++i) {
      read_for_crop(0, rows[i], crops[i], stored.data());
      transforms_[0].append_unscaled(stored.data(), crops[i], tensor.bytes);
    }
    return tensor;
  }

  Tensor read_field(size_t index, const std::vector<int64_t>& rows,
                    const std::vector<Crop>& crops) const {
    const Field& field = info_.schema[index];
    Tensor tensor = {field.dtype, batched(std::ssize(rows), field.shape)};
    const int64_t bytes = element_count(tensor.shape) * byte_size(field.dtype);
    if (is_label(field)) {
      tensor.bytes.resize(bytes);
      for (size_t i = 0; i < rows.size(); ++i) {
        source_.read_labels(rows[i], tensor.as<int32_t>().subspan(i, 1));
      }
      return tensor;
    }
    tensor.bytes.reserve(bytes);
    const bool is_normalized = index == 0 && normalizes_;
    if (is_integer(field.dtype) && !is_normalized) {
      for (size_t i = 0; i < rows.size(); ++i) {
        append_integers(index, rows[i], crops[i], tensor.bytes);
      }
    } else {
      std::vector<std::byte> stored(source_.info().bytes(index));
      for (size_t i = 0; i < rows.size(); ++i) {
        read_for_crop(index, rows[i], crops[i], stored.data());
        transforms_[index].append(stored.data(), crops[i], tensor.bytes);
      }
    }
    if (is_integer(field.dtype) && index == 0) {
      check_integer_samples(tensor, rows);
    }
    return tensor;
  }

  // For cross-entropy the result is class indices, with -1 where there is no class.
  void append_integers(size_t index, int64_t row, const Crop& crop,
                       std::vector<std::byte>& out) const {
    const Field& field = info_.schema[index];
    std::vector<int32_t> values = is_cut(index, crop) ? read_cut_integers(index, row, crop)
                                                      : source_.read_integers(index, row, 1);
    auto padding = static_cast<int32_t>(field.void_label.value_or(0));
    if (field.role == Role::target && cross_entropy_) {
      padding = -1;
      for (int32_t& label : values) {
        const int64_t class_index = std::clamp<int64_t>(label - field.label_offset, -1, INT32_MAX);
        label = field.void_label == label ? -1 : static_cast<int32_t>(class_index);
      }
    }
    transforms_[index].append_integers(values, crop, padding, out);
  }

  // --mean and --std compute in float32, so their results are converted back here.
  void check_integer_samples(Tensor& samples, const std::vector<int64_t>& rows) const {
    const std::span<int32_t> integers = samples.as<int32_t>();
    const size_t width = element_count(info_.schema[0].shape);
    for (size_t at = 0; at < integers.size() && normalizes_; ++at) {
      const auto value = std::bit_cast<float>(integers[at]);
      if (value != std::trunc(value) || std::abs(value) >= 0x1p24F) {
        refuse(
            "{}: --mean or --std gives {}, but with them the model takes only whole numbers below "
            "2^24; leave them out, or export the model with a float input",
            source_.place(0, rows[at / width]), value);
      }
      integers[at] = static_cast<int32_t>(value);
    }
    for (size_t at = 0; at < integers.size() && takes_bytes_; ++at) {
      if (integers[at] < 0 || integers[at] > 255) {
        refuse("{} holds {}, but the model's input is uint8; export it with an int64 input",
               source_.place(0, rows[at / width]), integers[at]);
      }
    }
  }

  Source source_;
  Geometry geometry_;
  bool gives_weights_;
  std::vector<Transform> transforms_;  // by field
  bool takes_bytes_;
  bool normalizes_;
  bool cross_entropy_;
  std::string cache_folder_;
};

}  // namespace
}  // namespace data

std::unique_ptr<Dataset> open_dataset(const DataRequest& request) {
  const bool is_text =
      request.samples == SampleKind::text || request.samples == SampleKind::parallel_text;
  if (is_text && request.recipe.transforms()) {
    refuse("--mean, --std, --augment and --crop-size have no meaning for text; leave them out");
  }
  if (request.samples != SampleKind::fields && !request.recipe.augment_fields.empty()) {
    refuse("--augment-fields is for a model from lockstep.export(); leave it out");
  }
  switch (request.samples) {
    case SampleKind::arrays:
      break;
    case SampleKind::fields:
      return data::open_fields(request);
    case SampleKind::class_sequences:
      return data::open_class_sequences(request);
    case SampleKind::text:
      return data::open_token_windows(request);
    case SampleKind::parallel_text:
      return data::open_parallel_text(request);
  }
  auto arrays = std::make_unique<data::ArrayDataset>(request);
  data::Names augmented;
  for (const Field& field : arrays->info().schema) {
    if (field.role == Role::input || !request.recipe.fixed_targets) {
      augmented.push_back(field.name);
    }
  }
  return data::with_value_augmentation(std::move(arrays), augmented, request);
}

}  // namespace lockstep
