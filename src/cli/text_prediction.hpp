#pragma once

#include <utf8.h>

#include "cli/command_line.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/predictions.hpp"
#include "lockstep/generate/generate.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {

inline SampleKind sample_kind(const Model& model) {
  return data_needs(model.recipe().model, model.assets()).samples;
}

// Whether the run and the output ask for text. Refuses the options that do not apply.
inline bool wants_text(const CommandLine& line, const Model& model, const std::string& out) {
  const std::string name = lower_case(out);
  const bool wants_logits = name.ends_with(".h5") || name.ends_with(".hdf5");
  const bool generates = sample_kind(model) == SampleKind::text && !wants_logits;
  const bool translates = sample_kind(model) == SampleKind::parallel_text;
  if (translates && wants_logits) {
    refuse("transformer writes text, not HDF5; name --out *.txt, *.jsonl or *.csv");
  }
  if (generates && model.recipe().model.is_onnx()) {
    refuse("an ONNX model gives logits, not text; name --out *.h5");
  }
  const auto allow = [&](bool applies, const std::vector<std::string>& options, const char* use) {
    for (const std::string& option : options) {
      if (line.has(option) && !applies) {
        refuse("--{} is only for {}; leave it out", option, use);
      }
    }
  };
  allow(generates || translates, {"prompt", "max-tokens"}, "text from gpt or transformer");
  allow(generates, {"temperature", "top-k", "seed", "tokenizer"}, "text from gpt");
  allow(translates, {"beam", "length-penalty"}, "transformer");
  if (line.has("prompt") && line.has("data")) {
    refuse("--prompt and --data both name the input; keep one");
  }
  return generates || translates;
}

inline InputLines prompt_as_input(const std::string& prompt) {
  const std::string text = valid_utf8(prompt);
  return {{{text, "--prompt"}}, text == prompt ? 0 : 1};
}

// `predict` for the models that write text: its options, its inputs and its output file.
class TextPrediction {
 public:
  SettingGroup settings() {
    return {
        "Text",
        {text_setting("prompt", "TEXT", prompt_, "one prompt or sentence, in place of --data"),
         integer_setting("max-tokens", max_tokens_, {1, 1 << 20},
                         "new tokens at most (gpt: 200; transformer: 2 x the source's + 10)"),
         number_setting("temperature", sampling_.temperature, {0, 1e6},
                        "gpt: divides the logits; 0 takes the likeliest token"),
         integer_setting("top-k", sampling_.top_k, not_negative,
                         "gpt: draws from the likeliest N tokens; 0 is all"),
         integer_setting("seed", sampling_.seed, not_negative, "gpt: of the draws"),
         text_setting("tokenizer", "FILE", tokenizer_path_,
                      "gpt: for a run that was trained on token numbers"),
         integer_setting("beam", beam_.beam, {1, 256}, "transformer: hypotheses for each sentence"),
         number_setting("length-penalty", beam_.length_penalty, {-10, 10},
                        "transformer: a score is divided by its length to this power")}};
  }

  // Reads the prompts or sentences. Returns a warning, or nothing.
  std::string read(const CommandLine& line, const Model& model, const DataRecipe& data) {
    translates_ = sample_kind(model) == SampleKind::parallel_text;
    choose_tokenizer(model);
    InputLines input = line.has("prompt") ? prompt_as_input(prompt_) : read_input_lines(data.path);
    inputs_ = std::move(input.lines);
    // A sentence's end token counts towards the context too.
    const int64_t room = model.recipe().model.text.context - (translates_ ? 1 : 0);
    std::vector<std::string> too_long;
    for (const auto& [text, place] : inputs_) {
      try {
        tokens_.push_back(tokenizer_->encode(translates_ ? plain_sentence(text) : text));
      } catch (const Error& error) {
        refuse("{}: {}", place, error.what());
      }
      if (std::ssize(tokens_.back()) > room) {
        too_long.push_back(place);
        tokens_.back().resize(translates_ ? room : tokens_.back().size());
      }
    }
    std::vector<std::string> warnings;
    if (input.legacy_lines > 0) {
      warnings.push_back(legacy_lines_text(input.legacy_lines));
    }
    if (!too_long.empty()) {
      warnings.push_back(
          fmt::format("the model reads only the {} {} of {}, the first of which is {}",
                      translates_ ? "first" : "last", counted(room, "token"),
                      counted(std::ssize(too_long), "longer input"), too_long[0]));
    }
    return join(warnings, "; ");
  }

  int64_t count() const { return std::ssize(inputs_); }

  // Collective.
  void run(const RankContext& context, const Model& model) {
    constexpr int64_t default_sampled_tokens = 200;
    beam_.max_tokens = max_tokens_;
    sampling_.max_tokens = max_tokens_ > 0 ? max_tokens_ : default_sampled_tokens;
    outputs_ = translates_ ? translate(context, model, *tokenizer_, tokens_, beam_)
                           : continue_prompts(context, model, *tokenizer_, tokens_, sampling_);
    for (std::string& text : outputs_) {
      // A byte-level model may write invalid UTF-8, or stop within a character.
      text = utf8::replace_invalid(text);
      // A user's tokenizer may have a token for a newline.
      text = translates_ ? plain_sentence(text) : text;
    }
  }

  // To standard output if `out` is empty.
  void write(const std::string& out) const {
    const bool is_csv = lower_case(out).ends_with(".csv");
    const bool is_json = lower_case(out).ends_with(".jsonl");
    std::string content = is_csv ? "input,output\n" : "";
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (is_csv) {
        content += csv_text_cell(inputs_[i].text) + "," + csv_text_cell(outputs_[i]) + "\n";
      } else if (is_json) {
        content += json_line({{"input", inputs_[i].text}, {"output", outputs_[i]}});
      } else {
        // Sampled texts contain line breaks, so a rule separates them.
        content += (i > 0 && !translates_ ? "--------\n" : "") + outputs_[i] + "\n";
      }
    }
    if (out.empty()) {
      fmt::print("{}", content);
      return;
    }
    AtomicFile file(out);
    file.write(content);
    file.commit();
  }

 private:
  void choose_tokenizer(const Model& model) {
    tokenizer_ = open_tokenizer(model.assets());
    if (tokenizer_path_.empty()) {
      return;
    }
    const Assets given = read_tokenizer(tokenizer_path_);
    if (model.assets().at(tokenizer_kind_asset) != "ids" &&
        model.assets().at(tokenizer_asset) != given.at(tokenizer_asset)) {
      refuse("the run has a tokenizer of its own; leave out --tokenizer");
    }
    tokenizer_ = open_tokenizer(given);
    if (tokenizer_->size() > model.shapes().output[0]) {
      refuse("--tokenizer {} has {}, but the model has only {}", tokenizer_path_,
             counted(tokenizer_->size(), "token"), count_text(model.shapes().output[0]));
    }
  }

  std::string prompt_;
  std::string tokenizer_path_;
  int64_t max_tokens_ = 0;
  Sampling sampling_;
  BeamOptions beam_;

  bool translates_ = false;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::vector<TextLine> inputs_;
  std::vector<Tokens> tokens_;
  std::vector<std::string> outputs_;
};

}  // namespace lockstep
