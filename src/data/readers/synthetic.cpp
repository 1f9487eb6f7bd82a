// Learnable samples without a file: a fixed pattern for each class, plus noise.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "data/readers/readers.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep::data {
namespace {

// Evaluation draws other rows than training, from the same classes.
struct Generator {
  uint64_t pattern_key;
  uint64_t noise_key;
  uint64_t label_key;
  int64_t classes;

  int64_t label(int64_t row) const { return RandomSequence(label_key, row).below(classes); }
};

// Rows of random bytes. The first 4 MiB are cached, because for a small model generating a sample
// costs a tenth as much as training on it.
class RandomRows {
 public:
  RandomRows(uint64_t key, int64_t rows, int64_t width)
      : key_(key),
        stride_(round_up(width, block_bytes)),
        cached_(std::min(rows, max_cached_bytes / stride_) * stride_) {
    for (int64_t row = 0; row * stride_ < std::ssize(cached_); ++row) {
      draw(row, &cached_[row * stride_]);
    }
  }

  // The result may lie in `buffer`.
  const uint8_t* row(int64_t row, std::vector<uint8_t>& buffer) const {
    if (row < std::ssize(cached_) / stride_) {
      return &cached_[row * stride_];
    }
    buffer.resize(stride_);
    draw(row, buffer.data());
    return buffer.data();
  }

 private:
  static constexpr int64_t block_bytes = sizeof(RandomWords);
  static constexpr int64_t max_cached_bytes = 4 << 20;

  void draw(int64_t row, uint8_t* bytes) const {
    const uint64_t key = key_;  // a local copy, since the byte stores could alias the member
    for (int64_t block = 0, blocks = stride_ / block_bytes; block < blocks; ++block) {
      const RandomWords words = random_words(key, row, 0, static_cast<uint32_t>(block));
      std::memcpy(bytes + block * block_bytes, &words, block_bytes);
    }
  }

  uint64_t key_;
  int64_t stride_;
  std::vector<uint8_t> cached_;
};

// In (-1, 1).
float signed_fraction(uint8_t byte) {
  return (static_cast<float>(byte) - 127.5F) / 128;
}

// Noise and pattern in the proportion that the floats have.
std::byte blended_byte(uint8_t noise, uint8_t pattern) {
  return static_cast<std::byte>((2 * noise + pattern + 1) / 3);
}

// An integer input gets the values' signs as 0 and 1, which are valid ids for any embedding table.
class Inputs final : public Array {
 public:
  Inputs(const Shape& shape, DType dtype, const Generator& generator)
      : Array({"synthetic", dtype, shape}),
        generator_(generator),
        width_(element_count({shape.begin() + 1, shape.end()})),
        patterns_(generator.pattern_key, generator.classes, width_),
        noise_(generator.noise_key, shape[0], width_) {}

  void read(int /*axis*/, int64_t first, int64_t count, std::byte* out) const override {
    std::vector<uint8_t> pattern_buffer;
    std::vector<uint8_t> noise_buffer;
    for (int64_t row = first; row < first + count; ++row) {
      const uint8_t* pattern = patterns_.row(generator_.label(row), pattern_buffer);
      const uint8_t* noise = noise_.row(row, noise_buffer);
      if (header.dtype == DType::u8) {
        out = std::transform(noise, noise + width_, pattern, out, blended_byte);
        continue;
      }
      const bool is_integer = header.dtype == DType::i32;
      for (int64_t i = 0, width = width_; i < width; ++i, out += sizeof(float)) {
        const float value = signed_fraction(noise[i]) + 0.5F * signed_fraction(pattern[i]);
        const int32_t bits = is_integer ? value > 0 : std::bit_cast<int32_t>(value);
        std::memcpy(out, &bits, sizeof(bits));
      }
    }
  }

 private:
  Generator generator_;
  int64_t width_;
  RandomRows patterns_;
  RandomRows noise_;
};

// The class label. For regression it is scaled to (-1, 1); for binary targets it is its parity.
class Targets final : public Array {
 public:
  Targets(int64_t samples, const Generator& generator, const DataRequest& request)
      : Array({"synthetic", DType::f64, {samples}}),
        generator_(generator),
        kind_(request.targets),
        are_probabilities_(request.binary_targets) {}

  void read(int /*axis*/, int64_t first, int64_t count, std::byte* out) const override {
    for (int64_t i = 0; i < count; ++i) {
      auto target = static_cast<double>(generator_.label(first + i));
      if (are_probabilities_) {
        target = std::fmod(target, 2);
      } else if (kind_ == TargetKind::values) {
        target = (2 * target + 1) / static_cast<double>(generator_.classes) - 1;
      }
      std::memcpy(out + i * sizeof(target), &target, sizeof(target));
    }
  }

 private:
  Generator generator_;
  TargetKind kind_;
  bool are_probabilities_;
};

}  // namespace

int64_t synthetic_classes(const DataRequest& request) {
  return request.classes > 0 && request.targets == TargetKind::classes ? request.classes : 10;
}

FileContents synthetic_contents(const DataRequest& request) {
  const std::string split = synthetic_split(request);
  const Generator generator = {random_key(request.seed, "synthetic.patterns"),
                               random_key(request.seed, "synthetic.noise." + split),
                               random_key(request.seed, "synthetic.labels." + split),
                               synthetic_classes(request)};
  const int64_t samples = request.recipe.synthetic_samples;
  const Shape& fixed = request.input_shape;
  const bool follows_model = !fixed.empty() && request.recipe.crop_size.empty();
  const Shape shape = batched(samples, follows_model ? fixed : request.recipe.synthetic_shape);
  const bool has_bytes = request.recipe.path == synthetic_bytes && is_float(request.input_dtype);
  const DType dtype = has_bytes                       ? DType::u8
                      : is_float(request.input_dtype) ? DType::f32
                                                      : DType::i32;
  return {.format = "synthetic",
          .inputs = std::make_shared<Inputs>(shape, dtype, generator),
          .targets = std::make_shared<Targets>(samples, generator, request),
          .axes = Axes::model_order,
          .is_offset_applied = true,
          .synthetic_key = fmt::format("{} {} {} {} {}{}", split, request.seed, shape_text(shape),
                                       generator.classes, static_cast<int>(request.targets),
                                       has_bytes ? " u8" : "")};
}

}  // namespace lockstep::data
