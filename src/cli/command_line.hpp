#pragma once

#include <string>
#include <vector>

#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"

namespace lockstep {

struct Invocation;

enum class Ranks { all, first };

struct Command {
  const char* name;
  std::vector<std::string> operands;  // "[NAME]" may be left out, and "NAME..." repeated
  const char* summary;
  const char* example;
  Ranks runs_on;
  ExitCode (*run)(const Invocation&);
};

struct Invocation {
  const Command& command;
  std::vector<std::string> arguments;
  World& world;
  const Stopwatch& since_start;
};

// Each has a line in main.cpp.
ExitCode run_train(const Invocation& invocation);
ExitCode run_plan(const Invocation& invocation);
ExitCode run_eval(const Invocation& invocation);
ExitCode run_predict(const Invocation& invocation);
ExitCode run_pack(const Invocation& invocation);
ExitCode run_inspect(const Invocation& invocation);
ExitCode run_diff(const Invocation& invocation);
ExitCode run_replay(const Invocation& invocation);
ExitCode run_compare(const Invocation& invocation);
ExitCode run_export(const Invocation& invocation);
ExitCode run_bench(const Invocation& invocation);
ExitCode run_selftest(const Invocation& invocation);

// The options of one command, from its recipe file and then its arguments.
class CommandLine {
 public:
  // Sets the fields that `groups` are bound to. A first operand named RECIPE.ini is read as one.
  // For --help it throws the help, with exit code 0. Collective.
  CommandLine(const Invocation& invocation, const std::vector<SettingGroup>& groups);

  const std::vector<std::string>& operands() const { return operands_; }
  bool has(const std::string& option) const;
  bool has_argument(const std::string& option) const;  // the recipe file does not count

  // Sets the fields again, after the caller has given them other defaults.
  void apply() const;

 private:
  struct Assignment {
    std::string name;
    std::string value;
    std::string origin;  // "FILE, line N: ", or empty for an argument
  };

  const Setting* find(const std::string& name) const;
  std::string unknown_option(const std::string& name) const;
  std::vector<Assignment> read_arguments(const std::vector<std::string>& arguments);
  std::vector<Assignment> read_recipe(const std::string& path) const;
  void add_layer(const std::vector<Assignment>& layer);

  std::vector<Setting> settings_;
  std::vector<std::string> operands_;
  std::vector<Assignment> assignments_;
};

Setting json_setting(bool& json);
Setting raw_weights_setting(bool& raw);

// Opens a RUN operand, and warns of each damaged checkpoint that it skips.
Checkpoint open_run_and_warn(const std::string& path, std::vector<std::string>* damaged = nullptr);

}  // namespace lockstep
