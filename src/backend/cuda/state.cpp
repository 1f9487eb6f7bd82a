#include "backend/cuda/state.hpp"

#include <algorithm>
#include <set>

#include "backend/cuda/copies.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::cuda {
namespace {

std::vector<ChunkInfo> chunks_of(const ModelSpec& spec) {
  std::vector<ChunkInfo> chunks(spec.parameter_floats / floats_per_chunk);
  for (const TensorSpec& parameter : spec.parameters) {
    for (int64_t done = 0; done < parameter.size(); done += floats_per_chunk) {
      const auto floats = static_cast<uint8_t>(std::min(floats_per_chunk, parameter.size() - done));
      chunks[(parameter.offset + done) / floats_per_chunk] = {floats, parameter.decays};
    }
  }
  return chunks;
}

std::vector<TensorPart> parts_of(const ModelSpec& spec) {
  std::vector<TensorPart> parts;
  for (const TensorSpec& tensor : spec.parameters) {
    const auto first_part = static_cast<int32_t>(parts.size());
    const auto count = static_cast<int32_t>(ceil_div(tensor.size(), TensorPart::max_floats));
    for (int64_t done = 0; done < tensor.size(); done += TensorPart::max_floats) {
      const auto floats =
          static_cast<int32_t>(std::min(TensorPart::max_floats, tensor.size() - done));
      parts.push_back({tensor.offset + done, floats, first_part, count, tensor.decays});
    }
  }
  return parts;
}

template <class T>
int64_t count_of(const Memory& memory) {
  return memory.bytes() / int64_t{sizeof(T)};
}

}  // namespace

int64_t ResidentState::device_bytes(const ModelState& state) {
  const size_t floats = state.parameters.size() * (1 + state.slots.size()) + state.buffers.size() +
                        state.average.size();
  return static_cast<int64_t>(floats * sizeof(float));
}

ResidentState::ResidentState(const ModelSpec& spec, const ModelState& state, const Stream& stream,
                             Wait wait)
    : stream_(stream),
      wait_(std::move(wait)),
      parameters_(uploaded(state.parameters)),
      buffers_(uploaded(state.buffers)),
      chunks_(uploaded(chunks_of(spec))),
      moments_(uploaded(spec.moments)),
      average_(uploaded(state.average)),
      parts_(parts_of(spec)),
      parts_on_device_(uploaded(parts_)),
      part_squares_(Memory::on_device(bytes_of<PartSquares>(std::ssize(parts_)))) {
  for (const std::vector<float>& slot : state.slots) {
    slots_.push_back(uploaded(slot));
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
  const Memory& flat = operand.region == Region::parameters ? parameters_
                       : operand.region == Region::buffers  ? buffers_
                                                            : slots_.at(1);
  const Shape* unpadded = unpadded_shape(operand);
  const int64_t floats =
      unpadded != nullptr ? element_count(*unpadded) : operand.bytes() / byte_size(operand.dtype);
  return {flat.as() + operand.offset, bytes_of<float>(floats)};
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

void ResidentState::refill_copies() {
  if (copies_.empty()) {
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

void ResidentState::store(ModelState& state) const {
  // A copy into pageable memory blocks, so first wait under the hang timeout.
  wait_(stream_);
  const auto download = [&](const Memory& memory, std::vector<float>& values) {
    values.resize(count_of<float>(memory));
    stream_.download(values.data(), memory.as(), memory.bytes());
  };
  download(parameters_, state.parameters);
  download(buffers_, state.buffers);
  download(average_, state.average);
  state.slots.resize(slots_.size());
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    download(slots_[slot], state.slots[slot]);
  }
  wait_(stream_);
}

void ResidentState::replace(const ModelState& state) {
  wait_(stream_);
  stream_.upload(parameters_.as(), state.parameters.data(), parameters_.bytes());
  stream_.upload(buffers_.as(), state.buffers.data(), buffers_.bytes());
  stream_.upload(average_.as(), state.average.data(), average_.bytes());
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    stream_.upload(slots_[slot].as(), state.slots.at(slot).data(), slots_[slot].bytes());
  }
  refill_copies();
  wait_(stream_);
}

void ResidentState::update_run(const ParamGroup& run, const Update& update, float* gradient) {
  const int needed = std::visit([](auto rule) { return rule.slots; }, run.rule);
  if (needed > std::ssize(slots_)) {
    fail("the optimizer needs {} slots, but the state has {}", needed, slots_.size());
  }
  const int64_t first = is_layerwise(run) ? 0 : run.first;
  const int64_t count = std::min(run.end, count_of<float>(parameters_)) - first;
  const auto part = [&](float* flat) { return array_of(flat + first, count); };
  UpdateArrays arrays = {part(gradient), chunks_.as<ChunkInfo>() + first / floats_per_chunk,
                         part(parameters_.as<float>())};
  for (int slot = 0; slot < needed; ++slot) {
    arrays.slots[slot] = part(slots_[slot].as<float>());
  }
  if (!is_layerwise(run)) {
    apply_update(stream_, count, run.rule, update, arrays);
    return;
  }
  const auto part_at = [&](int64_t element) {
    return std::ranges::lower_bound(parts_, element, {}, &TensorPart::first) - parts_.begin();
  };
  apply_layerwise_update(stream_, part_at(run.first), part_at(run.end), run.rule, update, arrays,
                         parts_on_device_.as<TensorPart>(), part_squares_.as<PartSquares>());
}

AveragedArrays ResidentState::averaged_arrays() const {
  const int64_t floats = count_of<float>(parameters_);
  return {array_of(parameters(), floats), buffers_.as<float>(),
          array_of(average_.as<float>(), floats), moments_.as<RunningMoments>(),
          count_of<RunningMoments>(moments_)};
}

void ResidentState::update(const Update& update, float* gradient, const uint64_t* totals) {
  for (const ParamGroup& run : update.runs) {
    update_run(run, update, gradient);
  }
  if (!update.ends_step) {
    return;
  }
  move_moments(stream_, count_of<RunningMoments>(moments_), moments_.as<RunningMoments>(), totals,
               buffers_.as<float>());
  if (update.average_share > 0) {
    move_average(stream_, averaged_arrays(), update.average_share);
  }
  refill_copies();
}

void ResidentState::swap_average() {
  cuda::swap_average(stream_, averaged_arrays());
  refill_copies();
}

}  // namespace lockstep::cuda
