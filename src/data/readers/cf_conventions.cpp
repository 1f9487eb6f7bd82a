#include "data/readers/cf_conventions.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <optional>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/decode.hpp"

namespace lockstep::data {
namespace {

// NC_FILL_SHORT and the like. Bytes have none, as all of their 256 values may be data.
const std::map<DType, double> default_fills = {{DType::i16, -32767},
                                               {DType::u16, 65535},
                                               {DType::i32, -2147483647},
                                               {DType::u32, 4294967295},
                                               {DType::i64, -0x1p63},
                                               {DType::u64, 0x1p64},
                                               {DType::f32, 9.969209968386869e36},
                                               {DType::f64, 9.969209968386869e36}};
const std::map<DType, DType> unsigned_dtypes = {{DType::i8, DType::u8},
                                                {DType::i16, DType::u16},
                                                {DType::i32, DType::u32},
                                                {DType::i64, DType::u64}};

struct CfRules {
  DType stored = DType::f32;  // after _Unsigned
  double scale = 1;
  double offset = 0;
  DType unpacked = DType::f64;
  std::vector<std::pair<double, const char*>> gaps;  // each with the attribute that names it
  double low = -HUGE_VAL;                            // of valid values
  double high = HUGE_VAL;
  bool range_is_unpacked = false;
  std::optional<double> void_label;  // a gap that the loss ignores
  bool is_target = false;
  bool gaps_become_nan = false;  // in floats; else a gap is refused

  bool scales() const { return scale != 1 || offset != 0; }
};

// Empty if the attribute is absent. `count` is 0 where any number of values will do.
std::vector<double> attribute_numbers(const CfAttributes& attributes, const std::string& name,
                                      size_t count, const std::string& place) {
  const auto found = attributes.find(name);
  if (found == attributes.end()) {
    return {};
  }
  std::vector<double> numbers = found->second.numbers;
  // Some writers store a number as text.
  const std::string_view text = trimmed(found->second.text);
  double parsed = 0;
  if (!text.empty() &&
      std::from_chars(text.data(), text.data() + text.size(), parsed).ptr == text.end()) {
    numbers = {parsed};
  }
  if (count > 0 && numbers.size() != count) {
    refuse("the attribute {} of {} must be {}; correct it", name, place,
           counted(static_cast<int64_t>(count), "number"));
  }
  return numbers;
}

CfRules cf_rules(const ArrayHeader& header, const CfAttributes& attributes, bool is_netcdf) {
  CfRules rules = {.stored = header.dtype};
  if (attributes.contains("_Unsigned") && lower_case(attributes.at("_Unsigned").text) == "true" &&
      unsigned_dtypes.contains(header.dtype)) {
    rules.stored = unsigned_dtypes.at(header.dtype);
  }
  const auto numbers = [&](const char* name, size_t count) {
    return attribute_numbers(attributes, name, count, header.place);
  };
  // An attribute's numbers as the array's own type would hold them.
  const auto as_stored = [&](const char* name, size_t count) {
    std::vector<double> values = numbers(name, count);
    for (double& value : values) {
      if (rules.stored != header.dtype && value < 0 && is_integer(attributes.at(name).dtype)) {
        value += std::ldexp(1.0, static_cast<int>(8 * byte_size(header.dtype)));
      }
      value = rules.stored == DType::f32 ? static_cast<float>(value) : value;
    }
    return values;
  };

  // The values are unpacked in the type of the two attributes, unless that would round them first.
  bool is_single = byte_size(header.dtype) <= 2 || header.dtype == DType::f32;
  for (const auto& [name, member] :
       {std::pair("scale_factor", &rules.scale), std::pair("add_offset", &rules.offset)}) {
    for (const double value : numbers(name, 1)) {
      *member = value;
      is_single = is_single && attributes.at(name).dtype == DType::f32;
    }
  }
  rules.unpacked = is_single ? DType::f32 : DType::f64;

  for (const char* name : {"_FillValue", "missing_value"}) {
    for (const double value : as_stored(name, 0)) {
      rules.gaps.emplace_back(value, name);
    }
  }
  if (is_netcdf && !attributes.contains("_FillValue") && rules.stored == header.dtype &&
      default_fills.contains(header.dtype)) {
    rules.gaps.emplace_back(default_fills.at(header.dtype), "netCDF's default, never written");
  }
  for (const std::string_view name : {"valid_min", "valid_max", "valid_range"}) {
    const std::vector<double> ends =
        as_stored(std::string(name).c_str(), name == "valid_range" ? 2 : 1);
    if (!ends.empty()) {
      rules.low = name == "valid_max" ? rules.low : ends.front();
      rules.high = name == "valid_min" ? rules.high : ends.back();
      // A range of floats for packed integers can only be meant for the unpacked values.
      rules.range_is_unpacked =
          is_integer(header.dtype) && is_float(attributes.at(std::string(name)).dtype);
    }
  }
  return rules;
}

ArrayHeader unpacked_header(ArrayHeader header, const CfRules& rules) {
  header.dtype = rules.scales() ? rules.unpacked : rules.stored;
  header.big_endian = false;
  return header;
}

class CfArray final : public Array {
 public:
  CfArray(ArrayPointer stored, CfRules rules)
      : Array(unpacked_header(stored->header, rules)),
        stored_(std::move(stored)),
        rules_(std::move(rules)) {}

