#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

#include "lockstep/config/model_recipe.hpp"
#include "lockstep/core/assets.hpp"

// The files that Hugging Face and timm save beside a model's weights.

namespace lockstep {

// An empty object if there is no such file.
nlohmann::json read_json_object(const std::filesystem::path& path);

// Refuses the file `path` if `object` has the key with a value that is not among `supported`.
void require_setting(const nlohmann::json& object, const std::string& key,
                     const std::vector<nlohmann::json>& supported,
                     const std::filesystem::path& path, const std::string& advice);

// The folder's own tokenizer, or nothing. Refuses a --tokenizer that differs from it.
Assets pretrained_tokenizer(const std::filesystem::path& folder, const TextRecipe& text);

}  // namespace lockstep
