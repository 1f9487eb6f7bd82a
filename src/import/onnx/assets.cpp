#include "import/onnx/assets.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <mutex>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/import/onnx/onnx.hpp"

namespace lockstep::importing {
namespace {

const std::string graph_asset = "onnx-graph";
const std::string hash_asset = "onnx-weights-hash";
const std::string checked_asset = "onnx-checked";
const std::string stored_origin = "the run's ONNX graph";

std::string hash_of(const OnnxFile& file, const std::set<std::string>& names,
                    const std::string& path) {
  Hasher hasher;
  for (const std::string& name : names) {
    const std::vector<float> values = file.floats(name);
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      refuse("tensor '{}' in {} holds NaN or infinite values", name, path);
    }
    hasher.add_text(name);
    hasher.add_bytes(std::as_bytes(std::span(values)));
  }
  return hasher.hex();
}

}  // namespace

void add_onnx_assets(const ModelRecipe& recipe, Assets& assets) {
  std::error_code ignored;
  if (assets.contains(graph_asset) && !std::filesystem::exists(recipe.name, ignored)) {
    return;
  }
  const OnnxFile file = OnnxFile::read(recipe.name);
  const OnnxGraph& graph = file.graph();
  std::vector<std::string> outputs = {graph.outputs[0].name};
  if (recipe.loss == Loss::output && graph.outputs.size() > 1) {
    outputs.push_back(graph.outputs[1].name);
  }
  require_support(graph, outputs, recipe.name);
  const Roles roles = roles_in(file, recipe.name);
  // `export` reads even the buffers that no node needs, and must not be the first to refuse one.
  for (const std::string& name : roles.buffers) {
    file.array(name);
  }
  const std::set<std::string> stored = roles.stored();
  if (!assets.contains(graph_asset)) {
    assets[checked_asset] = "true";
  }
  assets[hash_asset] = hash_of(file, stored, recipe.name);
  assets[graph_asset] = file.bytes_without(stored);
}

bool began_unchecked(const Assets& assets) {
  return !assets.contains(checked_asset);
}

void refuse_new_run(Net& net, const std::string& message) {
  if (!began_unchecked(net.model.assets())) {
    refuse("{}: {}", net.recipe.name, message);
  }
  net.traits.warnings.push_back(message);
}

std::shared_ptr<const Imported> imported_from(const Assets& assets) {
  static std::mutex mutex;
  static std::string last_bytes;
  static std::shared_ptr<const Imported> last;
  if (!assets.contains(graph_asset)) {
    refuse("this run holds no ONNX graph");
  }
  const std::string& bytes = assets.at(graph_asset);
  const std::scoped_lock lock(mutex);
  if (last == nullptr || bytes != last_bytes) {
    const OnnxFile file = OnnxFile::parse(bytes, stored_origin);
    last = std::make_shared<const Imported>(Imported{file, roles_in(file, stored_origin)});
    last_bytes = bytes;
  }
  return last;
}

OnnxFile original_file(const Model& model) {
  const std::string& path = model.recipe().model.name;
  OnnxFile file = OnnxFile::read(path);
  const std::set<std::string> stored = roles_in(file, path).stored();
  if (hash_of(file, stored, path) != model.assets().at(hash_asset) ||
      file.bytes_without(stored) != model.assets().at(graph_asset)) {
    refuse("{} changed while the run was starting; start it again", path);
  }
  return file;
}

void adapt_onnx_weights(const Model& model, std::vector<NamedTensor>& tensors) {
  const std::vector<std::string>& counters = model.spec().step_counters;
  const std::map<std::string, std::string>& aliases = imported_from(model.assets())->roles.aliases;
  for (const NamedTensor& buffer : onnx_buffers(model.assets())) {
    const bool may_differ = buffer.name.ends_with("num_batches_tracked");
    std::erase_if(tensors, [&](const NamedTensor& given) {
      const std::string& name = aliases.contains(given.name) ? aliases.at(given.name) : given.name;
      if (name == buffer.name && !may_differ && given.tensor.bytes != buffer.tensor.bytes) {
        refuse(
            "the buffer {} in --init-from differs from that in {}, where it is a constant; "
            "load those weights into the module and export it again",
            given.name, model.recipe().model.name);
      }
      return name == buffer.name && std::ranges::count(counters, given.name) == 0;
    });
  }
}

}  // namespace lockstep::importing

namespace lockstep {

std::vector<NamedTensor> onnx_buffers(const Assets& assets) {
  const auto imported = importing::imported_from(assets);
  std::vector<NamedTensor> buffers;
  for (const std::string& name : imported->roles.buffers) {
    const OnnxArray array = imported->file.array(name);
    const DType dtype = is_float(array.dtype) ? DType::f32 : DType::i64;
    buffers.push_back({name, importing::tensor_of(dtype, array.shape, array.values)});
  }
  return buffers;
}

}  // namespace lockstep
