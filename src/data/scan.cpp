#include "data/scan.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "data/transform.hpp"
#include "lockstep/core/cast.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/once.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// The fingerprints stored in checkpoints depend on the first two constants.
constexpr int64_t covered_values = 1 << 26;
constexpr int64_t covered_runs = 64;
constexpr int64_t chunk_values = 1 << 16;

template <class Number>
struct Extremes {
  Number low = std::numeric_limits<Number>::max();
  Number high = std::numeric_limits<Number>::lowest();

  void add(std::span<const Number> values) {
    Number least = low;  // locals, so that the loop vectorises
    Number greatest = high;
    for (const Number value : values) {
      least = std::min(least, value);
      greatest = std::max(greatest, value);
    }
    low = least;
    high = greatest;
  }
};

// Calls visit(first, count) for chunks of the rows [first, end) that fit the CPU's cache.
template <class Visit>
void for_each_chunk(int64_t first, int64_t end, int64_t row_values, const Visit& visit) {
  const int64_t rows = ceil_div(chunk_values, row_values);
  for (; first < end; first += rows) {
    visit(first, std::min(rows, end - first));
  }
}

void check_finite(const Source& source, size_t field, int64_t first,
                  std::span<const float> values) {
  const auto is_bad = [](float value) { return !std::isfinite(value); };
  // Counting vectorises, and finding does not.
  if (std::ranges::count_if(values, is_bad) == 0) {
    return;
  }
  const int64_t at = std::ranges::find_if(values, is_bad) - values.begin();
  const int64_t width = source.info().values(field);
  const std::string place = source.place(field, first + at / width);
  if (source.info().fields[field].role == Role::target) {
    refuse("{}: the target is {}, but must be a finite number", place, values[at]);
  }
  refuse("{}: value {} is {} as float32; inputs must be finite, so replace it or drop the sample",
         place, at % width, values[at]);
}

// Reads the rows [first, end) of one field, checks them, and adds them to the range and the hash.
class FieldScanner {
 public:
  FieldScanner(const Source& source, size_t field, const DataRequest& request, Hasher& hasher)
      : source_(source),
        field_(field),
        dtype_(source.info().fields[field].stored_dtype.value()),
        // The hash takes input bytes as fractions, so that it equals that of a float32 copy.
        scaler_(dtype_, field == 0 && dtype_ == DType::u8 ? 255 : 1),
        takes_integers_(is_integer(source.info().fields[field].dtype) &&
                        !(field == 0 && request.recipe.normalizes())),
        is_target_(source.info().fields[field].role == Role::target),
        hasher_(hasher) {}

  void scan(int64_t first, int64_t end) {
    for_each_chunk(first, end, source_.info().values(field_),
                   [&](int64_t row, int64_t count) { scan_chunk(row, count); });
  }

  // Widens the range to all pixels of these masks, which rows show only in part.
  void scan_whole_masks() {
    for (int64_t row = 0; row < source_.info().samples; ++row) {
      stored_ = source_.read_whole_photo(field_, row);
      values_.resize(stored_.size() / byte_size(dtype_));
      scaler_.convert(0, stored_.data(), values_);
      if (dtype_ == DType::u8) {
        bytes_.add({reinterpret_cast<const uint8_t*>(stored_.data()), stored_.size()});
      }
      floats_.add(values_);
      std::vector<int32_t> labels(takes_integers_ ? values_.size() : 0);
      std::transform(values_.begin(), values_.begin() + std::ssize(labels), labels.begin(),
                     [](float value) { return cast_to<int32_t>(value); });
      add_labels(labels);
    }
  }

  StoredRange range() const {
    if (takes_integers_ && is_target_) {
      return {labels_.low * 1.0, labels_.high * 1.0,
              (labels_.low < labels_.high ? second_highest_ : labels_.high) * 1.0};
    }
    return dtype_ == DType::u8 ? StoredRange{bytes_.low * 1.0, bytes_.high * 1.0}
                               : StoredRange{floats_.low, floats_.high};
  }

 private:
  void scan_chunk(int64_t first, int64_t count) {
    stored_.resize(count * source_.info().bytes(field_));
    values_.resize(count * source_.info().values(field_));
    source_.read_stored(field_, first, count, stored_.data());
    scaler_.convert(0, stored_.data(), values_);
    hasher_.add_bytes(std::as_bytes(std::span(values_)));
    if (dtype_ == DType::u8) {
      bytes_.add({reinterpret_cast<const uint8_t*>(stored_.data()), stored_.size()});
    } else {
      check_finite(source_, field_, first, values_);
      floats_.add(values_);
    }
    if (takes_integers_ && is_target_) {
      add_labels(source_.read_integers(field_, first, count));
    } else if (takes_integers_ && dtype_ != DType::u8) {
      source_.read_integers(field_, first, count);  // for its checks
    }
  }

