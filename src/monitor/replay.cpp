// Follows each NaN or infinity from the instruction that made it. The fault is the origin of the
// first one to reach a sum: an infinity that a later op absorbs, as a softmax does a mask, is none.

#include "lockstep/monitor/replay.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <map>
#include <memory>
#include <utility>

#include "lockstep/core/text.hpp"
#include "monitor/replay_text.hpp"
#include "monitor/statistics.hpp"

namespace lockstep {
namespace {

struct Origin {
  enum class Kind { data, weights, op, mask };  // where several meet, the first kind is to blame

  Kind kind = Kind::op;
  int64_t instruction = 0;
  std::string text;
  std::vector<int64_t> rows;  // of the grain; none where they cannot be told
};

using OriginPointer = std::shared_ptr<Origin>;  // shared by all the values that it has spoiled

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

// A product that goes straight into the sum has no output to read, so it is worked out again.
bool gradient_product_overflows(const Instruction& instruction, const OperandReader& read) {
  const auto* sum = std::get_if<AddGradient>(&instruction.op);
  if (sum == nullptr || sum->rows > 0 || instruction.inputs.size() != 2) {
    return false;
  }
  const std::vector<float> a = read(instruction.inputs[0]);  // {K, M}
  const std::vector<float> b = read(instruction.inputs[1]);  // {K, N}
  const size_t terms = instruction.inputs[0].shape[0];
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

// Follows one grain through its program. Values are keyed by Operand::base.
class FaultTracer {
 public:
  FaultTracer(const ModelSpec& spec, const Schedule& schedule, const Grain& grain)
      : spec_(spec), rows_(grain.shape().rows) {
    const auto data = std::make_shared<Origin>(Origin{Origin::Kind::data});
    for (size_t i = 0; i < schedule.inputs.size(); ++i) {
      const Tensor& input = grain.inputs[i];
      by_rows_[schedule.inputs[i].base] = schedule.inputs[i].size();
      if (input.dtype == DType::f32 && !all_finite(input.as<float>())) {
        add_bad_rows(input.as<float>(), rows_, data->rows);
        origins_[schedule.inputs[i].base] = data;
      }
    }
  }

  // Null if the sums got nothing bad.
  const OriginPointer& fault() const { return fault_; }

  bool follow(const Instruction& instruction, const OperandReader& read) {
    ++instructions_;
    is_backward_ = is_backward_ || is_one_of<LossSeed>(instruction.op);
    if (instruction.outputs.empty()) {
      fault_ = inherited_origin(instruction, read);
      if (fault_ == nullptr && gradient_product_overflows(instruction, read)) {
        fault_ = std::make_shared<Origin>(Origin{
            .text = fmt::format(
                "It arose in the matmul that gives the gradient of {}, in the backward pass.\n{}",
                instruction.layer, inputs_text(instruction, spec_, read))});
      }
    } else if (!is_one_of<ActivationStats>(instruction.op)) {  // which is off, and so holds garbage
      follow_outputs(instruction, read);
      follow_epilogues(instruction);
    }
    return fault_ == nullptr;
  }

 private:
  void follow_outputs(const Instruction& instruction, const OperandReader& read) {
    const bool keeps_rows = goes_by_rows(instruction);
    for (const Operand& output : instruction.outputs) {
      if (keeps_rows && (output.shape == instruction.outputs[0].shape ||
                         is_one_of<AttentionGrad>(instruction.op))) {
        by_rows_[output.base] = output.size();
      }
      if (const std::vector<float> values = read(output); !all_finite(values)) {
        origins_[output.base] = origin_of(instruction, output, values, read);
      }
    }
  }

  void follow_epilogues(const Instruction& instruction) {
    for (const Epilogue& epilogue : instruction.epilogues) {
      for (const int output : epilogue.outputs) {
        if (const auto found = origins_.find(instruction.outputs[output].base);
            fault_ == nullptr && found != origins_.end()) {
          fault_ = found->second;
        }
      }
    }
  }

  bool goes_by_rows(const Instruction& instruction) const {
    // A view must span the whole of its storage with its first axis.
    const auto has_rows = [&](const Operand& input) {
      const auto found = by_rows_.find(input.base);
      return found != by_rows_.end() &&
             (input.is_dense(input.format())
                  ? input.size() == found->second
                  : !input.shape.empty() && input.strides[0] * input.shape[0] == found->second);
    };
    const OpFacts facts = facts_of(
        instruction.op, {instruction.inputs.begin(), instruction.inputs.end()}, instruction.layer);
    return instruction.outputs[0].size() % rows_ == 0 && facts.samples == Samples::separate &&
           (is_one_of<LossSeed>(instruction.op) ||
            std::ranges::any_of(instruction.inputs, has_rows));
  }

  OriginPointer origin_of(const Instruction& instruction, const Operand& output,
                          const std::vector<float>& values, const OperandReader& read) const {
    OriginPointer origin = inherited_origin(instruction, read);
    // A mask explains an infinity, but not a NaN.
    if (origin != nullptr && (origin->kind != Origin::Kind::mask || !has_nan(values))) {
      return origin;
    }
    origin = std::make_shared<Origin>(Origin{
        is_one_of<Literal>(instruction.op) ? Origin::Kind::mask : Origin::Kind::op, instructions_,
        fmt::format("It arose in {}, which gave {}.\n{}", op_text(instruction, is_backward_),
                    operand_text(output, values), inputs_text(instruction, spec_, read))});
    if (const std::string bad_index = bad_index_text(instruction, read); !bad_index.empty()) {
      origin->kind = Origin::Kind::data;
      origin->text += bad_index;
    }
    if (by_rows_.contains(output.base)) {
      add_bad_rows(values, rows_, origin->rows);
    }
    return origin;
  }

  OriginPointer inherited_origin(const Instruction& instruction, const OperandReader& read) const {
    OriginPointer earliest;
    for (size_t i = 0; i < instruction.inputs.size(); ++i) {
      const OriginPointer origin = input_origin(instruction, i, read);
      if (origin != nullptr &&
          (earliest == nullptr || std::pair(origin->kind, origin->instruction) <
                                      std::pair(earliest->kind, earliest->instruction))) {
        earliest = origin;
      }
    }
    if (earliest != nullptr && earliest->text.empty() &&
        function_of<Copy>(instruction.op) == nullptr) {
      earliest->text =
          fmt::format("It is in the data, and first reached {}.\n{}",
                      op_text(instruction, is_backward_), inputs_text(instruction, spec_, read));
    }
    return earliest;
  }

  OriginPointer input_origin(const Instruction& instruction, size_t index,
                             const OperandReader& read) const {
    const Operand& input = instruction.inputs[index];
    if (input.region == Region::arena) {
      const auto found = origins_.find(input.base);
      const auto* attention = std::get_if<Attention>(&instruction.op);
      const bool is_bias = attention != nullptr && std::cmp_equal(index, attention->sources());
      if (found == origins_.end()) {
        return nullptr;
      }
      // A view may leave out the bad elements of its base.
      const std::vector<float> values = read(input);
      return (is_bias ? !has_nan(values) : all_finite(values)) ? nullptr : found->second;
    }
    const std::vector<float> values = read(input);
    if (all_finite(values)) {
      return nullptr;
    }
    const bool is_mask = input.region == Region::buffers && !has_nan(values);
    return std::make_shared<Origin>(
        Origin{is_mask ? Origin::Kind::mask : Origin::Kind::weights, instructions_,
               fmt::format("It was in {} before this step, and first reached {}.\n{}",
                           tensor_name(spec_, input), op_text(instruction, is_backward_),
                           inputs_text(instruction, spec_, read))});
  }

  const ModelSpec& spec_;
  int64_t rows_;
  int64_t instructions_ = 0;
  bool is_backward_ = false;
  std::map<ValueId, OriginPointer> origins_;  // of the values that are not finite
  std::map<ValueId, int64_t> by_rows_;  // the sizes of the values whose first axis is the samples
  OriginPointer fault_;
};

Fault replay_grain(const RankContext& context, const TrainingPlan& plan, GrainRunner& runner,
                   const GrainSpan& span) {
  const Grain grain = plan.data->read(span);
  Program& program = runner.program(grain.shape());
  FaultTracer tracer(plan.model.spec(), program.schedule(), grain);
  context.device.trace(program, grain, [&](const Instruction& instruction, const auto& read) {
    return tracer.follow(instruction, read);
  });
  if (tracer.fault() == nullptr) {
    return {};
  }
  const Origin& origin = *tracer.fault();
  if (origin.kind == Origin::Kind::weights) {
    return {origin.text};
  }
  return {origin.text + "\n" + rows_text(grain, plan.data->places(span), origin.rows),
          origin.kind == Origin::Kind::data};
}

}  // namespace

Fault replay_step(const RankContext& context, const TrainingPlan& plan, GrainRunner& runner,
                  const StepConstants& constants) {
  StepConstants untapped = constants;
  untapped.stats = StatsScope::off;
  Fault fault;
  context.world.together([&] {
    const Range own = own_grains(context.world, plan.batches, constants.step);
    context.device.begin(untapped);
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
