#include "backend/cuda/tuning.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "lockstep/compiler/orders.hpp"

namespace lockstep::cuda {
namespace {

bool holds_place(const std::vector<Operand>& operands, const Operand& wanted) {
  return std::ranges::any_of(operands, [&](const Operand& one) { return same_place(one, wanted); });
}

bool casts_weights(const Instruction& instruction) {
  const auto* map = std::get_if<Elementwise>(&instruction.op);
  const auto* scale = map == nullptr ? nullptr : std::get_if<Scale>(&map->function);
  return scale != nullptr && scale->factor == 1 && instruction.outputs[0].narrow &&
         instruction.inputs[0].region != Region::arena &&
         instruction.inputs[0].size() == instruction.outputs[0].size();
}

void read_copies_of_weights(Schedule& schedule) {
  std::map<int64_t, Operand> weights_at;  // by the place of their cast in the arena
  for (Instruction& instruction : std::exchange(schedule.instructions, {})) {
    for (Operand& input : instruction.inputs) {
      const auto found = weights_at.find(input.offset);
      if (input.region == Region::arena && found != weights_at.end()) {
        input.region = found->second.region;
        input.offset = found->second.offset;
      }
    }
    for (const Operand& output : instruction.outputs) {
      weights_at.erase(output.offset);
    }
    if (casts_weights(instruction)) {
      weights_at[instruction.outputs[0].offset] = instruction.inputs[0];
      continue;
    }
    if (is_one_of<Conv, ConvInputGrad>(instruction.op)) {
      Operand& filter = instruction.inputs[1];
      if (filter.region != Region::arena && !orders_coincide(filter.shape)) {
        filter.order = Order::channels_last;
      }
    }
    schedule.instructions.push_back(std::move(instruction));
  }
}

void add_filter_gradients_as_they_come(Schedule& schedule) {
  for (Instruction& instruction : schedule.instructions) {
    const auto* op = std::get_if<ConvWeightGrad>(&instruction.op);
    if (op == nullptr || is_pointwise(op->conv) ||
        holds_place(schedule.outputs, instruction.outputs[0])) {
      continue;
    }
    const std::vector<size_t> readers = readers_of(schedule, instruction, 0);
    if (readers.size() != 1 || !is_one_of<AddGradient>(schedule.instructions[readers[0]].op)) {
      continue;
    }
    Operand& gradient = instruction.outputs[0];
    gradient.order = orders_coincide(gradient.shape) ? Order::row_major : Order::channels_last;
    if (instruction.inputs[0].format == instruction.inputs[1].format) {
      gradient.format = instruction.inputs[0].format;
      gradient.narrow = instruction.inputs[0].narrow;
    }
    schedule.instructions[readers[0]].inputs[0] = gradient;
  }
}

}  // namespace

Schedule lower_for_gpu(Graph graph) {
  const Abilities abilities = {
      .narrow_storage = true, .norm_ceiling = true, .norm_residual = true, .gradient_rows = true};
  Schedule schedule = lower(std::move(graph), abilities);
  read_copies_of_weights(schedule);
  add_filter_gradients_as_they_come(schedule);
  return schedule;
}

bool same_place(const Operand& a, const Operand& b) {
  return a.region == b.region && a.offset == b.offset;
}

// Nothing reads a dead value's place before another value has been written there.
std::vector<size_t> readers_of(const Schedule& schedule, const Instruction& writer, size_t output) {
  const std::vector<Instruction>& all = schedule.instructions;
  const Operand& value = writer.outputs[output];
  std::vector<size_t> readers;
  for (size_t at = &writer - all.data() + 1; at < all.size(); ++at) {
    if (holds_place(all[at].inputs, value)) {
      readers.push_back(at);
    }
    if (holds_place(all[at].outputs, value)) {
      break;
    }
  }
  return readers;
}

bool is_pointwise(const Conv& conv) {
  const auto is_plain = [](const WindowDim& slide) {
    return slide.size == 1 && slide.stride == 1 && slide.padding == 0;
  };
  return conv.groups == 1 && is_plain(conv.window.rows) && is_plain(conv.window.columns);
}

}  // namespace lockstep::cuda
