// The state that a run starts with: from the seed, from --init-from, or from its own checkpoint.

#include "lockstep/checkpoint/state.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <iterator>
#include <set>
#include <utility>

#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/tokenizer.hpp"
#include "lockstep/formats/input_file.hpp"
#include "lockstep/formats/safetensors.hpp"
#include "lockstep/models/registry.hpp"

namespace lockstep {
namespace {

using StateDict = std::map<std::string, TensorView>;

// One line for each tensor that does not fit the model, starting with its name. All are collected
// before refusing, so that one message shows everything to correct.
using Mismatches = std::vector<std::string>;

void copy_in(const TensorView& from, const TensorSpec& to, std::vector<float>& flat) {
  std::memcpy(flat.data() + to.offset, from.bytes.data(), from.bytes.size());
}

// As PyTorch's strict load_state_dict(), except that the tensors in `skipped` stay zero.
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

void add_initial_slots(ModelState& state, const std::vector<SlotSpec>& slots) {
  for (const SlotSpec& slot : slots) {
    state.slots.emplace_back(state.parameters.size(), slot.initial);
  }
}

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

// The path that --init-from means: itself, or the model.safetensors in a folder that is not a run.
std::string weights_path(const std::string& init_from) {
  std::error_code unreadable;
  const std::filesystem::path file = std::filesystem::path(init_from) / "model.safetensors";
  const bool is_model_folder =
      std::filesystem::exists(file, unreadable) && RunFolder(init_from).checkpoint_steps().empty();
  return is_model_folder ? file.string() : init_from;
}

struct SavedWeights {
  std::string origin;
  std::vector<NamedTensor> tensors;
  WeightNotes notes;
};

void refuse_other_formats(const std::string& path) {
  const std::string start =
      std::filesystem::is_regular_file(path) ? InputFile(path).text(0, 64) : "";
  if (is_git_lfs_pointer(start)) {
    refuse("--init-from {} is only a Git LFS pointer; fetch the weights with git lfs pull", path);
  }
  // torch.save writes a zip archive, and older releases a bare pickle.
  if (start.starts_with("PK") || start.starts_with("\x80\x02")) {
    refuse(
        "--init-from {} is neither safetensors nor a checkpoint. If PyTorch saved it, convert it: "
        "safetensors.torch.save_file(torch.load(FILE), 'weights.safetensors')",
        path);
  }
}

SavedWeights read_saved_weights(const std::string& path) {
  if (is_safetensors(path)) {
    return {path, read_safetensors(path), read_safetensors_metadata(path)};
  }
  refuse_other_formats(path);
  std::vector<std::string> faults;
  Checkpoint checkpoint = open_run(path, faults);
  if (!faults.empty()) {
    refuse("{}. To start from an older checkpoint, name it: --init-from {}", faults[0],
           checkpoint.path);
  }
  SavedWeights saved = {checkpoint.path, {}, weight_notes(checkpoint.record)};
  for (auto& [name, tensor] : checkpoint.state) {
    if (name.starts_with(model_prefix)) {
      saved.tensors.push_back({name.substr(model_prefix.size()), std::move(tensor)});
    }
  }
  return saved;
}

FirstWeights read_weights(const Model& model, const std::string& init_from) {
  const ModelSpec& spec = model.spec();
  SavedWeights saved = read_saved_weights(weights_path(init_from));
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
  first.state = load_state_dict(spec, std::move(tensors), fresh, mismatches);
  const bool only_head = std::ranges::all_of(mismatches, in_head);
  refuse_mismatches(
      saved.origin, mismatches,
      only_head ? "add --replace-head to start the last layer afresh" : mismatch_advice(model));
  std::ranges::copy(check_noted_options(saved.notes, model.recipe(), saved.origin),
                    std::back_inserter(first.warnings));
  // Hashed while the fresh tensors are still zero, so that the hash does not depend on the seed.
  first.hash = weights_hash(spec, first.state);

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
  std::string hash = weights_hash(model.spec(), state);
  return {std::move(state), std::move(hash), model.traits().calibrated};
}

bool reads_text(const ModelRecipe& recipe) {
  // data_needs() would need an imported model's assets, which are not loaded yet.
  if (recipe.is_onnx()) {
    return recipe.text.context > 0;
  }
  const SampleKind samples = data_needs(recipe, {}).samples;
  return samples == SampleKind::text || samples == SampleKind::parallel_text;
}

Assets assets_of_first_weights(const ModelRecipe& recipe) {
  if (recipe.init_from.empty() || !reads_text(recipe)) {
    return {};
  }
  const std::string path = weights_path(recipe.init_from);
  if (is_safetensors(path)) {
    return noted_tokenizer(read_safetensors_metadata(path), path);
  }
  try {
    std::vector<std::string> faults;
    return open_run(path, faults).record.assets;
  } catch (const Error&) {
    // first_weights() reads the same file, and reports the error.
    return {};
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

FirstWeights first_weights(const Model& model, const Recipe& recipe) {
  const std::string& file = recipe.model.init_from;
  if (recipe.model.replace_head && !file.empty() && model.traits().head.empty()) {
    refuse("--model {} has no last layer of its own to replace; leave --replace-head out",
           recipe.model.name);
  }
  FirstWeights first = file.empty() ? seeded_weights(model) : read_weights(model, file);
  if (!is_finite(first.state)) {
    refuse("--init-from {} holds NaN or infinite weights", file);
  }
  if (!recipe.model.init_hash.empty() && recipe.model.init_hash != first.hash) {
    refuse(
        "--init-from {} no longer holds the weights that this recipe started from; name the file "
        "that does, or drop init-hash to take these",
        file);
  }
  add_initial_slots(first.state, optimizer_slots(recipe.optimizer));
  return first;
}

Inheritance inherit_from_weights(World& world, const Recipe& whole) {
  const ModelRecipe& recipe = whole.model;
  Assets found;
  world.on_root([&] { found = assets_of_first_weights(recipe); });
  // A run on raw token ids has no real tokenizer, so the new recipe may name one.
  if (found[tokenizer_kind_asset] == "ids" &&
      (!recipe.text.tokenizer.empty() || recipe.text.tokens == "bytes")) {
    found.clear();
  }
  Assets tokenizer;
  for (const std::string& name : {tokenizer_kind_asset, tokenizer_asset}) {
    world.broadcast(found[name]);
    if (!found[name].empty()) {
      tokenizer[name] = found[name];
    }
  }
  return {tokenizer};
}

}  // namespace lockstep
