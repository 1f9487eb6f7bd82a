// The state that a new run starts with: from the seed, or from --init-from.

#include <algorithm>
#include <iterator>
#include <utility>

#include "checkpoint/saved_weights.hpp"
#include "checkpoint/state_dict.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

bool is_in_head(const Model& model, const std::string& name) {
  return !model.traits().head.empty() && name.starts_with(model.traits().head);
}

// A file may hold a tied tensor under either of its names, or under both.
void merge_aliases(const Model& model, StateDict& tensors, Mismatches& mismatches) {
  for (const auto& [alias, name] : model.traits().aliases) {
    const auto aliased = tensors.extract(alias);
    if (aliased.empty()) {
      continue;
    }
    const TensorView& first = tensors.try_emplace(name, aliased.mapped()).first->second;
    if (first.shape != aliased.mapped().shape ||
        !std::ranges::equal(first.bytes, aliased.mapped().bytes)) {
      mismatches.push_back(
          fmt::format("{} differs from {}, to which the model ties it", alias, name));
    }
  }
}

std::vector<std::string> tensor_names(const ModelSpec& spec) {
  std::vector<std::string> names;
  for (const std::vector<TensorSpec>* tensors : {&spec.parameters, &spec.buffers}) {
    std::ranges::transform(*tensors, std::back_inserter(names), &TensorSpec::name);
  }
  return names;
}

// DistributedDataParallel and torch.compile prefix every name that they save, in either order.
void strip_wrappers(const ModelSpec& spec, std::vector<NamedTensor>& tensors) {
  const std::vector<std::string> own = tensor_names(spec);
  for (const std::string_view prefix : {"module.", "_orig_mod.", "module."}) {
    const auto has_prefix = [&](const std::string& name) { return name.starts_with(prefix); };
    if (std::ranges::all_of(tensors, has_prefix, &NamedTensor::name) &&
        std::ranges::none_of(own, has_prefix)) {
      for (NamedTensor& tensor : tensors) {
        tensor.name.erase(0, prefix.size());
      }
    }
  }
}

void warn_of_frozen_head(const Model& model, std::vector<std::string>& warnings) {
  std::vector<std::string> frozen;
  for (const TensorSpec& buffer : model.spec().buffers) {
    if (buffer.frozen && is_in_head(model, buffer.name)) {
      frozen.push_back(buffer.name);
    }
  }
  if (!frozen.empty()) {
    warnings.push_back(fmt::format(
        "--freeze keeps the random values that --replace-head gives to {}; narrow its patterns to "
        "train the new head",
        join(frozen, " and ")));
  }
}

// Numbers do not say whether fewer labels are some of the head's classes, or other ones.
std::string head_advice(const Model& model, const StateDict& tensors) {
  std::string advice = "add --replace-head to start the last layer afresh";
  const auto weight = tensors.find(model.traits().head + "weight");
  if (model.classifies() && weight != tensors.end() && !weight->second.shape.empty() &&
      weight->second.shape[0] > model.shapes().output.at(0)) {
    advice += fmt::format(", or --classes {} if the labels are some of its classes",
                          weight->second.shape[0]);
  }
  return advice;
}

// These options are inherited unless they are stated, so only a stated value can differ.
void warn_of_other_options(const SavedWeights& saved, const Recipe& recipe,
                           std::vector<std::string>& warnings) {
  const std::set<std::string> options = {"bn-epsilon", "vq-norm", "mean", "std"};
  for (const auto& [name, trained, stated] : recipe_changes(saved.description.recipe, recipe)) {
    if (options.contains(name) && !trained.empty() && !stated.empty()) {
      warnings.push_back(
          fmt::format("--{} is {} as stated, although the weights of {} were trained with {}", name,
                      stated, saved.origin, trained));
    }
  }
}

FirstWeights read_weights(const Model& model, const ModelRecipe& recipe) {
  const ModelSpec& spec = model.spec();
  SavedWeights saved = read_saved_weights(recipe);
  strip_wrappers(spec, saved.tensors);
  model.adapt_weights(saved.tensors);
  StateDict tensors;
  for (const NamedTensor& tensor : saved.tensors) {
    tensors[tensor.name] = tensor.view();
  }
  const auto in_head = [&](const std::string& name) { return is_in_head(model, name); };
  Mismatches mismatches;
  merge_aliases(model, tensors, mismatches);

  FirstWeights first;
  std::ranges::copy_if(model.traits().calibrated, std::back_inserter(first.to_calibrate),
                       [&](const std::string& name) { return !tensors.contains(name); });
  // These tensors are initialised from the seed rather than loaded.
  std::set<std::string> fresh(first.to_calibrate.begin(), first.to_calibrate.end());
  if (model.recipe().model.replace_head) {
    std::erase_if(tensors, [&](const auto& entry) { return in_head(entry.first); });
    std::ranges::copy_if(tensor_names(spec), std::inserter(fresh, fresh.end()), in_head);
    warn_of_frozen_head(model, first.warnings);
  }
  first.state = load_state_dict(spec, match_state_dict(spec, tensors, fresh, mismatches));
  const bool only_head = std::ranges::all_of(mismatches, in_head);
  refuse_mismatches(saved.origin, mismatches,
                    only_head ? head_advice(model, tensors) : mismatch_advice(model));
  warn_of_other_options(saved, model.recipe(), first.warnings);
  // Hashed while the fresh tensors are still zero, so that the hash does not depend on the seed.
  first.hash = state_hash(0, name_weights(spec, first.state));

  if (!fresh.empty()) {
    ModelState seeded = model.initial_state();
    for (const std::string& name : fresh) {
      std::ranges::copy(tensor_in(seeded, spec, name), tensor_in(first.state, spec, name).begin());
    }
  }
  return first;
}

FirstWeights seeded_weights(const Model& model) {
  ModelState state = model.initial_state();
  std::string hash = state_hash(0, name_weights(model.spec(), state));
  return {std::move(state), std::move(hash), model.traits().calibrated};
}

}  // namespace

FirstWeights first_weights(const Model& model, const Recipe& recipe) {
  const std::string& file = recipe.model.init_from;
  if (recipe.model.replace_head && !file.empty() && model.traits().head.empty()) {
    refuse("--model {} has no last layer of its own to replace; leave --replace-head out",
           recipe.model.name);
  }
  FirstWeights first = file.empty() ? seeded_weights(model) : read_weights(model, recipe.model);
  if (!is_finite(first.state)) {
    refuse("--init-from {} holds NaN or infinite weights", file);
  }
  if (!recipe.model.init_hash.empty() && recipe.model.init_hash != first.hash) {
    refuse(
        "--init-from {} no longer holds the weights that this recipe started from; name the file "
        "that does, or drop init-hash to take these",
        file);
  }
  return first;
}

}  // namespace lockstep
