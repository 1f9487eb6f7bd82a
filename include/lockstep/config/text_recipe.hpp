#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/config/settings.hpp"

namespace lockstep {

// The options of gpt and transformer, and of the text that they read. All start unset.
struct TextRecipe {
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t width = 0;
  int64_t feed_forward = 0;
  int64_t context = 0;    // the longest sequence, in tokens
  std::string bias;       // "true" or "false"
  std::string tokens;     // "characters", "bytes" or "ids"
  std::string tokenizer;  // a file that holds the vocabulary
  int64_t vocabulary = 0;
  double held_out = -1;  // the share at the end of a text that only validation sees
};

std::vector<Setting> text_settings(TextRecipe& recipe);

}  // namespace lockstep
