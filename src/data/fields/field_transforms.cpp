#include "data/fields/field_transforms.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "data/fields/field_datasets.hpp"
#include "data/fields/field_matching.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/decode.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

bool needs_image(const DataRecipe& recipe) {
  const Augmentation& all = recipe.augmentation;
  return all.moves() || all.recolours() || all.erasing > 0 || all.cutmix > 0 ||
         !recipe.crop_size.empty();
}

// {channels, height, width}, for an image with or without an axis of channels.
Shape with_channels(const Shape& image) {
  return image.size() == 2 ? batched(1, image) : image;
}

// As for the built-in models, y follows x if it may have a value for each pixel.
Names plain_augmented_fields(const DataRequest& request) {
  const Shape x = with_channels(request.fields[0].shape);
  if (request.fields.size() == 1 || request.recipe.fixed_targets || x.size() < 3) {
    return {samples_field};
  }
  const Shape& y = request.fields[1].shape;
  const bool is_flat_image = y.size() == 1 && zoom_between(y, x) > 0;
  const bool is_image = y.size() >= 2 && y.back() > 1 && y.end()[-2] > 1;
  return is_image || is_flat_image ? Names{samples_field, targets_field} : Names{samples_field};
}

// Axes are never reordered, so a flip of 32x32x3 would swap the colours.
void check_is_image(const Field& field) {
  const Shape& shape = field.shape;
  const bool has_channels_last =
      shape.size() >= 3 && shape[0] > 4 &&
      (shape.back() <= 4 || (shape.size() == 3 && shape[0] == shape[1] && shape[1] != shape[2]));
  if (shape.size() < 2 || shape.size() > 4 || has_channels_last) {
    refuse(
        "--augment and --crop-size need an image of height x width, with any channels first, but "
        "{} has the shape {}; export the model with such images, or leave the options out",
        excerpt(field.name), shape_text(shape));
  }
}

void check_stated_fields(const Names& stated, const DataRequest& request) {
  Names known;
  for (const Field& field : request.fields) {
    known.push_back(field.name);
  }
  if (stated.empty()) {
    refuse(
        "--augment, --crop-size, --mean and --std need --augment-fields: first the image, and "
        "then any fields that move with its pixels. The model takes {}",
        name_list(known));
  }
  std::set<std::string> seen;
  for (const std::string& name : stated) {
    const Field* field = find_field(request.fields, name);
    if (field == nullptr || !seen.insert(name).second) {
      refuse("--augment-fields has {}, but must name each field once at most; the model takes {}",
             excerpt(name), name_list(known));
    }
    if (field->role == Role::input && find_field(request.fields, stated[0])->role != Role::input) {
      refuse("--augment-fields begins with {}, which a prediction does not read; put {} first",
             excerpt(stated[0]), excerpt(name));
    }
  }
}

// Leaves all pixels where they are.
Geometry still_geometry() {
  return {{}, DataRequest()};
}

void check_can_follow(const Field& field, const Geometry& geometry, const Names& augmented) {
  const Shape& image = geometry.shape();
  const Shape& shape = field.shape;
  if (shape.size() < 2 || zoom_between(shape, image) == 0) {
    Names others = augmented;
    std::erase(others, field.name);
    refuse(
        "{} of shape {} cannot move with the pixels of {}: its last two axes must be {}x{}, or a "
        "multiple. To leave it as it is, give --augment-fields {}",
        excerpt(field.name), shape_text(shape), excerpt(augmented[0]), image.end()[-2],
        image.back(), join(others, ","));
  }
}

int64_t padding_label(const Field& wanted, const DataRequest& request) {
  const int64_t label = request.recipe.reading.void_label;
  if (label == no_void_label) {
    refuse(
        "--augment pad-crop adds pixels that have no label in {}; give --void-label the label that "
        "the model's loss ignores, such as -100",
        excerpt(wanted.name));
  }
  const auto [lowest, highest] = integer_limits(wanted.stored_dtype.value());
  if (label < lowest || label > highest) {
    refuse("--void-label is {}, but the model was exported with {} for {}; give one that fits",
           label, dtype_name(*wanted.stored_dtype), excerpt(wanted.name));
  }
  return label;
}

}  // namespace

Names augmented_fields(const DataRequest& request) {
  const DataRecipe& recipe = request.recipe;
  const bool is_implied = recipe.augment_fields.empty() && has_plain_fields(request);
  if (recipe.fixed_targets && !is_implied) {
    refuse("--fixed-targets has no meaning here: only the fields of --augment-fields move");
  }
  if (!recipe.transforms()) {
    if (!recipe.augment_fields.empty()) {
      refuse("--augment-fields needs --augment, --crop-size, --mean or --std; add one, or drop it");
    }
    return {};
  }
  Names names = is_implied ? plain_augmented_fields(request) : recipe.augment_fields;
  check_stated_fields(names, request);
  return names;
}

