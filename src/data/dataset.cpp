#include "lockstep/data/dataset.hpp"

#include "data/axes.hpp"
#include "data/image/transform.hpp"
#include "data/kinds.hpp"
#include "data/order.hpp"
#include "data/source.hpp"
#include "data/survey.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep {
namespace data {
namespace {

Shape input_shape(const Shape& found, const DataRequest& request) {
  if (request.input_shape.empty()) {
    return found;
  }
  if (!same_but_for_ones(found, request.input_shape)) {
    refuse("{} has samples of shape {}, but the model takes {}{}", request.recipe.path,
           shape_text(found), shape_text(request.input_shape),
           element_count(found) == element_count(request.input_shape)
               ? "; --data-layout or --sample-shape may settle it"
               : "");
  }
  return request.input_shape;
}

class SourceDataset final : public Dataset {
 public:
  explicit SourceDataset(const DataRequest& request)
      : source_(request),
        transform_(source_.info(), request),
        shuffles_(request.use == DataUse::training && request.recipe.shuffle),
        seed_(request.seed) {
    const SourceInfo& stored = source_.info();
    info_.samples = stored.samples;
    info_.input_shape = input_shape(transform_.output_shape(), request);
    info_.target_shape = stored.target_shape;
    info_.class_names = stored.has_targets ? stored.class_names : request.class_names;
    info_.feature_names = stored.feature_names;
    if (shuffles_) {
      source_.prepare_for_shuffling();
    }
    const Survey found = survey(source_, request);
    info_.classes = found.classes;
    info_.summary = found.summary;
    fingerprint_ = found.fingerprint;
  }

  const DataInfo& info() const override { return info_; }
  std::string fingerprint() const override { return fingerprint_; }

  Grain read(const GrainSpan& span) const override {
    const std::vector<int64_t> rows = rows_of(span);
    // Scattered rows are all requested first, so that a grain waits for the disk once.
    for (size_t i = 0; shuffles_ && i < rows.size(); ++i) {
      source_.expect(rows[i]);
    }
    Grain grain = {span, {}};
    grain.inputs.push_back(read_inputs(rows, span));
    if (source_.info().has_targets) {
      grain.inputs.push_back(info_.target_shape.empty() ? read_labels(rows) : read_values(rows));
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

  Tensor read_inputs(const std::vector<int64_t>& rows, const GrainSpan& span) const {
    Tensor inputs = {DType::f32, batched(span.samples, info_.input_shape)};
    inputs.bytes.reserve(element_count(inputs.shape) * sizeof(float));
    std::vector<std::byte> stored(source_.info().sample_bytes());
    for (int64_t i = 0; i < span.samples; ++i) {
      source_.read_inputs(rows[i], 1, stored.data());
      transform_.append(stored.data(), span.step, span.position + i, inputs.bytes);
    }
    return inputs;
  }

  Tensor read_labels(const std::vector<int64_t>& rows) const {
    Tensor labels = Tensor::zeros(DType::i32, {std::ssize(rows)});
    for (size_t i = 0; i < rows.size(); ++i) {
      source_.read_labels(rows[i], labels.as<int32_t>().subspan(i, 1));
    }
    return labels;
  }

  Tensor read_values(const std::vector<int64_t>& rows) const {
    Tensor values = Tensor::zeros(DType::f32, batched(std::ssize(rows), info_.target_shape));
    const size_t width = element_count(info_.target_shape);
    for (size_t i = 0; i < rows.size(); ++i) {
      source_.read_values(rows[i], 1, &values.as<float>()[i * width]);
    }
    return values;
  }

  Source source_;
  Transform transform_;
  bool shuffles_;
  uint64_t seed_;
  DataInfo info_;
  std::string fingerprint_;
};

}  // namespace
}  // namespace data

std::unique_ptr<Dataset> open_dataset(const DataRequest& request) {
  switch (request.samples) {
    case SampleKind::arrays:
      break;
    case SampleKind::class_sequences:
      return data::open_class_sequences(request);
    case SampleKind::text:
      return data::open_text(request);
    case SampleKind::parallel_text:
      return data::open_parallel_text(request);
  }
  return std::make_unique<data::SourceDataset>(request);
}

}  // namespace lockstep
