#include "data/fields/field_scan.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "data/fields/field_matching.hpp"
#include "data/transform.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

// The finite values among those that were scanned.
struct FiniteRange {
  double low = HUGE_VAL;
  double high = -HUGE_VAL;
  bool has_nan = false;
  bool has_infinity = false;

  bool is_empty() const { return low > high; }

  template <class Number>
  void add(const std::vector<Number>& values) {
    for (const Number number : values) {
      const auto value = static_cast<double>(number);
      if (std::isfinite(value)) {
        low = std::min(low, value);
        high = std::max(high, value);
      } else {
        (std::isnan(value) ? has_nan : has_infinity) = true;
      }
    }
  }

  std::string text() const {
    return fmt::format("{}{}{}", is_empty() ? "" : fmt::format(", {:.6g} to {:.6g}", low, high),
                       has_nan ? ", with NaN" : "", has_infinity ? ", with infinities" : "");
  }
};

void scan_rows(const FieldSource& source, size_t index, const Field& field, const Field& wanted,
               std::span<const int64_t> rows, FiniteRange& range, Hasher& hasher) {
  const size_t count = rows.size() * element_count(field.shape);
  if (is_float(field.dtype)) {
    std::vector<float> values(count);
    Scaler(source.dtype(index), field.divisor).convert(0, source.read(index, rows).data(), values);
    // A NaN has many bit patterns, which a conversion of the file need not keep.
    std::ranges::replace_if(
        values, [](float value) { return std::isnan(value); }, NAN);
    hasher.add_bytes(std::as_bytes(std::span(values)));
    range.add(values);
  } else {
    const std::vector<std::byte> bytes = read_integer_field(source, index, wanted, rows);
    std::vector<int64_t> values(count);
    decode(field.dtype, bytes.data(), std::span(values));
    hasher.add_bytes(bytes);
    range.add(values);
  }
}

// The run's divisor was for its own stored type. Floats are never divided, and wider integers may
// have another full scale.
void check_scale_of_other_type(const Field& field, const std::string& place,
                               const DataRequest& request) {
  const Field* trained = find_field(request.schema, field.name);
  if (trained == nullptr || request.is_from_other_run || trained->divisor <= 1 ||
      field.stored_dtype == trained->stored_dtype) {
    return;
  }
  // Halfway between the divided and the undivided values, by ratio.
  const double limit = std::max(-trained->low, trained->high) * std::sqrt(trained->divisor);
  if (limit > 0 && std::max(-field.low, field.high) > limit) {
    refuse(
        "{} would give the model {:.4g} to {:.4g}, but it was trained on {} values that were "
        "divided by {}, from {:.4g} to {:.4g}; store these on the same scale",
        place, field.low, field.high, dtype_name(trained->stored_dtype.value_or(DType::u8)),
        trained->divisor, trained->low, trained->high);
  }
}

Scan scan_each_field(const FieldSource& source, Schema fields, const DataRequest& request) {
  const FileContents& first = source.first_file();
  Scan result = {.schema = std::move(fields)};
  Hasher hasher;
  hasher.add_number(source.samples());
  hasher.add_text(first.synthetic_key);
  Names findings;
  for (size_t index = 0; index < result.schema.size(); ++index) {
    Field& field = result.schema[index];
    hasher.add_text(field.name);
    hasher.add_text(shape_text(field.shape));
    FiniteRange range;
    if (first.synthetic_key.empty()) {
      const auto visit = [&](int64_t row, int64_t count) {
        std::vector<int64_t> rows(count);
        std::iota(rows.begin(), rows.end(), row);
        scan_rows(source, index, field, request.fields[index], rows, range, hasher);
      };
      const int64_t covered =
          visit_covered_rows(source.samples(), element_count(field.shape), visit);
      result.covers_all = result.covers_all && covered == source.samples();
    } else {
      range = {0, 1};
    }
    if (!range.is_empty()) {
      field.low = range.low;
      field.high = range.high;
    }
    check_scale_of_other_type(field, source.place(index), request);
    findings.push_back(fmt::format(
        "{} ({} {}{}{})", field.name, shape_text(field.shape), dtype_name(source.dtype(index)),
        field.divisor != 1 ? fmt::format(" divided by {}", field.divisor) : "", range.text()));
  }
  if (!result.covers_all) {
    findings.emplace_back("checked in part");
  }
  findings.insert(findings.end(), first.notes.begin(), first.notes.end());
  result.summary = fmt::format("{}: {} of {}", source.format(), counted(source.samples(), "sample"),
                               join(findings, ", "));
  result.fingerprint = hasher.hex();
  return result;
}

}  // namespace

Scan scan_fields(const FieldSource& source, const Schema& fields, const DataRequest& request) {
  return scan_once(source.files(), request, fields,
                   [&] { return scan_each_field(source, fields, request); });
}

}  // namespace lockstep::data
