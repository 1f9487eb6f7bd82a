// bruno's samples: sequences of distinct images of one class, dequantised as (byte + U[0, 1)) /
// 256. Each epoch shuffles every class's images into new sequences, and drops the remainder.

#include <algorithm>
#include <cmath>
#include <map>

#include "data/dataset_kinds.hpp"
#include "data/order.hpp"
#include "data/scan.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/decode.hpp"

namespace lockstep::data {
namespace {

// The model takes the bytes themselves, and the classes only group them, so any classes will do.
DataRequest as_stored(DataRequest request) {
  request.recipe.reading.divisor = 1;
  std::erase_if(request.schema, [](const Field& field) { return field.role == Role::target; });
  return request;
}

class ClassSequences final : public DatasetBase {
 public:
  explicit ClassSequences(const DataRequest& request)
      : DatasetBase(request),
        source_(as_stored(request)),
        length_(request.sequence_length),
        trains_(request.use == DataUse::training),
        order_key_(random_key(request.seed, "sequences.order")),
        noise_key_(random_key(request.seed, "sequences.noise")) {
    const Shape& image = source_.info().fields[0].shape;
    if (request.recipe.transforms()) {
      refuse(
          "this model is a density of the images' own bytes, so it takes no --mean, --std, "
          "--augment or --crop-size");
    }
    if (!request.input_shape.empty() && request.input_shape != image) {
      refuse("{} has images of shape {}, but the model takes {}", request.recipe.path,
             shape_text(image), shape_text(request.input_shape));
    }
    const Scan found = scan(source_, as_stored(request));
    fingerprint_ = found.fingerprint;
    sort_into_classes(request.recipe.path);
    if (shuffles_) {
      source_.prepare_for_shuffling();
    }
    info_.schema = {found.schema[0]};  // one image; a sample stacks several
    info_.fingerprint_covers_all = found.covers_all;
    info_.targets_per_sample = length_;
    info_.summary = fmt::format("{}; a sample is one of {} of {} images", found.summary,
                                counted(info_.samples, "sequence"), length_);
    read({.samples = 1});  // so that other values than bytes are refused before training
  }

  Grain read(const GrainSpan& span) const override {
    const int64_t width = source_.info().values(0);
    Tensor images =
        Tensor::zeros(DType::f32, batched(span.samples, batched(length_, info_.schema[0].shape)));
    float* next = images.as<float>().data();
    for (int64_t sample = 0; sample < span.samples; ++sample) {
      // Evaluation keys the noise by the sequence, so that every validation gets the same values.
      RandomSequence noise(noise_key_, trains_ ? span.step + 1 : 0,
                           trains_ ? span.position + sample : span.first + sample);
      for (const int64_t row : rows_of(span.epoch, span.first + sample)) {
        read_levels(row, {next, next + width});
        // 16 bits of noise, so that the sum is exact and stays below the next level.
        for (const float* end = next + width; next < end; ++next) {
          *next = (*next + static_cast<float>(noise.word() >> 16) * 0x1p-16F) / 256;
        }
      }
    }
    return {span, {std::move(images)}};
  }

  std::vector<std::string> places(const GrainSpan& span) const override {
    std::vector<std::string> found;
    for (int64_t sample = 0; sample < span.samples; ++sample) {
      found.push_back("the sequence that starts with " +
                      source_.place(0, rows_of(span.epoch, span.first + sample)[0]));
    }
    return found;
  }

  std::vector<std::string> files() const override { return source_.files(); }

 private:
  struct Class {
    int64_t first_sequence;
    std::vector<int64_t> rows;
  };

  // Without labels, as in `predict`, the images make sequences in their order.
  void sort_into_classes(const std::string& path) {
    const SourceInfo& stored = source_.info();
    std::vector<int32_t> labels(stored.samples);
    if (stored.has_targets()) {
      source_.read_labels(0, labels);
    } else if (stored.samples % length_ != 0) {
      refuse("{} has {}, which do not make whole sequences of {}; add or remove some", path,
             counted(stored.samples, "image"), length_);
    }
    std::map<int32_t, std::vector<int64_t>> rows_by_label;
    for (int64_t row = 0; row < stored.samples; ++row) {
      rows_by_label[labels[row]].push_back(row);
    }
    for (auto& [label, rows] : rows_by_label) {
      if (const int64_t sequences = std::ssize(rows) / length_; sequences > 0) {
        classes_.push_back({info_.samples, std::move(rows)});
        info_.samples += sequences;
      }
    }
    if (info_.samples == 0) {
      refuse("no class of {} has {} images; lower --sequence-length", path, length_);
    }
  }

  std::vector<int64_t> rows_of(int64_t epoch, int64_t index) const {
    const int64_t sequence =
        shuffles_ ? Permutation(info_.samples, order_key_, epoch, 0)(index) : index;
    const auto owner = std::ranges::upper_bound(classes_, sequence, {}, &Class::first_sequence) - 1;
    const Permutation within_class(std::ssize(owner->rows), order_key_, epoch,
                                   1 + (owner - classes_.begin()));
    std::vector<int64_t> rows(length_);
    for (int64_t i = 0; i < length_; ++i) {
      const int64_t at = (sequence - owner->first_sequence) * length_ + i;
      rows[i] = owner->rows[shuffles_ ? within_class(at) : at];
    }
    return rows;
  }

  // Reads one image as pixel values: whole numbers from 0 to 255.
  void read_levels(int64_t row, std::span<float> levels) const {
    const SourceInfo& stored = source_.info();
    std::vector<std::byte> bytes(stored.bytes(0));
    source_.read_stored(0, row, 1, bytes.data());
    decode(stored.fields[0].stored_dtype.value(), bytes.data(), levels);
    if (stored.fields[0].stored_dtype == DType::u8) {
      return;
    }
    for (float& level : levels) {
      if (!stored.synthetic_key.empty()) {
        level = std::floor((level + 1.5F) / 3 * 256);  // generated values lie within 1.5 of 0
      }
      if (!(level >= 0 && level <= 255 && level == std::floor(level))) {
        refuse(
            "{} holds {}, but this model takes whole numbers from 0 to 255; store the images as "
            "bytes",
            source_.place(0, row), level);
      }
    }
  }

  Source source_;
  int64_t length_;
  bool trains_;
  uint64_t order_key_;
  uint64_t noise_key_;
  std::vector<Class> classes_;
};

}  // namespace

std::unique_ptr<Dataset> open_class_sequences(const DataRequest& request) {
  return std::make_unique<ClassSequences>(request);
}

}  // namespace lockstep::data
