#include "monitor/replay_text.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

// "a.h5:/x, row 3, 9; b.h5:/x, row 0": what a place shares with the one before it stands once.
std::string place_list(const std::vector<std::string>& places) {
  constexpr size_t max_places = 64;
  std::string text;
  std::string last_stem;
  for (size_t i = 0; i < std::min(places.size(), max_places); ++i) {
    const std::string& place = places[i];
    const std::string stem = place.substr(0, place.find_last_not_of("0123456789") + 1);
    const bool continues = i > 0 && stem == last_stem && stem.ends_with(' ');
    text += continues ? ", " + place.substr(stem.size()) : (i > 0 ? "; " : "") + place;
    last_stem = stem;
  }
  return places.size() > max_places
             ? fmt::format("{}; and {} more", text, places.size() - max_places)
             : text;
}

// A row in other units than the rest is a likely cause, even where the fault mixes the rows.
std::string outlier_text(const Grain& grain, const std::vector<std::string>& places) {
  for (const Tensor& input : grain.inputs) {
    if (input.dtype != DType::f32) {
      continue;
    }
    const std::span<const float> values = input.as<float>();
    const size_t width = values.size() / places.size();
    std::vector<float> largest(places.size());
    for (size_t at = 0; at < values.size(); ++at) {
      largest[at / width] = std::max(largest[at / width], std::abs(values[at]));
    }
    const size_t row = std::ranges::max_element(largest) - largest.begin();
    std::ranges::sort(largest);
    const float usual = largest[(largest.size() - 1) / 2];
    if (usual > 0 && largest.back() > 1000 * usual) {
      return fmt::format("\nOf these, {} holds a value of size {:.3g}, where {:.3g} is usual.",
                         places[row], largest.back(), usual);
    }
  }
  return "";
}

}  // namespace

std::string op_text(const Instruction& instruction, bool is_backward) {
  std::string name = op_name(instruction.op);
  const Operand y = instruction.outputs.empty() ? Operand() : instruction.outputs[0];
  if (const DType precision = is_half(y.dtype) ? y.dtype : y.rounded_to; is_half(precision)) {
    const std::string half = precision == DType::f16 ? "fp16" : "bf16";
    name = function_of<Cast>(instruction.op) != nullptr ? "the rounding to " + half
                                                        : fmt::format("{} ({})", name, half);
  }
  return fmt::format("{} of layer {}, in the {} pass", name, instruction.layer,
                     is_backward ? "backward" : "forward");
}

std::string operand_text(const Operand& operand, std::span<const float> values) {
  float least = INFINITY;
  float greatest = -INFINITY;
  int64_t nans = 0;
  int64_t infinities = 0;
  for (const float value : values) {
    nans += std::isnan(value) ? 1 : 0;
    infinities += std::isinf(value) ? 1 : 0;
    if (std::isfinite(value)) {
      least = std::min(least, value);
      greatest = std::max(greatest, value);
    }
  }
  std::vector<std::string> parts;
  if (least <= greatest) {
    parts.push_back(fmt::format("{:.4g} to {:.4g}", least, greatest));
  }
  if (nans > 0) {
    parts.push_back(count_text(nans) + " NaN");
  }
  if (infinities > 0) {
    parts.push_back(count_text(infinities) + " infinite");
  }
  const std::string shape = operand.shape.empty() ? "1" : shape_text(operand.shape);
  return fmt::format("{} values: {}", shape, join(parts, ", "));
}

std::string inputs_text(const Instruction& instruction, const ModelSpec& spec,
                        const OperandReader& read) {
  std::vector<std::string> lines;
  for (const Operand& input : instruction.inputs) {
    const std::string name = tensor_name(spec, input);
    lines.push_back(fmt::format("  input {}{}, {}", lines.size() + 1,
                                name.empty() ? "" : " (" + name + ")",
                                operand_text(input, read(input))));
  }
  return lines.empty() ? "  It has no inputs." : join(lines, "\n");
}

std::string bad_index_text(const Instruction& instruction, const OperandReader& read) {
  if (!is_one_of<Gather, CrossEntropy>(instruction.op)) {
    return "";
  }
  const bool is_token = is_one_of<Gather>(instruction.op);  // else a negative one is padding
  const int64_t rows = instruction.inputs[0].shape[is_token ? 0 : 1];
  const auto is_bad = [&](double index) {
    return index >= double(rows) || (is_token && index < 0);
  };
  if (std::ranges::none_of(read(instruction.inputs[1]), is_bad)) {
    return "";
  }
  return fmt::format("\nA {} is not a whole number from 0 to {}.", is_token ? "token" : "label",
                     rows - 1);
}

std::string tensor_name(const ModelSpec& spec, const Operand& operand) {
  if (operand.region == Region::arena) {
    return "";
  }
  const std::vector<TensorSpec>& tensors =
      operand.region == Region::parameters ? spec.parameters : spec.buffers;
  const auto found =
      std::ranges::find(tensors, operand.offset / byte_size(DType::f32), &TensorSpec::offset);
  return found == tensors.end() ? "" : found->name;
}

std::string rows_text(const Grain& grain, const std::vector<std::string>& places,
                      const std::vector<int64_t>& bad) {
  if (std::ssize(places) != grain.shape().rows) {
    return fmt::format("The grain's data: {}.", place_list(places));
  }
  if (bad.empty() || (bad.size() == places.size() && bad.size() > 1)) {
    return fmt::format("{}: {}.{}",
                       bad.empty() ? "The grain's data" : "All the grain's data has it",
                       place_list(places), outlier_text(grain, places));
  }
  std::vector<std::string> named(bad.size());
  std::ranges::transform(bad, named.begin(), [&](int64_t row) { return places[row]; });
  return fmt::format("The data involved: {}.", place_list(named));
}

}  // namespace lockstep