  void add_labels(std::span<const int32_t> labels) {
    const int32_t before = labels_.high;
    labels_.add(labels);
    second_highest_ = before < labels_.high ? before : second_highest_;
    for (const int32_t label : labels) {
      second_highest_ = std::max(second_highest_, label < labels_.high ? label : INT32_MIN);
    }
  }

  const Source& source_;
  size_t field_;
  DType dtype_;
  Scaler scaler_;
  bool takes_integers_;
  bool is_target_;
  Hasher& hasher_;
  std::vector<std::byte> stored_;
  std::vector<float> values_;
  Extremes<uint8_t> bytes_;
  Extremes<float> floats_;
  Extremes<int32_t> labels_;
  int32_t second_highest_ = INT32_MIN;
};

std::string range_text(const Field& field, const StoredRange& range) {
  return fmt::format("{:.4g} to {:.4g}{}", range.low, range.high,
                     field.divisor > 0 && field.divisor != 1
                         ? fmt::format(" (divided by {})", field.divisor)
                         : "");
}

// Each of the three functions below scans one field into `result`, and describes it.

std::string scan_input(const Source& source, size_t index, const DataRequest& request,
                       Hasher& hasher, Scan& result) {
  const int64_t samples = source.info().samples;
  FieldScanner scanner(source, index, request, hasher);
  const int64_t covered_rows =
      visit_covered_rows(samples, source.info().values(index),
                         [&](int64_t first, int64_t count) { scanner.scan(first, first + count); });
  Field& field = result.schema[index];
  choose_divisor(field, scanner.range(), result.schema[0], request, request.recipe.path);
  std::string text =
      index == 0 ? "values "
                 : fmt::format("{} of shape {}, ", excerpt(field.name), shape_text(field.shape));
  text += range_text(field, scanner.range());
  if (covered_rows < samples) {
    result.covers_all = false;
    text += fmt::format(" in the {} checked", count_text(covered_rows));
  }
  return text;
}

[[noreturn]] void refuse_non_probability(const Source& source, const Field& field) {
  const size_t index = source.info().fields.size() - 1;
  const Scaler scaler(field.stored_dtype.value(), std::max(field.divisor, 1.0));
  std::vector<std::byte> stored(source.info().bytes(index));
  std::vector<float> values(source.info().values(index));
  for (int64_t row = 0; row < source.info().samples; ++row) {
    source.read_stored(index, row, 1, stored.data());
    scaler.convert(0, stored.data(), values);
    for (const float value : values) {
      if (value < 0 || value > 1) {
        refuse(
            "{}: the target is {}, but binary cross-entropy needs one from 0 to 1; rescale the "
            "targets, or for several classes use --loss cross-entropy",
            source.place(index, row), value);
      }
    }
  }
  refuse("the masks reach from {} to {}, but binary cross-entropy needs 0 to 1; rescale them",
         field.low, field.high);
}

std::string scan_target_values(const Source& source, const DataRequest& request, bool cuts_masks,
                               Hasher& hasher, Scan& result) {
  Field& field = result.schema.back();
  FieldScanner scanner(source, result.schema.size() - 1, request, hasher);
  scanner.scan(0, source.info().samples);
  if (cuts_masks) {
    scanner.scan_whole_masks();
  }
  const std::string place = "the targets of " + request.recipe.path;
  if (request.cross_entropy) {
    choose_void_label(field, scanner.range(), request, place);
  } else {
    choose_divisor(field, scanner.range(), result.schema[0], request, place);
  }
  if (request.binary_targets && (field.low < 0 || field.high > 1)) {
    refuse_non_probability(source, field);
  }
  return fmt::format("targets of shape {}, {}{}", shape_text(field.shape),
                     range_text(field, scanner.range()),
                     field.void_label ? fmt::format(" ({} is void)", *field.void_label) : "");
}

std::string scan_labels(const Source& source, const DataRequest& request, Hasher& hasher,
                        Scan& result) {
  const SourceInfo& info = source.info();
  Extremes<int32_t> extremes;
  for_each_chunk(0, info.samples, info.one_hot_width, [&](int64_t first, int64_t count) {
    std::vector<int32_t> labels(count);
    source.read_labels(first, labels);
    extremes.add(labels);
    for (const int32_t label : request.counts_classes ? labels : std::vector<int32_t>()) {
      if (label >= 0) {
        result.class_counts.resize(std::max<size_t>(result.class_counts.size(), label + 1));
        ++result.class_counts[label];
      }
    }
    hasher.add_bytes(std::as_bytes(std::span(labels)));
  });
  Field& field = result.schema.back();
  field.divisor = 1;
  field.low = extremes.low;
  field.high = extremes.high;
  if (result.classes == 0) {
    result.classes =
        std::max<int64_t>({extremes.high + 1, info.one_hot_width, std::ssize(field.classes)});
  }
  const std::string range =
      fmt::format("labels {} to {}{}", std::max(extremes.low, 0), extremes.high,
                  extremes.low == 1 ? "; class 0 is unused, see --label-offset" : "");
  return fmt::format("{} ({})", counted(result.classes, "class"),
                     field.classes.empty() ? range : name_list(field.classes));
}

