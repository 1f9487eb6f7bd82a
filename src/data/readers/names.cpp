#include "data/readers/readers.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

constexpr std::string_view input_words[] = {"x",        "images", "image", "data",
                                            "features", "inputs", "input"};
constexpr std::string_view target_words[] = {"y", "labels", "label", "targets", "target"};

bool is_letter(char letter) {
  return letter >= 'a' && letter <= 'z';
}

Names matching(Names names, const auto& lower_case_wanted) {
  std::erase_if(names, [&](const std::string& name) {
    return std::ranges::count(lower_case_wanted, lower_case(name)) == 0;
  });
  return names;
}

std::string named_by_option(const std::string& path, const Names& names, std::string name,
                            const char* purpose) {
  name.erase(0, name.find_first_not_of('/'));
  if (std::ranges::count(names, name) > 0) {
    return name;
  }
  const Names found = matching(names, Names{lower_case(name)});
  if (found.size() != 1) {
    refuse("{} has no array '{}' ({}); it holds {}", path, name, purpose, name_list(names));
  }
  return found[0];
}

std::string input_name(const std::string& path, const Names& names) {
  Names found = matching(names, input_words);
  if (found.empty()) {
    // A longer name such as "x_train" or "train/images" is accepted if it is the only one.
    std::ranges::copy_if(names, std::back_inserter(found),
                         [](const std::string& name) { return !target_names_for(name).empty(); });
  }
  if (found.size() != 1 && names.size() != 1) {
    refuse(
        "cannot tell which array of {} holds the samples; give it as FILE:ARRAY or with --x-name: "
        "{}",
        path, name_list(names));
  }
  return found.empty() ? names[0] : found[0];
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

FileContents choose_arrays(const std::string& path, const Names& names, const ArrayChoice& choice,
                           const std::function<ArrayPointer(const std::string&)>& open) {
  if (names.empty()) {
    refuse("{} holds no arrays", path);
  }
  const std::string x_name = choice.x_name.empty()
                                 ? input_name(path, names)
                                 : named_by_option(path, names, choice.x_name, "for the samples");
  FileContents contents = {.inputs = open(x_name), .input_name = x_name};
  for (const std::string& name : choice.extra_inputs) {
    if (std::ranges::count(names, name) > 0) {
      contents.extra_inputs[name] = open(name);
    }
  }
  if (!choice.wants_targets) {
    return contents;
  }
  Names found = matching(names, target_names_for(x_name));
  if (!choice.y_name.empty()) {
    found = {named_by_option(path, names, choice.y_name, "for --y-name")};
  } else if (found.empty()) {
    found = matching(names, target_words);
  }
  if (found.size() != 1) {
    contents.missing_targets =
        fmt::format("cannot tell which array of {} holds the targets; name one with --y-name: {}",
                    path, name_list(names));
    return contents;
  }
  contents.targets = open(found[0]);
  contents.target_name = found[0];
  if (x_name != "x" || found[0] != "y") {
    contents.notes.push_back(fmt::format("arrays {} and {}", excerpt(x_name), excerpt(found[0])));
  }
  return contents;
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
