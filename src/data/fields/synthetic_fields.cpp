// Random values for each field, without a file. Floats lie in (0, 1). Integers are 0 or 1, and so
// are valid as ids, labels and masks.

#include <algorithm>
#include <cstring>

#include "data/fields/field_datasets.hpp"
#include "data/fields/field_transforms.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep::data {
namespace {

class RandomField final : public Array {
 public:
  RandomField(ArrayHeader stated, uint64_t key)
      : Array(std::move(stated)),
        key_(key),
        width_(element_count(header.shape) / header.shape[0]) {}

  void read(int /*axis*/, int64_t first, int64_t count, std::byte* out) const override {
    std::vector<uint8_t> bytes(round_up(width_, block_bytes));
    for (int64_t row = first; row < first + count; ++row) {
      for (int64_t block = 0; block * block_bytes < width_; ++block) {
        const RandomWords words = random_words(key_, row, 0, static_cast<uint32_t>(block));
        std::memcpy(&bytes[block * block_bytes], &words, block_bytes);
      }
      write_row(std::span(bytes).first(width_), out);
      out += width_ * byte_size(header.dtype);
    }
  }

 private:
  static constexpr int64_t block_bytes = sizeof(RandomWords);

  void write_row(std::span<uint8_t> bytes, std::byte* out) const {
    if (header.dtype == DType::f32) {
      for (size_t i = 0; i < bytes.size(); ++i) {
        const float value = (static_cast<float>(bytes[i]) + 0.5F) / 256;
        std::memcpy(out + i * sizeof(value), &value, sizeof(value));
      }
      return;
    }
    if (header.dtype == DType::boolean) {
      std::ranges::for_each(bytes, [](uint8_t& byte) { byte &= 1; });
      // A mask that hid a whole sample would give 0 / 0, whichever value means hidden.
      if (bytes.size() > 1) {
        bytes.front() = 1;
        bytes.back() = 0;
      }
    }
    std::memcpy(out, bytes.data(), bytes.size());
  }

  uint64_t key_;
  int64_t width_;
};

// A cropped image is stored at the height and width of --synthetic-shape, if that is larger.
Shape synthetic_shape_of(const Field& field, const Names& augmented, const DataRecipe& recipe) {
  Shape shape = field.shape;
  const Shape& crop = recipe.crop_size;
  if (crop.empty() || std::ranges::count(augmented, field.name) == 0 || shape.size() < 2 ||
      recipe.synthetic_shape.size() < 2) {
    return shape;
  }
  for (const int axis : {-2, -1}) {
    const int64_t zoom = std::max<int64_t>(shape.end()[axis] / crop.end()[axis], 1);
    shape.end()[axis] = zoom * std::max(recipe.synthetic_shape.end()[axis], crop.end()[axis]);
  }
  return shape;
}

}  // namespace

FileContents synthetic_fields(const DataRequest& request) {
  const DataRecipe& recipe = request.recipe;
  if (const Shape& stated = recipe.synthetic_shape; stated != DataRecipe().synthetic_shape &&
                                                    stated != request.fields[0].shape &&
                                                    recipe.crop_size.empty()) {
    refuse("--synthetic-shape is {}, but the model's example batch sets the shapes; leave it out",
           shape_text(stated));
  }
  const std::string split = synthetic_split(request);
  const Names augmented = augmented_fields(request);
  FileContents contents = {
      .format = "synthetic",
      .synthetic_key = fmt::format("{} {} {}", recipe.path, split, request.seed)};
  for (const Field& field : fields_to_read(request)) {
    DType dtype = is_float(field.dtype) ? DType::f32 : DType::boolean;
    if (recipe.path == synthetic_bytes && dtype == DType::f32 && contents.extra_inputs.empty()) {
      dtype = DType::u8;
    }
    const Shape shape = synthetic_shape_of(field, augmented, recipe);
    contents.extra_inputs[field.name] = std::make_shared<RandomField>(
        ArrayHeader{"synthetic:" + field.name, dtype, batched(recipe.synthetic_samples, shape)},
        random_key(request.seed, fmt::format("synthetic.{}.{}", split, field.name)));
  }
  return contents;
}

}  // namespace lockstep::data
