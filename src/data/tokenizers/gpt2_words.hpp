#pragma once

#include <memory>
#include <string_view>

struct pcre2_real_match_data_8;

namespace lockstep::data {

// GPT-2's pre-tokenizer, which cuts text into the words that merges stay within. Each thread needs
// an instance of its own.
class Gpt2Words {
 public:
  Gpt2Words();

  // `text` must be valid UTF-8, which is not checked, and not empty.
  std::string_view first(std::string_view text);

 private:
  std::unique_ptr<pcre2_real_match_data_8, void (*)(pcre2_real_match_data_8*)> match_;
};

}  // namespace lockstep::data