  void read(int axis, int64_t first, int64_t count, std::byte* out) const override {
    const int64_t size = element_count(header.shape) / header.shape[axis] * count;
    const int64_t item_bytes = byte_size(rules_.stored);
    std::vector<std::byte> packed(rules_.scales() ? size * item_bytes : 0);
    std::byte* stored = rules_.scales() ? packed.data() : out;
    stored_->read(axis, first, count, stored);
    if (stored_->header.big_endian) {
      swap_bytes(std::span(stored, size * item_bytes), item_bytes);
    }
    constexpr int64_t batch = 1024;
    double buffer[batch];
    for (int64_t start = 0; start < size; start += batch) {
      const std::span values(buffer, std::min(batch, size - start));
      decode(rules_.stored, stored + start * item_bytes, std::span<double>(values));
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        const double value = unpack(values[i]);
        if (is_gap(values[i], value)) {
          if (!rules_.gaps_become_nan || !is_float(header.dtype)) {
            refuse_gap(values[i], index_text(axis, first, count, start + i));
          }
          const int64_t size_of_float = byte_size(header.dtype);
          std::memset(out + (start + i) * size_of_float, 0xFF, size_of_float);  // NaN at any width
        } else if (rules_.scales()) {
          store(value, out, start + i);
        }
      }
    }
  }

  void prefetch(int64_t index) const override { stored_->prefetch(index); }
  int64_t slab(int axis) const override { return stored_->slab(axis); }

 private:
  double unpack(double value) const {
    if (rules_.scales() && rules_.unpacked == DType::f32) {
      return static_cast<float>(value) * static_cast<float>(rules_.scale) +
             static_cast<float>(rules_.offset);
    }
    return value * rules_.scale + rules_.offset;
  }

  void store(double value, std::byte* out, int64_t index) const {
    if (rules_.unpacked == DType::f32) {
      const auto single = static_cast<float>(value);
      std::memcpy(out + index * sizeof(single), &single, sizeof(single));
    } else {
      std::memcpy(out + index * sizeof(value), &value, sizeof(value));
    }
  }

  // The attribute that makes this value a gap, or null.
  const char* fill_attribute(double stored) const {
    for (const auto& [fill, attribute] : rules_.gaps) {
      if (stored == fill || (std::isnan(stored) && std::isnan(fill))) {
        return attribute;
      }
    }
    return nullptr;
  }

  bool is_gap(double stored, double unpacked) const {
    const double ranged = rules_.range_is_unpacked ? unpacked : stored;
    return (fill_attribute(stored) != nullptr || ranged < rules_.low || ranged > rules_.high) &&
           rules_.void_label != stored;
  }

  // "3, 0, 2", for the value at `position` of what read() was asked for.
  std::string index_text(int axis, int64_t first, int64_t count, int64_t position) const {
    Names index(header.shape.size());
    for (int at = static_cast<int>(index.size()) - 1; at >= 0; --at) {
      const int64_t extent = at == axis ? count : header.shape[at];
      index[at] = std::to_string(position % extent + (at == axis ? first : 0));
      position /= extent;
    }
    return join(index, ", ");
  }

  [[noreturn]] void refuse_gap(double stored, const std::string& index) const {
    const char* attribute = fill_attribute(stored);
    const bool may_be_label = rules_.is_target && is_integer(header.dtype);
    refuse("{}[{}] is missing: it holds {}; fill the gaps or drop those samples{}", header.place,
           index,
           attribute != nullptr ? fmt::format("the fill value {} ({})", stored, attribute)
                                : fmt::format("{}, outside the valid range {} to {}", stored,
                                              rules_.low, rules_.high),
           may_be_label ? fmt::format(", or give --void-label {}", stored) : "");
  }

  ArrayPointer stored_;
  CfRules rules_;
};

}  // namespace

ArrayPointer apply_cf_conventions(ArrayPointer stored, const CfAttributes& attributes,
                                  bool is_netcdf, Role role, const DataRequest& request,
                                  Names& notes) {
  if (attributes.empty() && !is_netcdf) {
    return stored;
  }
  CfRules rules = cf_rules(stored->header, attributes, is_netcdf);
  const char* subject = role == Role::target ? "targets" : "inputs";
  // A model of checkpoint format 1 or 2 learned from the stored numbers.
  if (is_migrated(request.schema)) {
    if (rules.scales()) {
      notes.push_back(fmt::format("{} not unpacked, as when this model was trained", subject));
    }
    return stored;
  }
  if (rules.scales()) {
    notes.push_back(fmt::format("{} unpacked with scale_factor {:.6g} and add_offset {:.6g}",
                                subject, rules.scale, rules.offset));
  }
  // A captured model has its own loss, which may mask any of its fields.
  rules.gaps_become_nan = request.samples == SampleKind::fields;
  rules.is_target = rules.gaps_become_nan ? is_integer(rules.stored) : role == Role::target;
  const int64_t void_label = request.recipe.reading.void_label;
  if (rules.is_target && !rules.scales() && void_label != no_void_label) {
    rules.void_label = static_cast<double>(void_label);
  }
  return std::make_shared<CfArray>(std::move(stored), std::move(rules));
}

}  // namespace lockstep::data
