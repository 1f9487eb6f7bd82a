#pragma once

#include "cli/command_line.hpp"
#include "lockstep/generate/generate.hpp"

namespace lockstep {

// `predict` for the models that write text: its options, its inputs and its output file.
class TextPrediction {
 public:
  SettingGroup settings();

  // Whether the run and the output ask for text. Refuses the options that do not apply.
  static bool is_wanted(const CommandLine& line, const Model& model, const std::string& out);

  // Reads the prompts or sentences. Returns a warning, or nothing.
  std::string read(const CommandLine& line, const Model& model, const std::string& data);
  int64_t count() const { return std::ssize(inputs_); }

  void run(const RankContext& context, const Model& model);  // collective
  void write(const std::string& out) const;                  // to standard output if `out` is empty

 private:
  void choose_tokenizer(const Model& model);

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
