// Whatever in a config.json changes a model's outputs is either taken as an option or refused.

#include <algorithm>
#include <map>

#include "checkpoint/pretrained_files.hpp"
#include "checkpoint/saved_weights.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep {
namespace {

const std::string use_onnx = "export the model to ONNX and give that as --model";

void require_model(const std::string& name, const ModelRecipe& recipe, const std::string& path) {
  if (lower_case(recipe.name) != name) {
    refuse(
        "{0} describes --model {1}, not {2}; give --model {1}, or move the weights if it is not "
        "theirs",
        path, name, recipe.name);
  }
}

// Gives the option the key's value, if there is one: a number, or a list of numbers.
void take_setting(const nlohmann::json& object, const std::string& key, const std::string& option,
                  const std::string& path, Recipe& recipe) {
  const nlohmann::json value = object.value(key, nlohmann::json());
  std::vector<std::string> numbers;
  for (const nlohmann::json& number : value) {
    numbers.push_back(number.dump());
  }
  try {
    if (!numbers.empty()) {
      recipe_setting(recipe, option).parse(join(numbers, ","));
    }
  } catch (const Error& error) {
    refuse("{} has an unusable {}: {}", path, key, error.what());
  }
}

WeightDescription describe_gpt2(const nlohmann::json& config, const std::filesystem::path& path,
                                const ModelRecipe& recipe) {
  require_model("gpt", recipe, path);
  const std::map<std::string, std::vector<nlohmann::json>> supported = {
      // All of these are the tanh approximation.
      {"activation_function",
       {"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"}},
      {"layer_norm_epsilon", {1e-5}},
      {"scale_attn_weights", {true}},
      {"scale_attn_by_inverse_layer_idx", {false}},
      {"tie_word_embeddings", {true}},
      {"add_cross_attention", {false}},
      {"pruned_heads", {nlohmann::json::object()}},
      {"quantization_config", {nullptr}},
      {"auto_map", {nullptr}},  // names Python code that replaces the model's
  };
  for (const auto& [key, values] : supported) {
    require_setting(config, key, values, path, use_onnx);
  }

  WeightDescription description = {.recipe = {.model = {.name = "gpt"}}};
  TextRecipe& text = description.recipe.model.text;
  text.heads = 12;  // GPT2Config's default, which no tensor's shape would contradict
  const std::pair<const char*, const char*> options[] = {
      {"n_layer", "layers"},       {"num_hidden_layers", "layers"},
      {"n_head", "heads"},         {"num_attention_heads", "heads"},
      {"n_embd", "width"},         {"hidden_size", "width"},
      {"n_positions", "context"},  {"max_position_embeddings", "context"},
      {"n_inner", "feed-forward"}, {"vocab_size", "vocabulary"}};
  for (const auto& [key, option] : options) {
    take_setting(config, key, option, path, description.recipe);
  }
  if (text.context > 0 && recipe.text.context > text.context) {
    refuse("--context is {}, but {} has only {} positions; lower it or leave it out",
           recipe.text.context, path.string(), text.context);
  }

  if (recipe.text.tokens != "ids") {
    description.tokenizer = pretrained_tokenizer(path.parent_path(), recipe.text);
  }
  // The default, a text's own characters, would take rows that stand for other tokens.
  if (description.tokenizer.empty() && recipe.text.tokens.empty() && text.vocabulary > 0) {
    description.tokenizer = {{tokenizer_kind_asset, "ids"},
                             {tokenizer_asset, std::to_string(text.vocabulary)}};
  }
  return description;
}

WeightDescription describe_timm(const nlohmann::json& config, const std::string& path,
                                const ModelRecipe& recipe) {
  // Variants such as resnetblur50 have the same tensors as these, and compute something else.
  require_setting(config, "architecture", {"resnet18", "resnet50", "mobilenetv1_100"}, path,
                  use_onnx);
  const std::string architecture = config.at("architecture");
  const std::string name = architecture == "mobilenetv1_100" ? "mobilenet_v1" : architecture;
  require_model(name, recipe, path);
  require_setting(config, "global_pool", {"avg"}, path, use_onnx);
  nlohmann::json arguments = config.value("model_args", nlohmann::json::object());
  for (const char* harmless : {"num_classes", "in_chans", "drop_rate", "drop_path_rate"}) {
    arguments.erase(harmless);
  }
  if (!arguments.empty()) {
    refuse("{} changes the model by {} in model_args; {}", path, excerpt(arguments.begin().key()),
           use_onnx);
  }

  WeightDescription description = {.recipe = {.model = {.name = name}}};
  const nlohmann::json preprocessing = config.value("pretrained_cfg", config);
  take_setting(preprocessing, "mean", "mean", path, description.recipe);
  take_setting(preprocessing, "std", "std", path, description.recipe);
  description.schema = {
      {.name = samples_field, .stored_dtype = DType::u8, .divisor = 255, .high = 1}};
  if (config.contains("label_names")) {
    description.schema.push_back(
        {.name = targets_field,
         .role = Role::target,
         .dtype = DType::i32,
         .classes = config.at("label_names").get<std::vector<std::string>>()});
  }
  return description;
}

}  // namespace

