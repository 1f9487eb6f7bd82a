#include "checkpoint/saved_weights.hpp"

#include <filesystem>
#include <utility>

#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/config/layout.hpp"
#include "lockstep/formats/input_file.hpp"
#include "lockstep/formats/safetensors.hpp"

namespace lockstep {
namespace {

// The path that --init-from means: itself, or the model.safetensors in a folder that is not a run.
std::string weights_path(const std::filesystem::path& init_from) {
  std::error_code unreadable;
  const std::filesystem::path file = init_from / "model.safetensors";
  const bool has_file = std::filesystem::exists(file, unreadable);
  const bool has_config = std::filesystem::exists(init_from / "config.json", unreadable);
  if (!(has_file || has_config) || !RunFolder(init_from).checkpoint_steps().empty()) {
    return init_from;
  }
  if (!has_file) {
    refuse("--init-from {} has no model.safetensors; save its weights as that one file",
           init_from.string());
  }
  return file;
}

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

SavedWeights checkpoint_weights(const std::string& path, bool with_values) {
  refuse_other_formats(path);
  std::vector<std::string> faults;
  Checkpoint checkpoint = open_run(path, faults);
  if (!faults.empty()) {
    refuse("{}. To start from an older checkpoint, name it: --init-from {}", faults[0],
           checkpoint.path);
  }
  use_average(checkpoint);
  const RunRecord& record = checkpoint.record;
  SavedWeights saved = {checkpoint.path, {}, {record.recipe, record.schema}};
  if (record.assets.contains(tokenizer_kind_asset) && record.assets.contains(tokenizer_asset)) {
    saved.description.tokenizer = {{tokenizer_kind_asset, record.assets.at(tokenizer_kind_asset)},
                                   {tokenizer_asset, record.assets.at(tokenizer_asset)}};
  }
  for (const LazyTensor& tensor :
       with_values ? model_tensors(checkpoint) : std::vector<LazyTensor>()) {
    saved.tensors.push_back({tensor.name, tensor.load()});
  }
  return saved;
}

// An export describes itself, so a config.json beside it belongs to other weights. An ONNX graph
// states its own architecture, and may normalise its own input.
WeightDescription describe_safetensors(const std::string& path, const ModelRecipe& recipe) {
  if (auto noted = parse_weight_notes(read_safetensors_metadata(path), path)) {
    return std::move(*noted);
  }
  return recipe.is_file() ? WeightDescription() : read_pretrained_config(path, recipe);
}

}  // namespace

SavedWeights read_saved_weights(const ModelRecipe& recipe) {
  const std::string path = weights_path(recipe.init_from);
  if (is_safetensors(path)) {
    return {path, read_safetensors(path), describe_safetensors(path, recipe)};
  }
  return checkpoint_weights(path, true);
}

WeightDescription describe_weights(const ModelRecipe& recipe) {
  const std::string path = weights_path(recipe.init_from);
  WeightDescription description = is_safetensors(path)
                                      ? describe_safetensors(path, recipe)
                                      : checkpoint_weights(path, false).description;
  // No weight of a transformer depends on --context, which only left long pairs out of its data.
  if (counts_tokens(description.recipe)) {
    description.recipe.model.text.context = 0;
  }
  return description;
}

}  // namespace lockstep
