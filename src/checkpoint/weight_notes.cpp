#include "lockstep/checkpoint/state.hpp"

#include <boost/algorithm/hex.hpp>

#include "lockstep/core/error.hpp"
#include "lockstep/data/tokenizer.hpp"

namespace lockstep {
namespace {

// The prefix avoids the keys of other programs.
std::string note_key(const std::string& name) {
  return "lockstep." + name;
}

// The options that change what a layer computes without changing any shape.
std::vector<OptionValue> noted_options(const Recipe& recipe) {
  std::vector<OptionValue> options = recipe_values(recipe);
  std::erase_if(options, [](const OptionValue& option) {
    const std::string& name = option.name;
    return option.value.empty() || (name != "heads" && name != "vq-norm" && name != "bn-epsilon");
  });
  return options;
}

// Empty if the text is not pairs of hex digits.
std::string bytes_of_hex(const std::string& digits) {
  try {
    return boost::algorithm::unhex(digits);
  } catch (const boost::algorithm::hex_decode_error&) {
    return {};
  }
}

}  // namespace

WeightNotes weight_notes(const RunRecord& record) {
  WeightNotes notes;
  for (const OptionValue& option : noted_options(record.recipe)) {
    notes[note_key(option.name)] = option.value;
  }
  if (record.assets.contains(tokenizer_kind_asset) && record.assets.contains(tokenizer_asset)) {
    notes[note_key(tokenizer_kind_asset)] = record.assets.at(tokenizer_kind_asset);
    // Metadata must be text, and a SentencePiece model is binary.
    notes[note_key(tokenizer_asset)] =
        boost::algorithm::hex_lower(record.assets.at(tokenizer_asset));
  }
  return notes;
}

Assets noted_tokenizer(const WeightNotes& notes, const std::string& origin) {
  const auto kind = notes.find(note_key(tokenizer_kind_asset));
  const auto digits = notes.find(note_key(tokenizer_asset));
  if (kind == notes.end()) {
    return {};
  }
  const std::string content = digits == notes.end() ? "" : bytes_of_hex(digits->second);
  if (content.empty()) {
    refuse("the tokenizer in the metadata of {} is damaged; export the run again", origin);
  }
  return {{tokenizer_kind_asset, kind->second}, {tokenizer_asset, content}};
}

std::vector<std::string> check_noted_options(const WeightNotes& notes, const Recipe& recipe,
                                             const std::string& origin) {
  std::vector<std::string> warnings;
  for (const auto& [name, value] : noted_options(recipe)) {
    const auto noted = notes.find(note_key(name));
    if (noted == notes.end() || noted->second == value) {
      continue;
    }
    const std::string difference =
        fmt::format("--{0} is {1}, but the weights of {2} were trained with {3}; give --{0} {3}",
                    name, value, origin, noted->second);
    if (name == "heads") {
      refuse("{}", difference);
    }
    warnings.push_back(difference + " to keep their results");
  }
  return warnings;
}

}  // namespace lockstep
