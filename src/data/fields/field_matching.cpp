#include "data/fields/field_matching.hpp"

#include <algorithm>
#include <cstring>

#include "data/axes.hpp"
#include "data/fields/field_datasets.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

const char* divisor_option(Role role) {
  return role == Role::input ? "--divide-by" : "--divide-targets-by";
}

double stated_divisor(Role role, const DataRequest& request) {
  const ReadingOptions& options = request.recipe.reading;
  return role == Role::input ? options.divisor : options.target_divisor;
}

// Only a model of x and y, in its run's first job, can take the built-in models' rules instead.
std::string advice_to_read_as_arrays(const DataRequest& request) {
  return has_plain_fields(request) && request.schema.empty()
             ? ". To read the file as the built-in models do, give it as FILE:x"
             : "";
}

// Axes of size 1 order nothing, so they may differ.
Shape shape_before_crop(const Field& wanted, const Shape& stored, bool is_cropped,
                        const std::string& place, const DataRequest& request) {
  Shape shape = wanted.shape;
  if (is_cropped && shape.size() >= 2 && stored.size() >= 2) {
    std::copy(stored.end() - 2, stored.end(), shape.end() - 2);
  }
  if (!equal_when_squeezed(stored, shape)) {
    const bool may_be_sequence = stored.size() == shape.size() && shape.size() <= 2 &&
                                 std::equal(shape.begin() + 1, shape.end(), stored.begin() + 1);
    const std::string fix =
        may_be_sequence ? fmt::format("pad sequences with lockstep.pack(..., length={{{}: {}}})",
                                      excerpt(wanted.name), shape[0])
                        : "store the samples in the example's shape";
    refuse(
        "{} has samples of shape {}, but the model was exported for {}; call "
        "lockstep.export(model, batch, path) with a batch from this data, or {}{}",
        place, shape_text(stored), shape_text(wanted.shape), fix,
        advice_to_read_as_arrays(request));
  }
  return shape;
}

// Bytes may be pixels or counts, and only the user knows on which scale the example had them.
double divisor_of(const Field& wanted, DType stored, const std::string& place,
                  const DataRequest& request) {
  const std::string example = dtype_name(wanted.stored_dtype.value());
  if (!is_float(wanted.dtype) && is_float(stored)) {
    refuse(
        "{} holds {}, but the model was exported with {} for {}; store it as {}, or export the "
        "model with a batch from this data{}",
        place, dtype_name(stored), example, excerpt(wanted.name), example,
        advice_to_read_as_arrays(request));
  }
  if (!is_float(wanted.dtype) || !is_integer(stored)) {
    return 1;
  }
  if (request.recipe.is_synthetic()) {
    return 255;
  }
  if (stated_divisor(wanted.role, request) == 0) {
    refuse(
        "{0} holds {1}, but the model was exported with {2} for {3}; give {4} 255 for pixels or "
        "{4} 1 for plain numbers, or store it as {2} on the scale that the model takes{5}",
        place, dtype_name(stored), example, excerpt(wanted.name), divisor_option(wanted.role),
        advice_to_read_as_arrays(request));
  }
  return stated_divisor(wanted.role, request);
}

// A divisor is for one field: an image and its mask may both be bytes, on different scales.
void check_divided_fields(const Schema& fields, Role role, const DataRequest& request) {
  const double divisor = stated_divisor(role, request);
  Names divided;
  for (const Field& field : fields) {
    if (field.role == role && is_float(field.dtype) && is_integer(field.stored_dtype.value())) {
      divided.push_back(field.name);
    }
  }
  if (divided.size() > 1 && divisor != 1) {
    refuse(
        "{} {} could be meant for any of {}, which {} stores as integers; store all but one as "
        "floats, or export the model with integers and divide them in its forward()",
        divisor_option(role), divisor, name_list(divided), request.recipe.path);
  }
  // Later data may be a copy in floats, for which the run's option is not needed.
  const bool is_first_data = request.schema.empty() || request.is_from_other_run;
  if (divided.empty() && divisor > 0 && is_first_data && request.is_for_training()) {
    refuse(
        "{} is for {} that is stored as integers but was exported as floats, and {} has none; "
        "leave it out",
        divisor_option(role), role == Role::input ? "an input" : "a target", request.recipe.path);
  }
}

template <class Integer>
void store_integers(std::span<const int64_t> values, std::byte* out) {
  for (size_t i = 0; i < values.size(); ++i) {
    const auto value = static_cast<Integer>(values[i]);
    std::memcpy(out + i * sizeof(value), &value, sizeof(value));
  }
}

}  // namespace

Schema match_fields(const FieldSource& source, const Names& augmented, const DataRequest& request) {
  Schema fields = fields_to_read(request);
  for (size_t i = 0; i < fields.size(); ++i) {
    Field& field = fields[i];
    const bool is_cropped =
        !request.recipe.crop_size.empty() && std::ranges::count(augmented, field.name) > 0;
    field.shape = shape_before_crop(field, source.shape(i), is_cropped, source.place(i), request);
    field.divisor = divisor_of(field, source.dtype(i), source.place(i), request);
    field.stored_dtype = source.dtype(i);
    field.array = field.name;
  }
  if (!request.recipe.is_synthetic()) {
    check_divided_fields(fields, Role::input, request);
    check_divided_fields(fields, Role::target, request);
  }
  return fields;
}

std::pair<int64_t, int64_t> integer_limits(DType dtype) {
  if (dtype == DType::boolean) {
    return {0, 1};
  }
  const bool is_signed = dtype >= DType::i8;
  const int64_t bits = std::min<int64_t>(8 * byte_size(dtype) - (is_signed ? 1 : 0), 63);
  const int64_t highest = INT64_MAX >> (63 - bits);
  return {is_signed ? -highest - 1 : 0, highest};
}

std::vector<std::byte> integers_as(DType dtype, std::span<const int64_t> values) {
  std::vector<std::byte> bytes(values.size() * byte_size(dtype));
  if (dtype == DType::i64) {
    store_integers<int64_t>(values, bytes.data());
  } else if (dtype == DType::i32) {
    store_integers<int32_t>(values, bytes.data());
  } else {
    store_integers<uint8_t>(values, bytes.data());
  }
  return bytes;
}

std::vector<std::byte> read_integer_field(const FieldSource& source, size_t index,
                                          const Field& wanted, std::span<const int64_t> rows) {
  const DType stored = source.dtype(index);
  const DType example = wanted.stored_dtype.value();
  std::vector<std::byte> bytes = source.read(index, rows);
  if (stored == example && stored == wanted.dtype && stored != DType::boolean) {
    return bytes;
  }
  std::vector<int64_t> values(bytes.size() / byte_size(stored));
  decode(stored, bytes.data(), std::span(values));
  const std::pair<int64_t, int64_t> limits = integer_limits(example);
  // A uint64 past int64's range has become negative.
  const int64_t lowest = stored == DType::u64 ? 0 : limits.first;
  const auto bad = std::ranges::find_if(
      values, [&](int64_t value) { return value < lowest || value > limits.second; });
  if (bad != values.end()) {
    const size_t row = (bad - values.begin()) / (values.size() / rows.size());
    refuse(
        "{} holds {}, but the model was exported with {} for {}; correct the value, or export the "
        "model with a type that holds it",
        source.place(index, rows[row]),
        stored == DType::u64 ? std::to_string(static_cast<uint64_t>(*bad)) : std::to_string(*bad),
        dtype_name(example), excerpt(wanted.name));
  }
  return integers_as(wanted.dtype, values);
}

}  // namespace lockstep::data
