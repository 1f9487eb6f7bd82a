#pragma once

#include "cli/command_line.hpp"
#include "lockstep/generate/generate.hpp"

namespace lockstep {

// Whether the run and the output ask for text. Refuses the options that do not apply.
bool wants_text(const CommandLine& line, const Model& model, const std::string& out);

// `predict` for the models that write text: its options, its inputs and its output file.
class TextPrediction {
 public:
  SettingGroup settings();

  // Reads the prompts or sentences. Returns a warning, or nothing.
  std::string read(const CommandLine& line, const Model& model, const DataRecipe& data);

  int64_t count() const { return std::ssize(inputs_); }

  // Collective.
  void run(const RankContext& context, const Model& model);

  // To standard output if `out` is empty.
  void write(const std::string& out) const;

 private:
  void choose_tokenizer(const Model& model);

  std::string prompt_;
  std::string tokenizer_path_;
  int64_t max_tokens_ = 0;
  bool truncate_ = false;
  Sampling sampling_;
  BeamOptions beam_;

  bool translates_ = false;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::vector<TextLine> inputs_;
  std::vector<Tokens> tokens_;
  std::vector<std::string> outputs_;
};

}  // namespace lockstep
