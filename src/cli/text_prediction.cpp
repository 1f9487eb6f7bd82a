#include "cli/text_prediction.hpp"

#include <algorithm>

#include "lockstep/core/text.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/predictions.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

SampleKind sample_kind(const Model& model) {
  return data_needs(model.recipe().model, model.assets()).samples;
}

// Translation has no limit of its own, but attention's memory is quadratic.
constexpr int64_t max_source_tokens = 1024;

}  // namespace

bool wants_text(const CommandLine& line, const Model& model, const std::string& out) {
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
  allow(generates || translates, {"prompt", "max-tokens", "truncate"},
        "text from gpt or transformer");
  allow(generates, {"temperature", "top-k", "seed", "tokenizer"}, "text from gpt");
  allow(translates, {"beam", "length-penalty"}, "transformer");
  if (line.has("prompt") && line.has("data")) {
    refuse("--prompt and --data both name the input; keep one");
  }
  return generates || translates;
}

SettingGroup TextPrediction::settings() {
  return {
      "Text",
      {text_setting("prompt", "TEXT", prompt_, "one prompt or sentence, in place of --data"),
       integer_setting("max-tokens", max_tokens_, {1, 1 << 20},
                       "new tokens at most (gpt: 200; transformer: 2 x the source's + 10)"),
       flag_setting("truncate", truncate_, "cut inputs that are too long for the model"),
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

std::string TextPrediction::read(const CommandLine& line, const Model& model,
                                 const DataRecipe& data) {
  translates_ = sample_kind(model) == SampleKind::parallel_text;
  choose_tokenizer(model);
  if (line.has("prompt") && !is_utf8(prompt_)) {
    refuse("--prompt is not UTF-8 text; put it in a file, and give --data and --encoding");
  }
  inputs_ = line.has("prompt") ? std::vector<TextLine>{{prompt_, "--prompt"}}
                               : read_input_lines(data.path, data.reading.encoding);
  const int64_t context = model.recipe().model.text.context;
  const int64_t room = translates_ ? std::max(context, max_source_tokens) : context;
  const char* kept = translates_ ? "first" : "last";
  std::vector<std::string> too_long;
  for (const auto& [text, place] : inputs_) {
    try {
      tokens_.push_back(tokenizer_->encode(translates_ ? plain_sentence(text) : text));
    } catch (const Error& error) {
      refuse("{}: {}", place, error.what());
    }
    if (std::ssize(tokens_.back()) > room) {
      if (!truncate_) {
        refuse(
            "{} has {}, but the model reads at most {}; shorten it, or give --truncate to "
            "read only the {} ones",
            place, counted(std::ssize(tokens_.back()), "token"), count_text(room), kept);
      }
      too_long.push_back(place);
      tokens_.back().resize(translates_ ? room : tokens_.back().size());
    }
  }
  if (too_long.empty()) {
    return "";
  }
  return fmt::format("--truncate keeps only the {} {} of {}, the first of which is {}", kept,
                     counted(room, "token"), counted(std::ssize(too_long), "longer input"),
                     too_long[0]);
}

void TextPrediction::run(const RankContext& context, const Model& model) {
  constexpr int64_t default_sampled_tokens = 200;
  beam_.max_tokens = max_tokens_;
  sampling_.max_tokens = max_tokens_ > 0 ? max_tokens_ : default_sampled_tokens;
  outputs_ = translates_ ? translate(context, model, *tokenizer_, tokens_, beam_)
                         : continue_prompts(context, model, *tokenizer_, tokens_, sampling_);
  for (std::string& text : outputs_) {
    // A byte-level model may write invalid UTF-8, or stop within a character.
    text = valid_utf8(text);
    // A user's tokenizer may have a token for a newline.
    text = translates_ ? plain_sentence(text) : text;
  }
}

void TextPrediction::write(const std::string& out) const {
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

void TextPrediction::choose_tokenizer(const Model& model) {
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

}  // namespace lockstep
