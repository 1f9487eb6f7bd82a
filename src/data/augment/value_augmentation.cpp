#include "data/augment/value_augmentation.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "data/augment/mixing.hpp"
#include "data/augment/picture.hpp"
#include "data/dataset_kinds.hpp"
#include "data/geometry.hpp"
#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// As torchvision's RandomErasing: 2% to 33% of the area, and an aspect ratio from 0.3 to 3.3. The
// box becomes 0, which after --mean is the mean.
void erase_box(const Picture& picture, RandomSequence& random) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = static_cast<double>(picture.pixels()) * random.uniform(0.02F, 0.33F);
    const double aspect = 0.3 * elementary::pow(11.0, double{random.uniform(0, 1)});
    const int64_t height = std::llround(std::sqrt(area * aspect));
    const int64_t width = std::llround(std::sqrt(area / aspect));
    if (height >= picture.height || width >= picture.width) {
      continue;
    }
    const int64_t top = random.below(picture.height - height + 1);
    const int64_t left = random.below(picture.width - width + 1);
    for (int64_t channel = 0; channel < picture.channels; ++channel) {
      for (int64_t y = top; y < top + height; ++y) {
        std::ranges::fill(picture.plane(channel).subspan(y * picture.width + left, width), 0.0F);
      }
    }
    return;
  }
}

float entry_for(const std::vector<double>& list, int64_t channel, double absent) {
  return static_cast<float>(list.empty() ? absent : list[list.size() == 1 ? 0 : channel]);
}

class AugmentedDataset final : public ForwardingDataset {
 public:
  AugmentedDataset(std::unique_ptr<Dataset> data, const std::vector<std::string>& augmented,
                   const DataRequest& request)
      : ForwardingDataset(std::move(data)),
        recipe_(request.recipe),
        options_(recipe_.augmentation),
        image_(find_field(info_.schema, augmented[0]) - info_.schema.data()),
        key_(random_key(request.seed, "augment values")) {
    info_.byte_values.reset();
    const Field& image = info_.schema[image_];
    if (options_.recolours() || options_.erasing > 0 || options_.cutmix > 0) {
      check_image(image);
    }
    std::vector<int64_t> zooms;
    for (const Field& field : info_.schema) {
      const bool may_move =
          image.shape.size() >= 2 && std::ranges::count(augmented, field.name) > 0;
      zooms.push_back(may_move ? zoom_between(field.shape, image.shape) : 0);
      const Shape& shape = field.shape;
      const bool is_picture =
          may_move && shape.size() > 1 && shape.end()[-2] > 1 && shape.back() > 1;
      if (options_.cutmix > 0 && is_picture && zooms.back() == 0) {
        refuse(
            "--augment cutmix cannot paste its box into {} of shape {}; save it at the images' "
            "size "
            "or a multiple, or give --fixed-targets if it is no image",
            excerpt(field.name), shape_text(shape));
      }
      if (options_.rand_ops > 0 && (zooms.back() > 0 || is_picture) && &field != &image) {
        refuse(
            "--augment randaugment shears and rotates the image, but not {} with it; use jitter, "
            "flips and crops",
            excerpt(field.name));
      }
    }
    if (options_.mixes()) {
      mixer_.emplace(info_, image.shape, std::move(zooms), request);
    }
  }

  Grain read(const GrainSpan& span) const override {
    Grain grain = read_unmixed(span);
    if (mixer_) {
      mixer_->mix(grain, read_unmixed(mixer_->first_partner(span)));
    }
    return grain;
  }

 private:
  void check_image(const Field& image) const {
    const Shape& shape = image.shape;
    if (shape.size() < 2 ||
        (image.dtype != DType::f32 && (options_.recolours() || options_.erasing > 0))) {
      refuse(
          "--augment needs images of floats, but the model takes {} of shape {}; see "
          "--sample-shape",
          dtype_name(image.dtype), shape_text(shape));
    }
    if (!options_.recolours()) {
      return;
    }
    if (shape.size() > 3 || (shape.size() == 3 && shape[0] != 1 && shape[0] != 3)) {
      refuse("--augment jitter and randaugment need grey or RGB images, but those of {} are {}",
             recipe_.path, shape_text(shape));
    }
    if (image.low < 0 || image.high > 1) {
      refuse(
          "--augment jitter and randaugment need pixels from 0 to 1 before --mean and --std, but "
          "those of {} are from {:.4g} to {:.4g}; rescale them, or give --divide-by",
          recipe_.path, image.low, image.high);
    }
  }

  Grain read_unmixed(const GrainSpan& span) const {
    Grain grain = inner_->read(span);
    if (!options_.recolours() && options_.erasing == 0) {
      return grain;
    }
    const Shape& shape = info_.schema[image_].shape;
    const int64_t size = element_count(shape);
    for (int64_t i = 0; i < span.samples; ++i) {
      const Picture picture = {grain.inputs[image_].as<float>().subspan(i * size, size),
                               size / shape.end()[-2] / shape.back(), shape.end()[-2],
                               shape.back()};
      RandomSequence random(key_, span.step, static_cast<uint32_t>(span.position + i));
      // A NaN must reach the step, whose report names its sample.
      if (std::ranges::count_if(picture.values, [](float x) { return !std::isfinite(x); }) > 0) {
        continue;
      }
      if (options_.recolours()) {
        recolour(picture, random);
      }
      if (options_.erasing > 0 && random.uniform(0, 1) < options_.erasing) {
        erase_box(picture, random);
      }
    }
    return grain;
  }

  // The colours are those before --mean and --std.
  void recolour(const Picture& picture, RandomSequence& random) const {
    const auto rescale = [&](auto formula) {
      for (int64_t channel = 0; channel < picture.channels; ++channel) {
        const float mean = entry_for(recipe_.mean, channel, 0);
        const float deviation = entry_for(recipe_.deviation, channel, 1);
        for (float& value : picture.plane(channel)) {
          value = formula(value, mean, deviation);
        }
      }
    };
    rescale([](float value, float mean, float deviation) {
      return std::clamp(value * deviation + mean, 0.0F, 1.0F);
    });
    rand_augment(picture, options_, random);
    jitter_colours(picture, options_, random);
    rescale([](float value, float mean, float deviation) { return (value - mean) / deviation; });
  }

  DataRecipe recipe_;
  const Augmentation& options_;
  size_t image_;  // in the schema
  uint64_t key_;
  std::optional<Mixer> mixer_;
};

}  // namespace

std::unique_ptr<Dataset> with_value_augmentation(std::unique_ptr<Dataset> data,
                                                 const std::vector<std::string>& augmented,
                                                 const DataRequest& request) {
  if (request.use != DataUse::training || !request.recipe.augmentation.changes_values()) {
    return data;
  }
  return std::make_unique<AugmentedDataset>(std::move(data), augmented, request);
}

}  // namespace lockstep::data
