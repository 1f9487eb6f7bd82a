// Traces each NaN or infinity back to the instruction that produced it. The fault is the origin of
// the first one to reach a sum. An infinity that a later op absorbs, as softmax does a mask, is no
// fault.

#include "lockstep/backend/statistics.hpp"
#include "lockstep/monitor/monitor.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <map>
#include <memory>
#include <utility>

#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

struct Origin {
  enum class Kind { data, weights, op, mask };  // among an op's inputs, the first kind is blamed

  Kind kind = Kind::op;
  int64_t instruction = 0;
  std::string text;
  std::vector<int64_t> rows;  // of the grain; empty if an op has mixed them
};

using OriginPointer = std::shared_ptr<Origin>;  // shared by all the values that it propagates to

bool all_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

bool has_nan(std::span<const float> values) {
  return std::ranges::any_of(values, [](float value) { return std::isnan(value); });
}

void add_bad_rows(std::span<const float> values, int64_t rows, std::vector<int64_t>& bad) {
  const size_t width = values.size() / rows;
  for (int64_t row = 0; row < rows; ++row) {
    if (!all_finite(values.subspan(row * width, width)) && std::ranges::count(bad, row) == 0) {
      bad.push_back(row);
    }
  }
}

// "32x10 values: -3.1 to 2e+38, 4 NaN"
std::string operand_text(const Operand& operand, std::vector<float> values) {
  const int64_t nans = std::erase_if(values, [](float value) { return std::isnan(value); });
  const int64_t infinities = std::erase_if(values, [](float value) { return std::isinf(value); });
  std::vector<std::string> parts;
  if (!values.empty()) {
    parts.push_back(
        fmt::format("{:.4g} to {:.4g}", std::ranges::min(values), std::ranges::max(values)));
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

// An instruction that has just run, with its inputs still intact.
struct TracedOp : Instruction {
  const OperandReader& read;
  const ModelSpec& spec;
  bool is_backward;

  // "matmul of layer fc1, in the forward pass"
  std::string text() const {
    std::string name = op_name(op);
    const Operand y = outputs.empty() ? Operand() : outputs[0];
    if (const DType precision = is_half(y.dtype) ? y.dtype : y.rounded_to; is_half(precision)) {
      const std::string half = precision == DType::f16 ? "fp16" : "bf16";
      name = function_of<Cast>(op) != nullptr ? "the rounding to " + half
                                              : fmt::format("{} ({})", name, half);
    }
    return fmt::format("{} of layer {}, in the {} pass", name, layer,
                       is_backward ? "backward" : "forward");
  }

  // Empty unless the operand is a parameter or a buffer.
  std::string tensor_name(const Operand& operand) const {
    const std::vector<TensorSpec>& tensors =
        operand.region == Region::parameters ? spec.parameters : spec.buffers;
    const auto found =
        std::ranges::find(tensors, operand.offset / byte_size(DType::f32), &TensorSpec::offset);
    return operand.region == Region::arena || found == tensors.end() ? "" : found->name;
  }

  std::string inputs_text() const {
    std::vector<std::string> lines;
    for (const Operand& input : inputs) {
      const std::string name = tensor_name(input);
      lines.push_back(fmt::format("  input {}{}, {}", lines.size() + 1,
                                  name.empty() ? "" : " (" + name + ")",
                                  operand_text(input, read(input))));
    }
    return lines.empty() ? "  It has no inputs." : join(lines, "\n");
  }

  // Empty unless a token or a label is out of range.
  std::string bad_index_text() const {
    if (!is_one_of<Gather, ScatterAdd, CrossEntropy>(op)) {
      return "";
    }
    const auto* loss = std::get_if<CrossEntropy>(&op);
    const bool is_token = loss == nullptr;  // a negative label is padding
    const int64_t rows = is_token ? inputs[0].shape[0] : inputs[0].shape[1] - loss->padding;
    const auto is_bad = [&](double index) {
      return index >= double(rows) || (is_token && index < 0);
    };
    if (std::ranges::none_of(read(inputs[1]), is_bad)) {
      return "";
    }
    return fmt::format("\nA {} is not a whole number from 0 to {}.",
                       is_token ? (is_one_of<Gather>(op) ? "token" : "row index") : "label",
                       rows - 1);
  }

  // A matmul that is fused into an AddGradient has no output to read, so it is recomputed.
  bool fused_matmul_overflows() const {
    const auto* sum = std::get_if<AddGradient>(&op);
    if (sum == nullptr || sum->rows > 0 || inputs.size() != 2) {
      return false;
    }
    const std::vector<float> a = read(inputs[0]);  // {K, M}
    const std::vector<float> b = read(inputs[1]);  // {K, N}
    const size_t terms = inputs[0].shape[0];
    if (std::sqrt(sum_of_squares(a) * sum_of_squares(b)) < FLT_MAX) {
      return false;
    }
    const size_t rows = a.size() / terms;
    const size_t columns = b.size() / terms;
    for (size_t m = 0; m < rows; ++m) {
      std::vector<float> row(columns);
      for (size_t k = 0; k < terms; ++k) {
        for (size_t n = 0; n < columns; ++n) {
          row[n] += a[k * rows + m] * b[k * columns + n];
        }
      }
      if (!all_finite(row)) {
        return true;
      }
    }
    return false;
  }
};

// Propagates origins through one grain's instructions. Values are keyed by Operand::base.
class FaultTracer {
 public:
  FaultTracer(const Schedule& schedule, const Grain& grain) : rows_(grain.shape().rows) {
    const auto data = std::make_shared<Origin>(Origin{Origin::Kind::data});
    for (size_t i = 0; i < schedule.inputs.size(); ++i) {
      const Tensor& input = grain.inputs[i];
      batched_[schedule.inputs[i].base] = schedule.inputs[i].size();
      if (input.dtype == DType::f32 && !all_finite(input.as<float>())) {
        add_bad_rows(input.as<float>(), rows_, data->rows);
        origins_[schedule.inputs[i].base] = data;
      }
    }
  }

  // Returns the origin of a NaN or an infinity that the op has added to a sum, or null.
  OriginPointer follow(const TracedOp& traced) {
    ++instructions_;
    if (is_one_of<ActivationStats>(traced.op)) {
      return nullptr;  // it is switched off, so its output is garbage
    }
    if (!traced.outputs.empty()) {
      follow_outputs(traced);
      return epilogue_origin(traced);
    }
    OriginPointer origin = inherited_origin(traced);
    if (origin != nullptr || !traced.fused_matmul_overflows()) {
      return origin;
    }
    return std::make_shared<Origin>(Origin{
        .text = fmt::format(
            "It arose in the matmul that gives the gradient of {}, in the backward pass.\n{}",
            traced.layer, traced.inputs_text())});
  }

 private:
  void follow_outputs(const TracedOp& traced) {
    const bool keeps_rows = keeps_batch_axis(traced);
    for (const Operand& output : traced.outputs) {
      if (keeps_rows && (output.shape == traced.outputs[0].shape ||
                         is_one_of<AttentionGrad, CrossEntropy>(traced.op))) {
        batched_[output.base] = output.size();
      }
      if (const std::vector<float> values = traced.read(output); !all_finite(values)) {
        origins_[output.base] = output_origin(traced, output, values);
      }
    }
  }

  OriginPointer epilogue_origin(const Instruction& instruction) const {
    for (const Epilogue& epilogue : instruction.epilogues) {
      for (const int output : epilogue.outputs) {
        if (origins_.contains(instruction.outputs[output].base)) {
          return origins_.at(instruction.outputs[output].base);
        }
      }
    }
    return nullptr;
  }

  bool keeps_batch_axis(const Instruction& instruction) const {
    // A view keeps the batch axis only if its first axis spans the whole of its storage.
    const auto is_batched = [&](const Operand& input) {
      const bool is_flat = input.shape.empty() || input.is_dense(input.format());
      const auto found = batched_.find(input.base);
      return found != batched_.end() &&
             found->second == (is_flat ? input.size() : input.strides[0] * input.shape[0]);
    };
    const OpFacts facts = facts_of(
        instruction.op, {instruction.inputs.begin(), instruction.inputs.end()}, instruction.layer);
    return instruction.outputs[0].size() % rows_ == 0 && facts.samples == Samples::separate &&
           (is_one_of<LossSeed>(instruction.op) ||
            std::ranges::any_of(instruction.inputs, is_batched));
  }

  OriginPointer output_origin(const TracedOp& traced, const Operand& output,
                              const std::vector<float>& values) const {
    OriginPointer origin = inherited_origin(traced);
    // A mask explains an infinity, but not a NaN.
    if (origin != nullptr && (origin->kind != Origin::Kind::mask || !has_nan(values))) {
      return origin;
    }
    origin = std::make_shared<Origin>(
        Origin{is_one_of<Literal>(traced.op) ? Origin::Kind::mask : Origin::Kind::op, instructions_,
               fmt::format("It arose in {}, which gave {}.\n{}", traced.text(),
                           operand_text(output, values), traced.inputs_text())});
    if (const std::string bad_index = traced.bad_index_text(); !bad_index.empty()) {
      origin->kind = Origin::Kind::data;
      origin->text += bad_index;
    }
    if (batched_.contains(output.base)) {
      add_bad_rows(values, rows_, origin->rows);
    }
    return origin;
  }

  OriginPointer inherited_origin(const TracedOp& traced) const {
    OriginPointer earliest;
    for (size_t i = 0; i < traced.inputs.size(); ++i) {
      const OriginPointer origin = input_origin(traced, i);
      if (origin != nullptr &&
          (earliest == nullptr || std::pair(origin->kind, origin->instruction) <
                                      std::pair(earliest->kind, earliest->instruction))) {
        earliest = origin;
      }
    }
    // The compiler adds Copy ops, so the report names the first op of the model's own.
    if (earliest != nullptr && earliest->text.empty() && function_of<Copy>(traced.op) == nullptr) {
      earliest->text = fmt::format("It is in the data, and first reached {}.\n{}", traced.text(),
                                   traced.inputs_text());
    }
    return earliest;
  }

  OriginPointer input_origin(const TracedOp& traced, size_t index) const {
    const Operand& input = traced.inputs[index];
    if (input.region == Region::arena && !origins_.contains(input.base)) {
      return nullptr;
    }
    // A view may leave out the bad elements of its base.
    const std::vector<float> values = traced.read(input);
    if (all_finite(values)) {
      return nullptr;
    }
    if (input.region == Region::arena) {
      const auto* attention = std::get_if<Attention>(&traced.op);
      const bool is_bias = attention != nullptr && std::cmp_equal(index, attention->sources());
      return is_bias && !has_nan(values) ? nullptr : origins_.at(input.base);
    }
    const bool is_mask = input.region == Region::buffers && !has_nan(values);
    return std::make_shared<Origin>(
        Origin{is_mask ? Origin::Kind::mask : Origin::Kind::weights, instructions_,
               fmt::format("It was in {} before this step, and first reached {}.\n{}",
                           traced.tensor_name(input), traced.text(), traced.inputs_text())});
  }

  int64_t rows_;
  int64_t instructions_ = 0;
  std::map<ValueId, OriginPointer> origins_;  // of the values that are not finite
  std::map<ValueId, int64_t> batched_;  // the sizes of the values whose first axis is the samples
};

// "a.h5:/x, row 3, 9; b.h5:/x, row 0": a repeated file name is left out.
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

// A row in other units than the rest is a likely cause, even where an op has mixed the rows.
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

// Names the `bad` rows of a grain, or all of them if there are none. `places` locates each row.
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

Fault replay_grain(const RankContext& context, const TrainingPlan& plan, GrainRunner& runner,
                   const GrainSpan& span) {
  const Grain grain = runner.read(span);
  Program& program = runner.program(grain.shape());
  FaultTracer tracer(program.schedule(), grain);
  OriginPointer fault;
  bool is_backward = false;
  context.device.trace(program, grain, [&](const Instruction& instruction, const auto& read) {
    is_backward = is_backward || is_one_of<LossSeed>(instruction.op);
    fault = tracer.follow({instruction, read, plan.model.spec(), is_backward});
    return fault == nullptr;
  });
  if (fault == nullptr) {
    return {};
  }
  if (fault->kind == Origin::Kind::weights) {
    return {fault->text};
  }
  return {fault->text + "\n" + rows_text(grain, plan.data->places(span), fault->rows),
          fault->kind == Origin::Kind::data};
}

}  // namespace

Fault replay_step(const RankContext& context, const TrainingPlan& plan, GrainRunner& runner,
                  const StepConstants& constants) {
  StepConstants without_stats = constants;
  without_stats.stats = StatsScope::off;
  Fault fault;
  context.world.together([&] {
    const Range own = own_grains(context.world, plan.batches, constants.step);
    context.device.begin(without_stats);
    for (int64_t i = 0; i < own.count && fault.text.empty(); ++i) {
      context.world.heartbeat();
      fault = replay_grain(context, plan, runner, plan.batches.span(constants.step, own.first + i));
    }
  });
  // Ranks hold consecutive grains, so every layout finds the same one first.
  for (const std::string& found :
       context.world.gather((fault.is_in_data ? "d" : "-") + fault.text)) {
    if (found.size() > 1) {
      return {found.substr(1), found[0] == 'd'};
    }
  }
  return {};
}

}  // namespace lockstep
