#include "data/augment/mixing.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// Between 0 and 1, but neither.
double open_uniform(RandomSequence& random) {
  return (random.word() + 0.5) * 0x1p-32;
}

// The logarithm of a gamma variate, which for a small alpha would itself underflow. The method is
// Marsaglia and Tsang's, for alpha + 1.
double log_gamma_variate(RandomSequence& random, double alpha) {
  const double d = alpha + 2.0 / 3;
  while (true) {
    const double radius = std::sqrt(-2 * elementary::log(open_uniform(random)));
    const double normal = radius * elementary::cos(2 * std::numbers::pi * open_uniform(random));
    const double root = 1 + normal / std::sqrt(9 * d);
    const double v = root * root * root;
    const double threshold = elementary::log(open_uniform(random));
    if (v > 0 && threshold < normal * normal / 2 + d - d * v + d * elementary::log(v)) {
      return elementary::log(d * v) + elementary::log(open_uniform(random)) / alpha;
    }
  }
}

double beta_variate(RandomSequence& random, double alpha) {
  const double first = log_gamma_variate(random, alpha);
  const double second = log_gamma_variate(random, alpha);
  return 1 / (1 + elementary::exp(second - first));
}

// Row i is row i - 1 of `own`, and the first is that of `before`.
Tensor rolled(const Tensor& own, const Tensor& before) {
  Tensor partners = {own.dtype, own.shape, before.bytes};
  partners.bytes.insert(partners.bytes.end(), own.bytes.begin(),
                        own.bytes.end() - std::ssize(before.bytes));
  return partners;
}

Tensor scaled_weights(Tensor weights, float factor) {
  for (float& weight : weights.as<float>()) {
    weight *= factor;
  }
  return weights;
}

}  // namespace

Mixer::Mixer(const DataInfo& info, Shape image, std::vector<int64_t> zooms,
             const DataRequest& request)
    : options_(request.recipe.augmentation),
      image_(std::move(image)),
      zooms_(std::move(zooms)),
      loss_takes_partners_(request.loss_takes_partners),
      samples_(info.samples),
      batch_(request.batch),
      key_(random_key(request.seed, "augment mixing")) {
  for (size_t i = 0; i < info.schema.size(); ++i) {
    const Field& field = info.schema[i];
    const bool is_target = field.role == Role::target;
    const bool is_only_pasted = options_.mixup == 0 && zooms_[i] > 0;
    if (field.dtype != DType::f32 && !is_only_pasted && !(is_target && loss_takes_partners_)) {
      refuse("--augment {} blends two samples, but {} holds integers; {}",
             options_.mixup > 0 ? "mixup" : "cutmix", excerpt(field.name),
             is_target ? "export the model with float targets, such as the one-hot rows that "
                         "F.cross_entropy takes too"
                       : "leave it out");
    }
  }
}

GrainSpan Mixer::first_partner(const GrainSpan& span) const {
  const int64_t batch_first = span.first - span.position;
  const int64_t position =
      (span.position > 0 ? span.position : std::min(batch_, samples_ - batch_first)) - 1;
  return {span.step, span.epoch, batch_first + position, position, 1};
}

Mixer::Draw Mixer::draw(int64_t step) const {
  RandomSequence random(key_, step);
  const bool cuts = options_.mixup == 0 || (options_.cutmix > 0 && random.below(2) == 1);
  const double share = beta_variate(random, cuts ? options_.cutmix : options_.mixup);
  if (!cuts) {
    return {static_cast<float>(share)};
  }
  const int64_t rows = image_.end()[-2];
  const int64_t columns = image_.back();
  const auto reach = [&](int64_t extent) {
    return static_cast<int64_t>(std::sqrt(1 - share) / 2 * static_cast<double>(extent));
  };
  const int64_t y = random.below(rows);
  const int64_t x = random.below(columns);
  const Box box =
      Box{y - reach(rows), x - reach(columns), 2 * reach(rows), 2 * reach(columns)}.within(rows,
                                                                                           columns);
  const auto pasted = static_cast<double>(box.height * box.width);
  return {static_cast<float>(1 - pasted / static_cast<double>(rows * columns)), box};
}

void Mixer::mix_field(size_t field, Tensor& own, const Tensor& partners, const Draw& drawn) const {
  const int64_t zoom = zooms_[field];
  if (!drawn.box || zoom == 0) {
    std::ranges::transform(
        own.as<float>(), partners.as<float>(), own.as<float>().begin(),
        [share = drawn.share](float a, float b) { return share * a + (1 - share) * b; });
    return;
  }
  const Box& box = *drawn.box;
  const int64_t pixel_bytes = zoom * byte_size(own.dtype);
  const int64_t row_bytes = image_.back() * pixel_bytes;
  const int64_t plane_bytes = image_.end()[-2] * zoom * row_bytes;
  for (int64_t plane = 0; plane < std::ssize(own.bytes); plane += plane_bytes) {
    for (int64_t y = box.top * zoom; y < box.bottom() * zoom; ++y) {
      const int64_t at = plane + y * row_bytes + box.left * pixel_bytes;
      std::copy_n(partners.bytes.begin() + at, box.width * pixel_bytes, own.bytes.begin() + at);
    }
  }
}

void Mixer::mix(Grain& grain, const Grain& before) const {
  const Draw drawn = draw(grain.span.step);
  std::vector<Tensor>& inputs = grain.inputs;
  const size_t targets = zooms_.size() - 1;
  // Labels that are pasted with the pixels need no second set.
  const bool has_two_targets = loss_takes_partners_ && !(drawn.box && zooms_[targets] > 0);
  Tensor partner_targets = rolled(inputs[targets], before.inputs[targets]);
  for (size_t field = 0; field < (has_two_targets ? targets : zooms_.size()); ++field) {
    mix_field(field, inputs[field], rolled(inputs[field], before.inputs[field]), drawn);
  }
  if (!loss_takes_partners_) {
    return;
  }
  Tensor weights = Tensor::zeros(DType::f32, {grain.span.samples, 1});
  std::ranges::fill(weights.as<float>(), 1.0F);
  Tensor partner_weights = weights;
  if (inputs.size() > zooms_.size()) {
    weights = inputs.back();
    partner_weights = rolled(weights, before.inputs.back());
    inputs.pop_back();
  }
  const float share = has_two_targets ? drawn.share : 1;
  inputs.push_back(scaled_weights(std::move(weights), share));
  inputs.push_back(std::move(partner_targets));
  inputs.push_back(scaled_weights(std::move(partner_weights), 1 - share));
}

}  // namespace lockstep::data