std::string scan_weights(const Source& source, const DataRequest& request, Hasher& hasher) {
  Extremes<float> extremes;
  for_each_chunk(0, source.info().samples, 1, [&](int64_t first, int64_t count) {
    std::vector<float> weights(count);
    source.read_weights(first, weights);
    extremes.add(weights);
    hasher.add_bytes(std::as_bytes(std::span(weights)));
  });
  if (extremes.high == 0) {
    refuse("all sample weights of {} are 0, which leaves no loss", request.recipe.path);
  }
  return fmt::format("weights {:.4g} to {:.4g}", extremes.low, extremes.high);
}

}  // namespace

int64_t visit_covered_rows(int64_t samples, int64_t row_values,
                           const std::function<void(int64_t, int64_t)>& visit) {
  const int64_t covered_rows = std::min(samples, ceil_div(covered_values, row_values));
  const int64_t runs = covered_rows == samples ? 1 : std::min(covered_runs, covered_rows);
  const int64_t run_rows = covered_rows / runs;
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t start = (samples - run_rows) * run / std::max<int64_t>(runs - 1, 1);
    for_each_chunk(start, start + run_rows, row_values, visit);
  }
  return runs * run_rows;
}

Scan scan_once(const std::vector<std::string>& paths, const DataRequest& request, Schema fields,
               const std::function<Scan()>& work) {
  using nlohmann::json;
  const auto findings = [&] {
    const Scan scan = work();
    json all = {scan.classes, scan.summary, scan.fingerprint, scan.covers_all, scan.class_counts};
    for (const Field& field : scan.schema) {
      all.push_back({field.divisor, field.low, field.high,
                     field.void_label ? json(*field.void_label) : json()});
    }
    return all;
  };
  const json all =
      value_once(fmt::format("scan {} of {}", static_cast<int>(request.use), request.recipe.path),
                 paths, findings);
  auto found = all.end() - std::ssize(fields);
  for (Field& field : fields) {
    const json& own = *found++;
    field.divisor = own[0];
    field.low = own[1];
    field.high = own[2];
    field.void_label = own[3].is_null() ? std::nullopt : std::optional(own[3].get<int64_t>());
  }
  return {std::move(fields),         all[0].get<int64_t>(), all[1].get<std::string>(),
          all[2].get<std::string>(), all[3].get<bool>(),    all[4].get<std::vector<int64_t>>()};
}

Scan scan(const Source& source, const DataRequest& request, bool cuts_masks) {
  const SourceInfo& info = source.info();
  const Field& samples = info.fields[0];
  Scan result = {.schema = info.fields, .classes = request.classes};
  Hasher hasher;
  hasher.add_number(info.samples);
  hasher.add_text(shape_text(samples.shape));
  std::vector<std::string> findings = {fmt::format("{} of {} {}", counted(info.samples, "sample"),
                                                   shape_text(samples.shape),
                                                   dtype_name(samples.stored_dtype.value()))};
  if (!info.synthetic_key.empty()) {
    hasher.add_text(info.synthetic_key);
    for (Field& field : result.schema) {
      const double divisor = field.stored_dtype == DType::u8 ? 255 : 1;
      field.divisor = request.use == DataUse::packing ? 0 : divisor;
    }
    if (request.targets == TargetKind::classes) {
      result.classes = synthetic_classes(request);
      findings.push_back(counted(result.classes, "class"));
    }
  } else {
    for (size_t index = 0; index < info.fields.size(); ++index) {
      const Field& field = info.fields[index];
      findings.push_back(
          field.role == Role::input ? scan_input(source, index, request, hasher, result)
          : is_label(field)         ? scan_labels(source, request, hasher, result)
                            : scan_target_values(source, request, cuts_masks, hasher, result));
    }
  }
  if (info.has_weights) {
    findings.push_back(scan_weights(source, request, hasher));
  } else if (request.gives_weights && request.wants_targets()) {
    findings.emplace_back("no sample weights, so all are 1");
  }
  findings.insert(findings.end(), info.notes.begin(), info.notes.end());
  result.summary = info.format + ": " + join(findings, ", ");
  result.fingerprint = hasher.hex();
  return result;
}

}  // namespace lockstep::data
