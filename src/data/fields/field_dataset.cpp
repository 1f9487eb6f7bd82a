// The grains of a captured model whose fields are read by name.

#include <algorithm>

#include "data/augment/value_augmentation.hpp"
#include "data/dataset_kinds.hpp"
#include "data/fields/field_datasets.hpp"
#include "data/fields/field_matching.hpp"
#include "data/fields/field_scan.hpp"
#include "data/fields/field_transforms.hpp"
#include "data/grain_rows.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

// The model's own loss decides which labels count, so the option has only two uses.
void check_void_label_is_used(const Schema& schema, const FieldSource& source,
                              const DataRequest& request) {
  const bool pads =
      std::ranges::any_of(schema, [](const Field& field) { return field.void_label.has_value(); });
  const bool may_fill = source.first_file().format.starts_with("netCDF");
  if (request.recipe.reading.void_label != no_void_label && request.is_for_training() &&
      !request.recipe.is_synthetic() && !pads && !may_fill) {
    refuse(
        "--void-label is only what --augment pad-crop pads labels with; leave it out, and let the "
        "model's loss ignore that label");
  }
}

class FieldDataset final : public DatasetBase {
 public:
  FieldDataset(std::vector<FileContents> files, const Names& augmented, const DataRequest& request)
      : DatasetBase(request),
        wanted_(fields_to_read(request)),
        source_(std::move(files), wanted_),
        scan_(scan_fields(source_, match_fields(source_, augmented, request), request)),
        transforms_(scan_.schema, augmented, request),
        cache_folder_(request.cache_folder) {
    check_void_label_is_used(transforms_.schema(), source_, request);
    for (const Field& field : scan_.schema) {
      largest_field_ = std::max(largest_field_, element_count(field.shape));
    }
    if (shuffles_) {
      source_.prepare_for_shuffling(largest_field_);
    }
    info_.samples = source_.samples();
    info_.schema = transforms_.schema();
    info_.summary = scan_.summary;
    info_.fingerprint_covers_all = scan_.covers_all;
    info_.byte_values = byte_values(info_.schema[0], transforms_.scaler(0));
    fingerprint_ = scan_.fingerprint;
  }

  Grain read(const GrainSpan& span) const override { return read_grain(span, false); }

  Grain read_bytes(const GrainSpan& span) const override {
    return read_grain(span, info_.byte_values.has_value());
  }

  std::vector<std::string> files() const override { return source_.files(); }

  void write_cache() const override {
    if (!cache_folder_.empty()) {
      source_.write_cache(cache_folder_);
    }
  }

  std::vector<std::string> places(const GrainSpan& span) const override {
    std::vector<std::string> found;
    for (const int64_t row : rows_of(span)) {
      found.push_back(source_.sample_place(row));
    }
    return found;
  }

 private:
  std::vector<int64_t> rows_of(const GrainSpan& span) const {
    return grain_rows(span, shuffles_, info_.samples, largest_field_, seed_);
  }

  Grain read_grain(const GrainSpan& span, bool keeps_bytes) const {
    const std::vector<int64_t> rows = rows_of(span);
    // Shuffled rows are scattered, so all are prefetched first, and the disk is waited for once.
    for (size_t i = 0; shuffles_ && i < rows.size(); ++i) {
      source_.prefetch(rows[i]);
    }
    const std::vector<Crop> crops = transforms_.choose_crops(span);
    Grain grain = {span, {}};
    for (size_t i = 0; i < wanted_.size(); ++i) {
      Tensor tensor = {wanted_[i].dtype, batched(span.samples, wanted_[i].shape)};
      if (i == 0 && keeps_bytes) {
        tensor.dtype = DType::u8;
        tensor.bytes = transforms_.bytes(i, source_.read(i, rows), crops);
      } else if (is_float(tensor.dtype)) {
        tensor.bytes = transforms_.floats(i, source_.read(i, rows), crops);
      } else {
        tensor.bytes =
            transforms_.integers(i, read_integer_field(source_, i, wanted_[i], rows), crops);
      }
      grain.inputs.push_back(std::move(tensor));
    }
    return grain;
  }

  Schema wanted_;
  FieldSource source_;
  Scan scan_;
  FieldTransforms transforms_;
  int64_t largest_field_ = 1;  // its values per sample, which set the blocks of the shuffle
  std::string cache_folder_;
};

}  // namespace

std::unique_ptr<Dataset> open_field_dataset(std::vector<FileContents> files,
                                            const DataRequest& request) {
  const Names augmented = augmented_fields(request);
  return with_value_augmentation(
      std::make_unique<FieldDataset>(std::move(files), augmented, request), augmented, request);
}

}  // namespace lockstep::data