nlohmann::json read_json_object(const std::filesystem::path& path) {
  constexpr int64_t max_bytes = 64 << 20;
  constexpr int max_depth = 64;
  std::error_code unreadable;
  if (!std::filesystem::exists(path, unreadable)) {
    return nlohmann::json::object();
  }
  const InputFile file(path);
  if (file.size() > max_bytes) {
    refuse("{} is larger than {}, so it describes no model", path.string(), bytes_text(max_bytes));
  }
  // Copying and printing JSON recurse.
  const auto limit_depth = [&](int depth, nlohmann::json::parse_event_t, const nlohmann::json&) {
    if (depth > max_depth) {
      refuse("{} is nested deeper than {} levels; fetch it again", path.string(), max_depth);
    }
    return true;
  };
  nlohmann::json object = nlohmann::json::parse(file.text(0, max_bytes), limit_depth, false);
  if (!object.is_object()) {
    refuse("{} is no JSON object; fetch it again", path.string());
  }
  return object;
}

void require_setting(const nlohmann::json& object, const std::string& key,
                     const std::vector<nlohmann::json>& supported,
                     const std::filesystem::path& path, const std::string& advice) {
  if (object.contains(key) && std::ranges::count(supported, object.at(key)) == 0) {
    std::vector<std::string> values(supported.size());
    std::ranges::transform(supported, values.begin(),
                           [](const nlohmann::json& value) { return value.dump(); });
    refuse("{} sets {} to {:.80}, but lockstep implements only {}; {}", path.string(), key,
           object.at(key).dump(-1, ' ', true), join(values, ", "), advice);
  }
}

WeightDescription read_pretrained_config(const std::string& weights, const ModelRecipe& recipe) {
  const std::filesystem::path path = std::filesystem::path(weights).parent_path() / "config.json";
  const nlohmann::json config = read_json_object(path);
  try {
    if (config.contains("architecture") &&
        (config.contains("pretrained_cfg") || config.contains("num_features"))) {
      return describe_timm(config, path, recipe);
    }
    const bool is_resnet = config.value("model_type", nlohmann::json()) == "resnet";
    require_setting(config, "model_type", {"gpt2"}, path,
                    is_resnet ? "take timm's ResNet, or " + use_onnx : use_onnx);
    // Early GPT-2 folders have no model_type.
    if (config.contains("model_type") || config.contains("n_head")) {
      return describe_gpt2(config, path, recipe);
    }
  } catch (const nlohmann::json::exception& error) {
    refuse("{} or a tokenizer file beside it is damaged: {}", path.string(), error.what());
  }
  return {};
}

}  // namespace lockstep
