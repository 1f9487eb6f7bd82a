#include "backend/cuda/state.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "backend/cuda/copies.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::cuda {
namespace {

std::vector<ChunkInfo> chunks_of(const ModelSpec& spec, Range own) {
  std::vector<ChunkInfo> chunks(own.count / floats_per_chunk);
  for (const TensorSpec& parameter : spec.parameters) {
    const Range both = overlap(own, {parameter.offset, parameter.size()});
    for (int64_t at = both.first; at < both.end(); at += floats_per_chunk) {
      const auto floats = static_cast<uint8_t>(std::min(floats_per_chunk, both.end() - at));
      chunks[(at - own.first) / floats_per_chunk] = {floats, parameter.decays};
    }
  }
  return chunks;
}

// The run's parameters that the rank owns, counted from its first.
Range own_part_of(const ParamGroup& run, Range own) {
  const Range both = overlap(own, {run.first, run.end - run.first});
  return {both.count > 0 ? both.first - own.first : 0, both.count};
}

template <class T>
int64_t count_of(const Memory& memory) {
  return memory.bytes() / int64_t{sizeof(T)};
}

}  // namespace

ResidentState::ResidentState(const ModelSpec& spec, const StateLayout& layout, const Stream& stream,
                             Wait wait, Communicator& comm)
    : layout_(layout),
      stream_(stream),
      wait_(std::move(wait)),
      comm_(comm),
      chunks_(uploaded(chunks_of(spec, layout.own()))),
      moments_(uploaded(layout.held_moments(spec))),
      parts_(tensor_parts(spec, layout)),
      parts_on_device_(uploaded(parts_)),
      part_squares_(Memory::on_device(bytes_of<PartSquares>(std::ssize(parts_)))) {
  for (const StateArray array : state_arrays) {
    arrays_[static_cast<int>(array)] =
        Memory::on_device(bytes_of<float>(layout.held_floats(array)));
  }
  for (const TensorSpec& parameter : spec.parameters) {
    shapes_[{Region::parameters, bytes_of<float>(parameter.offset)}] = parameter.shape;
  }
  for (const TensorSpec& buffer : spec.buffers) {
    shapes_[{Region::buffers, bytes_of<float>(buffer.offset)}] = buffer.shape;
  }
}

const Shape* ResidentState::unpadded_shape(const Operand& operand) const {
  if (!operand.is_weight_copy) {
    return nullptr;
  }
  const Shape& stored = shapes_.at({operand.region, operand.offset});
  return operand.size() > element_count(stored) ? &stored : nullptr;
}

ResidentState::CopyKey ResidentState::key_of(const Operand& operand) const {
  const bool is_flat =
      operand.format() == MemoryFormat::row_major && unpadded_shape(operand) == nullptr;
  return {operand.region, operand.offset, operand.dtype, operand.format(),
          is_flat ? Shape{operand.size()} : operand.shape};
}

AnyArray ResidentState::master_of(const Operand& operand) const {
  const StateArray array = operand.region == Region::parameters ? StateArray::parameters
                           : operand.region == Region::buffers  ? StateArray::buffers
                                                                : StateArray::second_slot;
  const Shape* unpadded = unpadded_shape(operand);
  const int64_t floats =
      unpadded != nullptr ? element_count(*unpadded) : operand.bytes() / byte_size(operand.dtype);
  return {arrays_[static_cast<int>(array)].as() + operand.offset, bytes_of<float>(floats)};
}

void ResidentState::require_room_for_copies(const Schedule& schedule) const {
  std::set<CopyKey> added;
  int64_t bytes = 0;
  for (const Instruction& instruction : schedule.instructions) {
    for (const Operand& input : instruction.inputs) {
      if (input.is_weight_copy && !copies_.contains(key_of(input)) &&
          added.insert(key_of(input)).second) {
        bytes += input.bytes();
      }
    }
  }
  if (const int64_t room = usable_memory(); bytes > room) {
    refuse(
        "the 16-bit or reordered copies of the model's weights need {} of GPU memory, but {} is "
        "left beside its state; use a smaller model or a larger GPU",
        bytes_text(bytes), bytes_text(room));
  }
}

void ResidentState::keep_copy_for(const Operand& operand) {
  if (!operand.is_weight_copy || copies_.contains(key_of(operand))) {
    return;
  }
  Memory memory = Memory::on_device(operand.bytes());
  if (unpadded_shape(operand) != nullptr) {
    stream_.clear(memory.as(), memory.bytes());  // once: fill() never writes the padding
  }
  fill(copies_[key_of(operand)] = {operand, std::move(memory)});
  refill_ = {};
}

AnyArray ResidentState::locate(const Operand& operand) const {
  if (!operand.is_weight_copy) {
    return master_of(operand);
  }
  return {copies_.at(key_of(operand)).memory.as(), operand.bytes(), operand.dtype};
}