FieldTransforms::FieldTransforms(const Schema& fields, const Names& augmented,
                                 const DataRequest& request)
    : image_(augmented.empty() ? "" : augmented[0]),
      normalizes_(request.recipe.normalizes()),
      geometry_(still_geometry()) {
  // A prediction may read none of the augmented fields.
  if (const Field* image = find_field(fields, image_);
      image != nullptr && needs_image(request.recipe)) {
    check_is_image(*image);
    geometry_ = Geometry(with_channels(image->shape), request);
  }
  for (size_t i = 0; i < fields.size(); ++i) {
    add(fields[i], request.fields[i], augmented, request);
  }
}

void FieldTransforms::add(const Field& stored, const Field& wanted, const Names& augmented,
                          const DataRequest& request) {
  const bool is_image = stored.name == image_;
  const bool moves = geometry_.moves_pixels() && std::ranges::count(augmented, stored.name) > 0;
  if (moves) {
    check_can_follow(stored, geometry_, augmented);
  }
  if (is_image && normalizes_ && !is_float(stored.dtype)) {
    refuse(
        "--mean and --std need floats, but the model was exported with {} for {}; leave them out",
        dtype_name(wanted.stored_dtype.value()), excerpt(stored.name));
  }
  // What Transform is handed: integers have the model's type by then.
  Field source = stored;
  source.stored_dtype = is_float(stored.dtype) ? stored.stored_dtype : stored.dtype;
  Field planes = source;
  planes.shape = needs_image(request.recipe) ? with_channels(stored.shape) : stored.shape;
  const Transform& transform =
      transforms_.emplace_back(source,
                               is_image ? normalizing_scaler(planes, request.recipe)
                                        : Scaler(source.stored_dtype.value(), stored.divisor),
                               moves ? geometry_ : still_geometry(), request);
  if (transform.output_shape() != wanted.shape) {
    refuse(
        "--crop-size gives {} the shape {}, but the model was exported for {}; change the option, "
        "or call lockstep.export(model, batch, path) with a batch of that shape",
        excerpt(stored.name), shape_text(transform.output_shape()), shape_text(wanted.shape));
  }
  Field& field = schema_.emplace_back(stored);
  field.shape = wanted.shape;
  if (moves) {
    field.image_size = {stored.shape.end()[-2], stored.shape.back()};
  }
  if (moves && geometry_.pads() && !is_image && is_integer(field.dtype)) {
    field.void_label = padding_label(wanted, request);
  }
}

std::vector<Crop> FieldTransforms::choose_crops(const GrainSpan& span) const {
  std::vector<Crop> crops(span.samples);
  for (int64_t i = 0; i < span.samples && geometry_.moves_pixels(); ++i) {
    crops[i] = geometry_.choose(span.step, span.position + i);
  }
  return crops;
}

std::vector<std::byte> FieldTransforms::floats(size_t field, std::vector<std::byte> rows,
                                               std::span<const Crop> crops) const {
  const Transform& transform = transforms_[field];
  const bool is_normalized = normalizes_ && schema_[field].name == image_;
  if (schema_[field].stored_dtype == DType::f32 && !is_normalized && !transform.follows_crop()) {
    return rows;
  }
  std::vector<std::byte> out;
  out.reserve(crops.size() * element_count(transform.output_shape()) * sizeof(float));
  for (size_t i = 0; i < crops.size(); ++i) {
    transform.append(&rows[i * (rows.size() / crops.size())], crops[i], out);
  }
  return out;
}

std::vector<std::byte> FieldTransforms::bytes(size_t field, std::vector<std::byte> rows,
                                              std::span<const Crop> crops) const {
  const Transform& transform = transforms_[field];
  if (!transform.follows_crop()) {
    return rows;
  }
  std::vector<std::byte> out;
  out.reserve(crops.size() * element_count(transform.output_shape()));
  for (size_t i = 0; i < crops.size(); ++i) {
    transform.append_unscaled(&rows[i * (rows.size() / crops.size())], crops[i], out);
  }
  return out;
}

// Transform moves int32, so it is given the pixels' indices, which then gather values of any type.
std::vector<std::byte> FieldTransforms::integers(size_t field, std::vector<std::byte> rows,
                                                 std::span<const Crop> crops) const {
  const Transform& transform = transforms_[field];
  const DType dtype = schema_[field].dtype;
  if (!transform.follows_crop() || crops.empty()) {
    return rows;
  }
  if (dtype == DType::u8 && schema_[field].name == image_) {
    return bytes(field, std::move(rows), crops);
  }
  std::vector<int64_t> values(rows.size() / byte_size(dtype));
  decode(dtype, rows.data(), std::span(values));
  std::vector<int32_t> indices(values.size() / crops.size());
  std::iota(indices.begin(), indices.end(), 0);
  const int64_t padding = schema_[field].void_label.value_or(0);
  std::vector<int64_t> moved;
  moved.reserve(crops.size() * element_count(transform.output_shape()));
  for (size_t i = 0; i < crops.size(); ++i) {
    Tensor sources = {DType::i32, transform.output_shape()};
    transform.append_integers(indices, crops[i], -1, sources.bytes);
    for (const int32_t index : sources.as<int32_t>()) {
      moved.push_back(index < 0 ? padding : values[i * indices.size() + index]);
    }
  }
  return integers_as(dtype, moved);
}

}  // namespace lockstep::data
