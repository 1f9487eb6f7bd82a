#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>

#include "lockstep/data/dataset.hpp"

namespace lockstep {
namespace {

constexpr int64_t mixed_samples = 13;
constexpr int64_t mixed_batch = 8;
constexpr int64_t mixed_pixels = int64_t{12} * 10;

std::unique_ptr<Dataset> open_mixed(const Augmentation& augmentation) {
  return open_dataset({.recipe = {.path = synthetic_floats,
                                  .augmentation = augmentation,
                                  .synthetic_samples = mixed_samples,
                                  .synthetic_shape = {1, 12, 10}},
                       .cross_entropy = true,
                       .batch = mixed_batch,
                       .loss_takes_partners = true});
}

BOOST_AUTO_TEST_SUITE(mixing)

BOOST_AUTO_TEST_CASE(a_sample_is_mixed_with_the_one_before_it_in_the_global_batch) {
  const auto plain = open_mixed({.flip = true});
  for (const bool cuts : {false, true}) {
    const auto mixed =
        open_mixed({.flip = true, .mixup = cuts ? 0.0 : 2.0, .cutmix = cuts ? 2.0 : 0.0});
    // The second batch is the epoch's short last one.
    for (const int64_t step : {0, 1}) {
      const int64_t first = step * mixed_batch;
      const int64_t count = std::min(mixed_batch, mixed_samples - first);
      const Grain batch = plain->read({step, 0, first, 0, count});
      for (int64_t i = 0; i < count; ++i) {
        const int64_t position = i - i % 3;
        const Grain grain = mixed->read(
            {step, 0, first + position, position, std::min<int64_t>(3, count - position)});
        const int64_t partner = (i + count - 1) % count;
        const float share = grain.inputs[2].as<float>()[i % 3];
        BOOST_CHECK_EQUAL(grain.inputs[1].as<int32_t>()[i % 3], batch.inputs[1].as<int32_t>()[i]);
        BOOST_CHECK_EQUAL(grain.inputs[3].as<int32_t>()[i % 3],
                          batch.inputs[1].as<int32_t>()[partner]);
        BOOST_CHECK_EQUAL(grain.inputs[4].as<float>()[i % 3], 1 - share);
        int64_t kept = 0;
        int64_t alike = 0;  // which could be either's
        for (int64_t at = 0; at < mixed_pixels; ++at) {
          const float got = grain.inputs[0].as<float>()[i % 3 * mixed_pixels + at];
          const float own = batch.inputs[0].as<float>()[i * mixed_pixels + at];
          const float other = batch.inputs[0].as<float>()[partner * mixed_pixels + at];
          kept += got != other ? 1 : 0;
          alike += own == other ? 1 : 0;
          BOOST_REQUIRE(cuts ? got == own || got == other
                             : got == share * own + (1 - share) * other);
        }
        BOOST_CHECK(share < 1 &&
                    (!cuts || std::abs(kept - std::lround(share * mixed_pixels)) <= alike));
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(the_share_has_a_beta_distribution) {
  constexpr int64_t steps = 1500;
  for (const double alpha : {0.2, 1.0, 5.0}) {
    const auto mixed = open_mixed({.mixup = alpha});
    double mean = 0;
    double variance = 0;
    for (int64_t step = 0; step < steps; ++step) {
      const double share = mixed->read({.step = step, .samples = 1}).inputs[2].as<float>()[0];
      mean += share / steps;
      variance += (share - 0.5) * (share - 0.5) / steps;
    }
    BOOST_CHECK_SMALL(mean - 0.5, 0.04);
    BOOST_CHECK_CLOSE(variance, 1 / (8 * alpha + 4), 10);
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep
