#include "checkpoint/state_dict.hpp"

#include <cstring>

#include "lockstep/core/text.hpp"
#include "lockstep/data/tokenizer.hpp"

namespace lockstep {

StateDict match_state_dict(const ModelSpec& spec, StateDict tensors,
                           const std::set<std::string>& skipped, Mismatches& mismatches) {
  StateDict fitting;
  for (const std::vector<TensorSpec>* wanted : {&spec.parameters, &spec.buffers}) {
    for (const TensorSpec& tensor : *wanted) {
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
        fitting[tensor.name] = found.mapped();
      }
    }
  }
  for (const std::string& counter : spec.step_counters) {
    tensors.erase(counter);
  }
  for (const auto& [name, unexpected] : tensors) {
    mismatches.push_back(name + " is not in the model");
  }
  return fitting;
}

ModelState load_state_dict(const ModelSpec& spec, const StateDict& tensors) {
  const auto load = [&](const std::vector<TensorSpec>& wanted, int64_t floats) {
    std::vector<float> flat(floats);
    for (const TensorSpec& tensor : wanted) {
      if (const auto found = tensors.find(tensor.name); found != tensors.end()) {
        const std::span<const std::byte> bytes = found->second.bytes;
        std::memcpy(flat.data() + tensor.offset, bytes.data(), bytes.size());
      }
    }
    return flat;
  };
  return {load(spec.parameters, spec.parameter_floats), load(spec.buffers, spec.buffer_floats)};
}

std::string mismatch_advice(const Model& model) {
  if (model.assets().contains(tokenizer_kind_asset)) {
    return "check --model and its options, and for the token table --tokenizer and --vocabulary";
  }
  return model.classifies() ? "check --model, its options and --classes"
                            : "check --model, its options and the shapes of the data";
}

void refuse_mismatches(const std::string& origin, const Mismatches& mismatches,
                       const std::string& advice) {
  if (!mismatches.empty()) {
    refuse("{} does not fit the model; {}:\n  {}", origin, advice, join(mismatches, "\n  "));
  }
}

}  // namespace lockstep
