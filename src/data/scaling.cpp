// What stored numbers mean. Bytes may be pixels, counts, flags or labels, and no format says which.

#include <algorithm>

#include "data/scan.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

constexpr double full_byte = 255;

bool is_bytes(const Field& field) {
  return field.stored_dtype == DType::u8;
}

[[noreturn]] void refuse_scale(const Field& field, const StoredRange& range,
                               const std::string& place, const std::string& doubt) {
  const std::string option = field.role == Role::target ? "--divide-targets-by" : "--divide-by";
  const bool has_option = field.name == samples_field || field.role == Role::target;
  refuse("{} holds {} values from {:.4g} to {:.4g}, {}; {}", place,
         dtype_name(field.stored_dtype.value()), range.low, range.high, doubt,
         has_option ? fmt::format("give {0} 255 for pixels, or {0} 1 for plain numbers", option)
                    : "save the array as float32, on the scale that the model takes");
}

// For a new run. Real pictures reach the upper half of a byte, and flags stop at 1.
double divisor_from_data(const Field& field, const StoredRange& range, const Field& samples,
                         const DataRequest& request, const std::string& place) {
  if (field.divisor > 0) {
    return field.divisor;
  }
  if (!is_bytes(field) || range.high <= 1) {
    return 1;
  }
  if (field.role == Role::target) {
    const bool is_image =
        field.shape.size() >= 2 || (element_count(field.shape) == element_count(samples.shape) &&
                                    element_count(field.shape) > 1 && samples.divisor == full_byte);
    // An age or a count is no pixel. Binary cross-entropy takes a mask of 0 and 255 as 0 and 1.
    if (!is_image) {
      return request.binary_targets && range.high == full_byte ? full_byte : 1;
    }
  }
  if (range.high < 128) {
    refuse_scale(field, range, place, "which could be dark pixels or small numbers");
  }
  return full_byte;
}

// For data that a trained model reads: its values must come out on the scale of the training data.
double divisor_like(const Field& trained, const Field& field, const StoredRange& range,
                    const std::string& place) {
  const double own = field.divisor > 0 ? field.divisor : is_bytes(field) ? full_byte : 1;
  if (!trained.stored_dtype) {
    return field.role == Role::input ? own : 1;  // the rule of checkpoint formats 1 and 2
  }
  const bool is_fraction = range.low >= 0 && range.high <= 1;
  const bool were_fractions = trained.low >= 0 && trained.high <= 1;
  const double trained_high = trained.high * trained.divisor;
  const std::string doubt =
      fmt::format("but the model was trained on {} values from {:.4g} to {:.4g}",
                  dtype_name(*trained.stored_dtype), trained.low * trained.divisor, trained_high);
  // Raw pixels for a model that learned fractions, and the reverse.
  const bool is_raw = were_fractions && range.high >= 128;
  const bool is_scaled = trained.high >= 128 && field.shape.size() > 1 && is_fraction &&
                         range.high > 0 && is_float(field.stored_dtype.value());
  if (trained.divisor == 1 && own == 1 && (is_raw || is_scaled) &&
      (field.role == Role::input || field.shape.size() > 1)) {
    refuse_scale(field, range, place, doubt);
  }
  if (field.stored_dtype == trained.stored_dtype) {
    // Masks and binary images are saved as 0 and 1 as often as 0 and 255.
    const bool is_other_convention =
        trained.divisor == 1 ? were_fractions && range.high == full_byte
                             : range.high == 1 && field.divisor == 0 && trained_high > 1.5;
    if (is_bytes(field) && is_other_convention) {
      refuse_scale(field, range, place, doubt);
    }
    return trained.divisor;
  }
  if (own > 1) {
    if (!is_float(*trained.stored_dtype) && trained.divisor == 1) {
      return 1;
    }
    if (were_fractions) {
      return range.high <= 1 && field.divisor == 0 ? 1 : own;
    }
    // Labels or counts that fit a byte in one file and not in another.
    if (field.shape.size() < 2 && range.high <= trained.high) {
      return 1;
    }
    refuse_scale(field, range, place, doubt);
  }
  if (trained.divisor == 1 || is_fraction) {
    return 1;
  }
  if (is_float(field.stored_dtype.value()) || range.low < 0 || range.high > trained.divisor) {
    refuse_scale(field, range, place, doubt);
  }
  return trained.divisor;
}

// The run's own --divide-by was for its integers, and not for a copy that is divided already.
bool is_divided_copy(const Field& field, const StoredRange& range, const Field* trained,
                     double stated) {
  return trained != nullptr && stated == trained->divisor && field.columns.empty() &&
         is_integer(trained->stored_dtype.value_or(DType::f32)) &&
         is_float(field.stored_dtype.value()) && range.low >= 0 && range.high <= 1;
}

}  // namespace

void choose_divisor(Field& field, const StoredRange& range, const Field& samples,
                    const DataRequest& request, const std::string& place) {
  const ReadingOptions& options = request.recipe.reading;
  const double stated = field.role == Role::target    ? options.target_divisor
                        : field.name == samples_field ? options.divisor
                                                      : 0;
  const Field* trained = find_field(request.schema, field.name);
  if (is_integer(field.dtype)) {
    if (stated != 0 && stated != 1) {
      refuse(
          "the model takes {} as whole numbers, which cannot be divided; leave out --divide-{}by",
          place, field.role == Role::target ? "targets-" : "");
    }
    field.divisor = 1;
  } else if (stated > 0) {
    field.divisor = is_divided_copy(field, range, trained, stated) ? 1 : stated;
  } else if (request.use != DataUse::packing) {
    field.divisor = trained != nullptr ? divisor_like(*trained, field, range, place)
                                       : divisor_from_data(field, range, samples, request, place);
  }
  const double divisor = field.divisor > 0 ? field.divisor : 1;
  field.low = static_cast<float>(range.low) / static_cast<float>(divisor);
  field.high = static_cast<float>(range.high) / static_cast<float>(divisor);
}

// A byte cannot be negative, so masks mark the pixels that have no class with 255.
void choose_void_label(Field& field, const StoredRange& range, const DataRequest& request,
                       const std::string& place) {
  const Field* trained = find_field(request.schema, field.name);
  const bool stands_apart = range.high == full_byte && range.second_highest != full_byte - 1;
  if (!field.void_label && trained != nullptr) {
    field.void_label = trained->void_label;
  }
  if (!field.void_label && stands_apart && (trained == nullptr || trained->high < full_byte)) {
    if (trained == nullptr && range.second_highest <= 0) {
      refuse(
          "{} holds only the labels 0 and 255, so 255 could be the second class or void; save the "
          "second class as 1, or give --loss binary-cross-entropy, or else --void-label 255",
          place);
    }
    field.void_label = 255;
  }
  const bool highest_is_void = field.void_label == static_cast<int64_t>(range.high);
  const bool all_are_void = highest_is_void && range.low == range.high;
  const auto offset = static_cast<double>(field.label_offset);
  field.divisor = 1;
  field.low = 0;
  field.high = all_are_void ? 0 : (highest_is_void ? range.second_highest : range.high) - offset;
}

}  // namespace lockstep::data
