#include "data/source.hpp"

#include <algorithm>
#include <cmath>

#include "data/transform.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/core/text.hpp"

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

void check_finite(const Source& source, int64_t first, std::span<const float> values) {
  const auto is_bad = [](float value) { return !std::isfinite(value); };
  // Counting vectorises, and finding does not.
  if (std::ranges::count_if(values, is_bad) > 0) {
    const int64_t at = std::ranges::find_if(values, is_bad) - values.begin();
    const int64_t width = source.info().sample_values();
    refuse("{}: value {} is {} as float32; inputs must be finite, so replace it or drop the sample",
           source.input_place(first + at / width), at % width, values[at]);
  }
}

std::string scan_inputs(const Source& source, DType input_dtype, Hasher& hasher) {
  const SourceInfo& info = source.info();
  const int64_t width = info.sample_values();
  const int64_t covered_rows = std::min(info.samples, ceil_div(covered_values, width));
  const int64_t runs = covered_rows == info.samples ? 1 : std::min(covered_runs, covered_rows);
  const int64_t run_rows = covered_rows / runs;
  const Scaler scaler(info.dtype);
  Extremes<float> floats;
  Extremes<uint8_t> bytes;
  std::vector<std::byte> stored;
  std::vector<float> values;
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t start = (info.samples - run_rows) * run / std::max<int64_t>(runs - 1, 1);
    for_each_chunk(start, start + run_rows, width, [&](int64_t first, int64_t count) {
      stored.resize(count * info.sample_bytes());
      values.resize(count * width);
      source.read_inputs(first, count, stored.data());
      scaler.convert(0, stored.data(), values);
      if (info.dtype == DType::u8) {
        bytes.add({reinterpret_cast<const uint8_t*>(stored.data()), stored.size()});
      } else {
        check_finite(source, first, values);
        floats.add(values);
        if (is_integer(input_dtype)) {
          source.read_integers(first, count);  // for its checks
        }
      }
      hasher.add_bytes(std::as_bytes(std::span(values)));
    });
  }
  std::string text = info.dtype == DType::u8
                         ? fmt::format("values {} to {}", bytes.low, bytes.high)
                         : fmt::format("values {:.4g} to {:.4g}", floats.low, floats.high);
  if (covered_rows < info.samples) {
    text += fmt::format(" in the {} checked", count_text(runs * run_rows));
  }
  return text;
}

std::string scan_values(const Source& source, const DataRequest& request, Hasher& hasher) {
  const SourceInfo& info = source.info();
  const int64_t width = element_count(info.target_shape);
  Extremes<float> extremes;
  for_each_chunk(0, info.samples, width, [&](int64_t first, int64_t count) {
    std::vector<float> values(count * width);
    source.read_targets(first, count, values.data());
    for (int64_t at = 0; at < std::ssize(values); ++at) {
      if (!std::isfinite(values[at])) {
        refuse("{}: the target is {}, but must be a finite number",
               source.target_place(first + at / width), values[at]);
      }
      if (request.integer_targets &&
          (values[at] != std::trunc(values[at]) || std::abs(values[at]) > 0x1p24F)) {
        refuse(
            "{}: the target is {}, but the model takes labels that are whole numbers, up to 2^24; "
            "for other values, export it with float targets or give --loss mse",
            source.target_place(first + at / width), values[at]);
      }
      if (request.binary_targets && (values[at] < 0 || values[at] > 1)) {
        refuse(
            "{}: the target is {}, but binary cross-entropy needs one from 0 to 1; rescale the "
            "targets, or for several classes use --loss cross-entropy",
            source.target_place(first + at / width), values[at]);
      }
    }
    extremes.add(values);
    hasher.add_bytes(std::as_bytes(std::span(values)));
  });
  return fmt::format("targets of shape {}, {:.4g} to {:.4g}", shape_text(info.target_shape),
                     extremes.low, extremes.high);
}

Extremes<int32_t> scan_labels(const Source& source, Hasher& hasher) {
  const SourceInfo& info = source.info();
  Extremes<int32_t> extremes;
  for_each_chunk(0, info.samples, info.one_hot_width, [&](int64_t first, int64_t count) {
    std::vector<int32_t> labels(count);
    source.read_labels(first, labels);
    extremes.add(labels);
    hasher.add_bytes(std::as_bytes(std::span(labels)));
  });
  return extremes;
}

}  // namespace

Scan scan(const Source& source, const DataRequest& request) {
  const SourceInfo& info = source.info();
  Scan result = {.classes = request.classes};
  Hasher hasher;
  hasher.add_number(info.samples);
  hasher.add_text(shape_text(info.shape));
  std::vector<std::string> findings = {fmt::format("{} of {} {}", counted(info.samples, "sample"),
                                                   shape_text(info.shape), dtype_name(info.dtype))};

  if (!info.synthetic_key.empty()) {
    hasher.add_text(info.synthetic_key);
    if (request.targets == TargetKind::classes) {
      result.classes = synthetic_classes(request);
      findings.push_back(counted(result.classes, "class"));
    }
  } else {
    findings.push_back(scan_inputs(
        source, request.recipe.normalizes() ? DType::f32 : request.input_dtype, hasher));
    if (info.has_targets && request.targets == TargetKind::values) {
      findings.push_back(scan_values(source, request, hasher));
    } else if (info.has_targets) {
      const Extremes<int32_t> labels = scan_labels(source, hasher);
      if (result.classes == 0) {
        result.classes =
            std::max<int64_t>({labels.high + 1, info.one_hot_width, std::ssize(info.class_names)});
      }
      const std::string range =
          fmt::format("labels {} to {}{}", labels.low, labels.high,
                      labels.low == 1 ? "; class 0 is unused, see --label-offset" : "");
      findings.push_back(
          fmt::format("{} ({})", counted(result.classes, "class"),
                      info.class_names.empty() ? range : name_list(info.class_names)));
    }
  }
  findings.insert(findings.end(), info.notes.begin(), info.notes.end());
  result.summary = info.format + ": " + join(findings, ", ");
  result.fingerprint = hasher.hex();
  return result;
}

}  // namespace lockstep::data
