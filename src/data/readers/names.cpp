#include <algorithm>
#include <cctype>

#include "data/readers/named_arrays.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

constexpr std::string_view input_words[] = {"x",        "images", "image", "data",
                                            "features", "inputs", "input"};
constexpr std::string_view target_words[] = {"y", "labels", "label", "targets", "target"};
constexpr std::string_view split_names[] = {"train", "training",   "test", "testing", "val",
                                            "valid", "validation", "dev",  "eval",    "holdout"};

bool is_letter(char letter) {
  return letter >= 'a' && letter <= 'z';
}

}  // namespace

Names target_names_for(const std::string& name) {
  const std::string lower = lower_case(name);
  Names targets;
  for (const std::string_view word : input_words) {
    for (size_t at = lower.find(word); at != std::string::npos; at = lower.find(word, at + 1)) {
      const std::string before = lower.substr(0, at);
      std::string after = lower.substr(at + word.size());
      const bool starts_word = at == 0 || !is_letter(lower[at - 1]) || name[at] != lower[at];
      if (!starts_word || is_letter(after[0])) {
        continue;
      }
      // IDX files have their number of axes in the name.
      if (const size_t idx = after.find("idx");
          idx != std::string::npos && idx + 3 < after.size()) {
        after[idx + 3] = '1';
      }
      for (const std::string_view target : target_words) {
        targets.push_back(fmt::format("{}{}{}", before, target, after));
      }
    }
  }
  return targets;
}

Names words_of(const std::string& name) {
  Names words;
  unsigned char before = ' ';
  for (const unsigned char letter : name) {
    const auto is_in_word = [](unsigned char byte) {
      return std::isalnum(byte) != 0 || byte > 127;
    };
    if (is_in_word(letter)) {
      if (!is_in_word(before) || (std::isdigit(before) != 0) != (std::isdigit(letter) != 0) ||
          (std::islower(before) != 0 && std::isupper(letter) != 0)) {
        words.emplace_back();
      }
      words.back() += static_cast<char>(std::tolower(letter));
    }
    before = letter;
  }
  return words;
}

bool is_input_word(std::string_view word) {
  return std::ranges::count(input_words, word) > 0;
}

bool is_target_word(std::string_view word) {
  return std::ranges::count(target_words, word) > 0;
}

bool is_split_word(std::string_view word) {
  return std::ranges::count(split_names, word) > 0;
}

void sort_class_names(std::vector<std::string>& names) {
  const bool are_numbers = std::ranges::all_of(names, [](const std::string& name) {
    return name.find_first_not_of("0123456789") == std::string::npos;
  });
  std::ranges::sort(names, [&](const std::string& a, const std::string& b) {
    return are_numbers && a.size() != b.size() ? a.size() < b.size() : a < b;
  });
}

std::string name_list(const Names& names) {
  constexpr size_t max_shown = 12;
  Names shown;
  for (size_t i = 0; i < std::min(names.size(), max_shown); ++i) {
    shown.push_back(excerpt(names[i]));
  }
  return join(shown, ", ") + (names.size() > max_shown ? ", ..." : "");
}

}  // namespace lockstep::data