void ResidentState::fill(const WeightCopy& copy) const {
  const Operand& operand = copy.operand;
  if (const Shape* unpadded = unpadded_shape(operand)) {
    const StridedCopy from_corner({*unpadded, operand.strides}, "");
    from_corner.reversed().enqueue(stream_, master_of(operand), locate(operand));
    return;
  }
  reformat(stream_, operand.shape, MemoryFormat::row_major, master_of(operand), operand.format(),
           locate(operand));
}

void ResidentState::refresh_copies() {
  if (!std::exchange(copies_are_stale_, false) || copies_.empty()) {
    return;
  }
  if (refill_.get() == nullptr) {
    refill_ = stream_.capture([&] {
      for (const auto& [key, copy] : copies_) {
        fill(copy);
      }
    });
  }
  stream_.replay(refill_);
}

// A copy to or from pageable memory blocks, so both of these first wait under the hang timeout.
void ResidentState::copy_out(StateArray array, int64_t offset, std::span<float> values) const {
  wait_(stream_);
  stream_.download(values.data(), data(array) + offset, bytes_of<float>(std::ssize(values)));
  wait_(stream_);
}

void ResidentState::copy_in(StateArray array, int64_t offset, std::span<const float> values) {
  wait_(stream_);
  stream_.upload(data(array) + offset, values.data(), bytes_of<float>(std::ssize(values)));
  wait_(stream_);
  copies_are_stale_ = true;
}

// `range` counts from the rank's own parameters.
UpdateArrays ResidentState::update_arrays(const ParamGroup& run, Range range,
                                          float* gradient) const {
  const int needed = std::visit([](auto rule) { return rule.slots; }, run.rule);
  if (std::cmp_greater(needed, layout_.slots())) {
    fail("the optimizer needs {} slots, but the state has {}", needed, layout_.slots());
  }
  const auto part = [&](float* own) { return array_of(own + range.first, range.count); };
  UpdateArrays arrays = {part(gradient), chunks_.as<ChunkInfo>() + range.first / floats_per_chunk,
                         part(own_parameters().data)};
  for (int slot = 0; slot < needed; ++slot) {
    arrays.slots[slot] = part(data(slot_array(slot)));
  }
  return arrays;
}

void ResidentState::apply_layerwise_rules(LayerwiseStage stage, const Update& update,
                                          float* gradient) const {
  const auto part_at = [&](int64_t element) {
    return std::ranges::lower_bound(parts_, element, {}, &TensorPart::first) - parts_.begin();
  };
  for (const ParamGroup& run : update.runs) {
    const Range own = own_part_of(run, layout_.own());
    apply_layerwise_rule(stream_, stage,
                         {part_at(own.first), part_at(own.end()) - part_at(own.first)}, run.rule,
                         update, update_arrays(run, {0, layout_.own().count}, gradient),
                         parts_on_device_.as<TensorPart>(), part_squares_.as<PartSquares>());
  }
}

AveragedArrays ResidentState::averaged_arrays() const {
  return {own_parameters(), data(StateArray::buffers),
          array_of(data(StateArray::average), layout_.own().count), moments_.as<RunningMoments>(),
          count_of<RunningMoments>(moments_)};
}

void ResidentState::update(const Update& update, float* gradient, const uint64_t* totals) {
  for (const ParamGroup& run : update.runs) {
    const Range own = own_part_of(run, layout_.own());
    apply_update(stream_, own.count, run.rule, update, update_arrays(run, own, gradient));
  }
  if (std::ranges::any_of(update.runs, is_layerwise)) {
    stream_.clear(part_squares_.as(), part_squares_.bytes());
    apply_layerwise_rules(LayerwiseStage::measure, update, gradient);
    if (layout_.is_sharded()) {
      comm_.merge(part_squares_.as<PartSquares>(), std::ssize(parts_));
    }
    apply_layerwise_rules(LayerwiseStage::update, update, gradient);
  }
  if (!update.ends_step) {
    return;
  }
  move_moments(stream_, count_of<RunningMoments>(moments_), moments_.as<RunningMoments>(), totals,
               data(StateArray::buffers));
  if (update.average_share > 0) {
    move_average(stream_, averaged_arrays(), update.average_share);
  }
  spread_weights();
}

void ResidentState::swap_average() {
  cuda::swap_average(stream_, averaged_arrays());
  spread_weights();
}

// To the other ranks, and into the copies.
void ResidentState::spread_weights() {
  if (layout_.is_sharded()) {
    const Range all = {0, layout_.floats(StateArray::parameters)};
    for (const auto [range, owner] : layout_.parts(StateArray::parameters, all)) {
      comm_.broadcast(data(StateArray::parameters) + range.first, range.count, owner);
    }
    // No collective stays open while the host goes on to its own, which may wait for another rank.
    wait_(stream_);
  }
  copies_are_stale_ = true;
  refresh_copies();
}

}  // namespace lockstep::cuda
