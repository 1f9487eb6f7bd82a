#include "lockstep/checkpoint/state.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/checkpoint/weight_notes.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/tokenizer.hpp"
#include "lockstep/formats/input_file.hpp"
#include "lockstep/formats/safetensors.hpp"

namespace lockstep {
namespace {

void copy_in(const TensorView& from, const TensorSpec& to, std::vector<float>& flat) {
  std::memcpy(flat.data() + to.offset, from.bytes.data(), from.bytes.size());
}

using TensorsByName = std::map<std::string, TensorView>;

TensorsByName by_name(const std::vector<TensorView>& tensors) {
  TensorsByName named;
  for (const TensorView& tensor : tensors) {
    named[tensor.name] = tensor;
  }
  return named;
}

bool is_in_head(const Model& model, const std::string& name) {
  return !model.traits().head.empty() && name.starts_with(model.traits().head);
}

// All that keeps a file from loading, so that one look is enough to mend it.
struct Misfits {
  std::vector<std::string> lines;
  bool only_in_head = true;

  void add(const Model& model, const std::string& name, const std::string& fault) {
    lines.push_back(name + " " + fault);
    only_in_head = only_in_head && is_in_head(model, name);
  }

  void refuse_any(const std::string& origin, const std::string& advice) const {
    if (!lines.empty()) {
      refuse("{} does not fit the model; {}:\n  {}", origin, advice, join(lines, "\n  "));
    }
  }
};

std::string misfit_advice(const Model& model) {
  if (model.assets().contains(tokenizer_kind_asset)) {
    return "check --model and its options, and for the token table --tokenizer and --vocabulary";
  }
  return model.classifies() ? "check --model, its options and --classes"
                            : "check --model, its options and the shapes of the data";
}

// A file may hold a tied tensor under either of its names, or under both.
void merge_aliases(const Model& model, TensorsByName& tensors, Misfits& misfits) {
  for (const auto& [alias, name] : model.traits().aliases) {
    const auto twin = tensors.extract(alias);
    if (twin.empty()) {
      continue;
    }
    const TensorView& first = tensors.try_emplace(name, twin.mapped()).first->second;
    if (first.shape != twin.mapped().shape ||
        !std::ranges::equal(first.bytes, twin.mapped().bytes)) {
      misfits.add(model, alias, fmt::format("differs from {}, to which the model ties it", name));
    }
  }
}

// Takes the model's tensors from `unused`, except those named in `fresh`, which stay zero.
ModelState state_from(const Model& model, TensorsByName unused, const std::set<std::string>& fresh,
                      Misfits& misfits) {
  const auto take = [&](const std::vector<TensorSpec>& wanted, int64_t floats) {
    std::vector<float> flat(floats);
    for (const TensorSpec& tensor : wanted) {
      const auto found = unused.extract(tensor.name);
      if (fresh.contains(tensor.name)) {
        continue;
      }
      if (found.empty()) {
        misfits.add(model, tensor.name, "is missing");
      } else if (found.mapped().shape != tensor.shape) {
        misfits.add(model, tensor.name,
                    fmt::format("is {}, but the model's is {}", shape_text(found.mapped().shape),
                                shape_text(tensor.shape)));
      } else if (found.mapped().dtype != DType::f32) {
        misfits.add(model, tensor.name, "holds integers");
      } else {
        copy_in(found.mapped(), tensor, flat);
      }
    }
    return flat;
  };
  const ModelSpec& spec = model.spec();
  ModelState state = {take(spec.parameters, spec.parameter_floats),
                      take(spec.buffers, spec.buffer_floats)};
  for (const std::string& counter : spec.step_counters) {
    unused.erase(counter);
  }
  for (const auto& [name, tensor] : unused) {
    misfits.add(model, name, "is not in the model");
  }
  return state;
}

std::vector<std::string> tensor_names(const ModelSpec& spec) {
  std::vector<std::string> names;
  for (const std::vector<TensorSpec>* tensors : {&spec.parameters, &spec.buffers}) {
    std::ranges::transform(*tensors, std::back_inserter(names), &TensorSpec::name);
  }
  return names;
}

// DistributedDataParallel and torch.compile each put a word before every name that they save.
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

std::vector<std::string> frozen_in_head(const Model& model) {
  std::vector<std::string> names;
  for (const TensorSpec& buffer : model.spec().buffers) {
    if (buffer.frozen && is_in_head(model, buffer.name)) {
      names.push_back(buffer.name);
    }
  }
  return names;
}

// The hash is taken before the fresh tensors are filled, so it does not depend on the seed.
FirstWeights weights_from(const Model& model, TensorsByName tensors, const std::string& origin) {
  const ModelSpec& spec = model.spec();
  Misfits misfits;
  merge_aliases(model, tensors, misfits);

  FirstWeights first;
  std::ranges::copy_if(model.traits().calibrated, std::back_inserter(first.to_calibrate),
                       [&](const std::string& name) { return !tensors.contains(name); });
  std::set<std::string> fresh(first.to_calibrate.begin(), first.to_calibrate.end());
  if (model.recipe().model.replace_head) {
    std::erase_if(tensors, [&](const auto& entry) { return is_in_head(model, entry.first); });
    std::ranges::copy_if(tensor_names(spec), std::inserter(fresh, fresh.end()),
                         [&](const std::string& name) { return is_in_head(model, name); });
    if (const std::vector<std::string> frozen = frozen_in_head(model); !frozen.empty()) {
      first.warnings.push_back(fmt::format(
          "--freeze keeps the random values that --replace-head gives to {}; narrow its patterns "
          "to train the new head",
          join(frozen, " and ")));
    }
  }
  first.state = state_from(model, std::move(tensors), fresh, misfits);
  misfits.refuse_any(origin, misfits.only_in_head
                                 ? "add --replace-head to start the last layer afresh"
                                 : misfit_advice(model));
  first.hash = weights_hash(spec, first.state);

  if (!fresh.empty()) {
    ModelState seeded = model.initial_state();
    for (const std::string& name : fresh) {
      std::ranges::copy(tensor_in(seeded, spec, name), tensor_in(first.state, spec, name).begin());
    }
  }
  return first;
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
  SavedWeights saved = read_saved_weights(weights_path(init_from));
  strip_wrappers(model.spec(), saved.tensors);
  model.adapt_weights(saved.tensors);
  std::vector<TensorView> views(saved.tensors.size());
  std::ranges::transform(saved.tensors, views.begin(), &NamedTensor::view);
  FirstWeights first = weights_from(model, by_name(views), saved.origin);
  std::ranges::copy(check_noted_options(saved.notes, model.recipe(), saved.origin),
                    std::back_inserter(first.warnings));
  return first;
}

FirstWeights seeded_weights(const Model& model) {
  ModelState state = model.initial_state();
  std::string hash = weights_hash(model.spec(), state);
  return {std::move(state), std::move(hash), model.traits().calibrated};
}

void add_fresh_slots(ModelState& state, const std::vector<SlotSpec>& slots) {
  for (const SlotSpec& slot : slots) {
    state.slots.emplace_back(state.parameters.size(), slot.initial);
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

std::string weights_path(const std::string& init_from) {
  std::error_code unreadable;
  const std::filesystem::path file = std::filesystem::path(init_from) / "model.safetensors";
  const bool is_meant =
      std::filesystem::exists(file, unreadable) && RunFolder(init_from).checkpoint_steps().empty();
  return is_meant ? file.string() : init_from;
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
  add_fresh_slots(first.state, optimizer_slots(recipe.optimizer));
  return first;
}

ModelState starting_state(const Model& model, const Recipe& recipe) {
  return first_weights(model, recipe).state;
}

ModelState restored_state(const Model& model, const std::vector<SlotSpec>& slots,
                          const Checkpoint& checkpoint) {
  Misfits misfits;
  ModelState state = state_from(model, by_name(model_tensors(checkpoint)), {}, misfits);
  misfits.refuse_any(checkpoint.path, misfit_advice(model));
  add_fresh_slots(state, slots);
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

void share_state(World& world, const ModelSpec& spec, size_t slots, ModelState& state) {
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
