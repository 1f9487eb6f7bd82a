#include "lockstep/checkpoint/state.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "checkpoint/state_dict.hpp"

namespace lockstep {
namespace {

// Leaves `flat` as it is if the checkpoint lacks the tensor.
void restore(const Checkpoint& checkpoint, const std::string& name, const TensorSpec& tensor,
             std::vector<float>& flat) {
  const auto found = std::ranges::find(checkpoint.state, name, &NamedTensor::name);
  if (found != checkpoint.state.end() && found->tensor.shape == tensor.shape &&
      found->tensor.dtype == DType::f32) {
    copy_in(found->view(), tensor, flat);
  }
}

}  // namespace

bool is_finite(const ModelState& state) {
  const auto finite = [](const std::vector<float>& values) {
    return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
  };
  return finite(state.parameters) && finite(state.buffers);
}

std::string weights_hash(const ModelSpec& spec, const ModelState& state) {
  const int64_t step = 0;
  return state_hash(step, name_tensors(spec, state, {}, step));
}

ModelState restored_state(const Model& model, const std::vector<SlotSpec>& slots,
                          const Checkpoint& checkpoint) {
  StateDict tensors;
  for (const TensorView& tensor : model_tensors(checkpoint)) {
    tensors[tensor.name] = tensor;
  }
  Mismatches mismatches;
  ModelState state = load_state_dict(model.spec(), std::move(tensors), {}, mismatches);
  refuse_mismatches(checkpoint.path, mismatches, mismatch_advice(model));
  add_initial_slots(state, slots);
  for (const TensorSpec& parameter : model.spec().parameters) {
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      restore(checkpoint, slot_name(parameter, slots[slot]), parameter, state.slots[slot]);
    }
  }
  restart_average(model.spec(), state);
  for (const TensorSpec& tensor : model.spec().averaged_tensors()) {
    restore(checkpoint, average_prefix + tensor.name, tensor, state.average);
  }
  return state;
}

void use_average(Checkpoint& checkpoint) {
  std::map<std::string, Tensor*> weights;
  for (auto& [name, tensor] : checkpoint.state) {
    weights[name] = &tensor;
  }
  for (const auto& [name, tensor] : checkpoint.state) {
    if (name.starts_with(average_prefix)) {
      if (Tensor* raw = weights[model_prefix + name.substr(average_prefix.size())]) {
        *raw = tensor;
      }
    }
  }
}

void broadcast_state(World& world, const ModelSpec& spec, size_t slots, ModelState& state) {
  const auto share = [&](std::vector<float>& values, int64_t floats) {
    values.resize(floats);
    world.broadcast(std::as_writable_bytes(std::span(values)));
  };
  share(state.parameters, spec.parameter_floats);
  share(state.buffers, spec.buffer_floats);
  // A state without an average stays without one, as for inference.
  uint32_t has_average = state.average.empty() ? 0 : 1;
  world.max({&has_average, 1});
  share(state.average, has_average * spec.average_floats);
  state.slots.resize(slots);
  for (std::vector<float>& slot : state.slots) {
    share(slot, spec.parameter_floats);
  }
}

std::vector<TensorView> model_tensors(const Checkpoint& checkpoint) {
  std::vector<TensorView> views;
  for (const NamedTensor& tensor : checkpoint.state) {
    if (tensor.name.starts_with(model_prefix)) {
      views.push_back(tensor.view());
      views.back().name.erase(0, model_prefix.size());
    }
  }
  return views;
}

}  // namespace lockstep
