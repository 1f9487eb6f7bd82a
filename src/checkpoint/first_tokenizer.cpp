#include "lockstep/checkpoint/first_tokenizer.hpp"

#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/checkpoint/weight_notes.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/data/tokenizer.hpp"
#include "lockstep/formats/safetensors.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/nn/model.hpp"

namespace lockstep {
namespace {

bool reads_text(const ModelRecipe& recipe) {
  // An imported model's needs are known only with its assets.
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
    // The reader of the weights says what is wrong with it.
    return {};
  }
}

}  // namespace

Assets first_tokenizer(World& world, const ModelRecipe& recipe) {
  Assets found;
  world.on_root([&] { found = assets_of_first_weights(recipe); });
  // Token numbers stand for no text, so the recipe may say which they are.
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
  return tokenizer;
}

}  // namespace lockstep
