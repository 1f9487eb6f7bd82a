#include "import/aten/assets.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <mutex>

#include "import/aten/call.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/safetensors.hpp"

namespace lockstep::aten {
namespace {

const std::string description_asset = "captured-description";
const std::string constants_asset = "captured-constants";  // their elements, one after another

bool is_constant(const TensorEntry& entry) {
  return entry.role == TensorEntry::Role::constant || entry.role == TensorEntry::Role::counter;
}

Tensor read_checked(const SafetensorsFile& file, const TensorEntry& entry,
                    const std::string& path) {
  uint32_t checksum = 0;
  Tensor tensor = file.read(entry.name, &checksum);
  if (checksum != entry.checksum || tensor.shape != entry.shape) {
    refuse("{} is damaged: the tensor {} does not match its checksum; copy or export it again",
           path, excerpt(entry.name));
  }
  return tensor;
}

}  // namespace

void add_captured_assets(const ModelRecipe& recipe, Assets& assets) {
  std::error_code ignored;
  if (assets.contains(description_asset) && !std::filesystem::exists(recipe.name, ignored)) {
    return;
  }
  const SafetensorsFile file(recipe.name);
  const std::string text = description_text(file.metadata(), recipe.name);
  std::string constants;
  for (const TensorEntry& entry : parse_description(text, recipe.name).tensors) {
    // So no tensor is allocated that the file does not hold.
    if (file.shape(entry.name) != entry.shape) {
      refuse("{} is damaged: the tensor {} has two shapes", recipe.name, excerpt(entry.name));
    }
    if (is_constant(entry)) {
      const Tensor tensor = narrowed(read_checked(file, entry, recipe.name), entry.dtype);
      constants.append(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
    }
  }
  assets[description_asset] = text;
  assets[constants_asset] = std::move(constants);
}

std::shared_ptr<const CapturedModel> captured_from(const Assets& assets) {
  static std::mutex mutex;
  static std::string last_text;
  static std::shared_ptr<const CapturedModel> last;
  if (!assets.contains(description_asset) || !assets.contains(constants_asset)) {
    refuse("this run holds no captured graph");
  }
  const std::string& text = assets.at(description_asset);
  const std::scoped_lock lock(mutex);
  if (last != nullptr && text == last_text) {
    return last;
  }
  CapturedModel model = {parse_description(text, "the run's captured graph")};
  std::string_view left = assets.at(constants_asset);
  for (const TensorEntry& entry : model.description.tensors) {
    if (!is_constant(entry)) {
      continue;
    }
    const size_t bytes = element_count(entry.shape) * byte_size(entry.dtype);
    if (bytes > left.size()) {
      refuse("the run's captured graph lacks the constant {}", excerpt(entry.name));
    }
    const auto* first = reinterpret_cast<const std::byte*>(left.data());
    model.constants[entry.name] = {entry.dtype, entry.shape, {first, first + bytes}};
    left.remove_prefix(bytes);
  }
  last_text = text;
  return last = std::make_shared<const CapturedModel>(std::move(model));
}

std::function<WeightInit(const TensorEntry&)> initial_values(const Model& model) {
  const auto file = std::make_shared<std::optional<SafetensorsFile>>();
  return [file, path = model.recipe().model.name](const TensorEntry& entry) -> WeightInit {
    return [=](std::span<float> values, uint64_t /*key*/) {
      if (!*file) {
        file->emplace(path);
      }
      const Tensor tensor = narrowed(read_checked(**file, entry, path), DType::f32);
      if (!std::ranges::all_of(tensor.as<float>(), [](float x) { return std::isfinite(x); })) {
        refuse("the tensor {} in {} holds NaN or infinite values", excerpt(entry.name), path);
      }
      std::ranges::copy(tensor.as<float>(), values.begin());
    };
  };
}

void adapt_captured_weights(const Model& model, std::vector<NamedTensor>& tensors) {
  const auto captured = captured_from(model.assets());
  for (const TensorEntry& entry : captured->description.tensors) {
    if (entry.role != TensorEntry::Role::constant) {
      continue;
    }
    std::erase_if(tensors, [&](const NamedTensor& given) {
      if (given.name != entry.name && std::ranges::count(entry.aliases, given.name) == 0) {
        return false;
      }
      if (narrowed(given.tensor, entry.dtype).bytes != captured->constants.at(entry.name).bytes &&
          !entry.name.ends_with("num_batches_tracked")) {
        refuse(
            "the buffer {} in --init-from differs from that in {}, where it is a constant; load "
            "those weights into the module and export it again",
            given.name, model.recipe().model.name);
      }
      return true;
    });
  }
}

}  // namespace lockstep::aten
