#include "lockstep/checkpoint/state.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "checkpoint/state_dict.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/tokenizer.hpp"

namespace lockstep {
namespace {

void copy_in(const TensorView& from, const TensorSpec& to, std::vector<float>& flat) {
  std::memcpy(flat.data() + to.offset, from.bytes.data(), from.bytes.size());
}

std::string mismatch_advice(const Model& model) {
  if (model.assets().contains(tokenizer_kind_asset)) {
    return "check --model and its options, and for the token table --tokenizer and --vocabulary";
  }
  return model.classifies() ? "check --model, its options and --classes"
                            : "check --model, its options and the shapes of the data";
}

}  // namespace

ModelState load_state_dict(const ModelSpec& spec, StateDict tensors,
                           const std::set<std::string>& skipped, Mismatches& mismatches) {
  const auto load = [&](const std::vector<TensorSpec>& wanted, int64_t floats) {
    std::vector<float> flat(floats);
    for (const TensorSpec& tensor : wanted) {
      const auto found = tensors.extract(tensor.name);
      if (skipped.contains(tensor.name)) {
        continue;
      }
      if (found.empty()) {
        mismatches.push_back(tensor.name + " is missing");
      } else if (found.mapped().shape != tensor.shape) {
        mismatches.push_back(fmt::format("{} is {}, but the model's is {}", tensor.name,
                                         shape_text(found.mapped().shape),
                                         shape_text(tensor.shape)));
      } else if (found.mapped().dtype != DType::f32) {
        mismatches.push_back(tensor.name + " holds integers");
      } else {
        copy_in(found.mapped(), tensor, flat);
      }
    }
    return flat;
  };
  ModelState state = {load(spec.parameters, spec.parameter_floats),
                      load(spec.buffers, spec.buffer_floats)};
  for (const std::string& counter : spec.step_counters) {
    tensors.erase(counter);
  }
  for (const auto& [name, unexpected] : tensors) {
    mismatches.push_back(name + " is not in the model");
  }
  return state;
}

void refuse_mismatches(const Model& model, const std::string& origin, const Mismatches& mismatches,
                       const std::string& advice) {
  if (!mismatches.empty()) {
    refuse("{} does not fit the model; {}:\n  {}", origin,
           advice.empty() ? mismatch_advice(model) : advice, join(mismatches, "\n  "));
  }
}

void add_initial_slots(ModelState& state, const std::vector<SlotSpec>& slots) {
  for (const SlotSpec& slot : slots) {
    state.slots.emplace_back(state.parameters.size(), slot.initial);
  }
}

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
  refuse_mismatches(model, checkpoint.path, mismatches);
  add_initial_slots(state, slots);
  for (const TensorSpec& parameter : model.spec().parameters) {
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      const auto found = std::ranges::find(checkpoint.state, slot_name(parameter, slots[slot]),
                                           &NamedTensor::name);
      if (found != checkpoint.state.end() && found->tensor.shape == parameter.shape &&
          found->tensor.dtype == DType::f32) {
        copy_in(found->view(), parameter, state.slots[slot]);
      }
    }
  }
  return state;
}

void broadcast_state(World& world, const ModelSpec& spec, size_t slots, ModelState& state) {
  const auto share = [&](std::vector<float>& values, int64_t floats) {
    values.resize(floats);
    world.broadcast(std::as_writable_bytes(std::span(values)));
  };
  share(state.parameters, spec.parameter_floats);
  share(state.buffers, spec.buffer_floats);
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
