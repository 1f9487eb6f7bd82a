#include "lockstep/backend/fast_paths.hpp"

#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

constexpr std::pair<const char*, bool FastPaths::*> path_switches[] = {
    {"no-attention", &FastPaths::attention}, {"no-convolutions", &FastPaths::convolutions},
    {"no-epilogues", &FastPaths::epilogues}, {"no-padding", &FastPaths::padding},
    {"no-norms", &FastPaths::norms},         {"no-classifier", &FastPaths::classifier},
    {"no-graphs", &FastPaths::graphs}};

}  // namespace

FastPaths parse_fast_paths(const std::string& text) {
  FastPaths paths;
  for (const std::string& word : split(text, ',')) {
    bool is_known = word == "fused";
    std::vector<std::string> names;
    for (const auto& [name, path] : path_switches) {
      names.emplace_back(name);
      if (word == name || word == "plain") {
        paths.*path = false;
        is_known = true;
      }
    }
    if (!is_known) {
      refuse("--kernels takes fused, plain or a list of {}, not '{}'", join(names, ", "), word);
    }
  }
  return paths;
}

std::string fast_paths_text(const FastPaths& paths) {
  std::vector<std::string> words;
  for (const auto& [name, path] : path_switches) {
    if (!(paths.*path)) {
      words.emplace_back(name);
    }
  }
  if (words.size() == std::size(path_switches)) {
    return "plain";
  }
  return words.empty() ? "fused" : join(words, ",");
}

}  // namespace lockstep
