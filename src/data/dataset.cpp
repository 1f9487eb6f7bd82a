#include "lockstep/data/dataset.hpp"

#include <algorithm>
#include <cmath>

#include "data/dataset_kinds.hpp"
#include "data/order.hpp"
#include "data/source.hpp"
#include "data/transform.hpp"
#include "lockstep/core/error.hpp"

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

// Samples from arrays, tables and image folders.
class ArrayDataset final : public DatasetBase {
 public:
  explicit ArrayDataset(const DataRequest& request)
      : DatasetBase(request),
        source_(request),
        transform_(source_.info(), request),
        input_dtype_(request.input_dtype),
        changes_samples_(request.recipe.normalizes() || request.recipe.augmentation.any() ||
                         !request.recipe.crop_size.empty()) {
    const SourceInfo& stored = source_.info();
    info_.samples = stored.samples;
    info_.input_shape = input_shape(transform_.output_shape(), request);
    info_.target_shape = stored.target_shape;
    info_.class_names = stored.has_targets ? stored.class_names : request.class_names;
    info_.feature_names = stored.feature_names;
    if (shuffles_) {
      source_.prepare_for_shuffling();
    }
    const Scan found = scan(source_, request);
    info_.classes = found.classes;
    info_.summary = found.summary;
    fingerprint_ = found.fingerprint;
  }

  Grain read(const GrainSpan& span) const override {
    const std::vector<int64_t> rows = rows_of(span);
    // Shuffled rows are scattered, so all are prefetched first, and the disk is waited for once.
    for (size_t i = 0; shuffles_ && i < rows.size(); ++i) {
      source_.prefetch(rows[i]);
    }
    Grain grain = {span, {}};
    grain.inputs.push_back(is_integer(input_dtype_) ? read_integers(rows, span)
                                                    : read_floats(rows, span));
    if (source_.info().has_targets) {
      grain.inputs.push_back(read_targets(rows));
    }
    return grain;
  }

  std::vector<std::string> places(const GrainSpan& span) const override {
    std::vector<std::string> found;
    for (const int64_t row : rows_of(span)) {
      found.push_back(source_.input_place(row));
    }
    return found;
  }

 private:
  std::vector<int64_t> rows_of(const GrainSpan& span) const {
    if (span.first < 0 || span.samples < 0 || span.first + span.samples > info_.samples) {
      fail("{} samples from place {} were asked of an epoch of {}", span.samples, span.first,
           info_.samples);
    }
    const EpochOrder order(info_.samples, source_.info().sample_values(), seed_, span.epoch);
    std::vector<int64_t> rows(span.samples);
    for (int64_t i = 0; i < span.samples; ++i) {
      rows[i] = shuffles_ ? order.row(span.first + i) : span.first + i;
    }
    return rows;
  }

  Tensor read_floats(const std::vector<int64_t>& rows, const GrainSpan& span) const {
    Tensor inputs = {DType::f32, batched(span.samples, info_.input_shape)};
    inputs.bytes.reserve(element_count(inputs.shape) * sizeof(float));
    std::vector<std::byte> stored(source_.info().sample_bytes());
    for (int64_t i = 0; i < span.samples; ++i) {
      source_.read_inputs(rows[i], 1, stored.data());
      transform_.append(stored.data(), span.step, span.position + i, inputs.bytes);
    }
    return inputs;
  }

  // The transform computes in float32, so samples that it leaves alone go round it and stay exact.
  Tensor read_integers(const std::vector<int64_t>& rows, const GrainSpan& span) const {
    Tensor inputs = Tensor::zeros(DType::i32, batched(span.samples, info_.input_shape));
    const std::span<int32_t> integers = inputs.as<int32_t>();
    const size_t width = element_count(info_.input_shape);
    const Tensor floats = changes_samples_ ? read_floats(rows, span) : Tensor();
    for (size_t i = 0; i < rows.size() && !changes_samples_; ++i) {
      std::ranges::copy(source_.read_integers(rows[i], 1), &integers[i * width]);
    }
    for (size_t at = 0; at < floats.as<float>().size(); ++at) {
      const float value = floats.as<float>()[at];
      if (value != std::trunc(value) || std::abs(value) >= 0x1p24F) {
        refuse(
            "{}: --mean, --std, --augment or --crop-size gives {}, but with them the model takes "
            "only whole numbers below 2^24; leave them out, or export the model with a float input",
            source_.input_place(rows[at / width]), value);
      }
      integers[at] = static_cast<int32_t>(value);
    }
    for (size_t at = 0; at < integers.size() && input_dtype_ == DType::u8; ++at) {
      if (integers[at] < 0 || integers[at] > 255) {
        refuse("{} holds {}, but the model's input is uint8; export it with an int64 input",
               source_.input_place(rows[at / width]), integers[at]);
      }
    }
    return inputs;
  }

  Tensor read_targets(const std::vector<int64_t>& rows) const {
    Tensor targets =
        Tensor::zeros(source_.info().target_dtype(), batched(std::ssize(rows), info_.target_shape));
    const size_t row_bytes = element_count(info_.target_shape) * byte_size(targets.dtype);
    for (size_t i = 0; i < rows.size(); ++i) {
      source_.read_targets(rows[i], 1, &targets.bytes[i * row_bytes]);
    }
    return targets;
  }

  Source source_;
  Transform transform_;
  DType input_dtype_;
  bool changes_samples_;
};

}  // namespace
}  // namespace data

std::unique_ptr<Dataset> open_dataset(const DataRequest& request) {
  const bool is_text =
      request.samples == SampleKind::text || request.samples == SampleKind::parallel_text;
  if (is_text && request.recipe.transforms()) {
    refuse("--mean, --std, --augment and --crop-size have no meaning for text; leave them out");
  }
  switch (request.samples) {
    case SampleKind::arrays:
      break;
    case SampleKind::class_sequences:
      return data::open_class_sequences(request);
    case SampleKind::text:
      return data::open_token_windows(request);
    case SampleKind::parallel_text:
      return data::open_parallel_text(request);
  }
  return std::make_unique<data::ArrayDataset>(request);
}

}  // namespace lockstep
