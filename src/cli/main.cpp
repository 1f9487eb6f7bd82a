// Picks the command, and is the one place where an error becomes a message and an exit code.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "cli/command_line.hpp"
#include "lockstep/core/numerics.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/core/version.hpp"
#include "lockstep/train/spot_check.hpp"
#include "lockstep/train/stopping.hpp"

namespace lockstep {
namespace {

// clang-format off
const Command commands[] = {
    {"train", {"[RECIPE.ini]"}, "Train a model. The same command again resumes, on any layout.",
     "mpirun -np 4 lockstep train fashion-mnist.ini --out runs/fashion", Ranks::all, run_train},
    {"plan", {"[RECIPE.ini]"}, "Show the batch split, memory and learning rates of a run.",
     "lockstep plan fashion-mnist.ini --ranks 4 --lr-at 0,500", Ranks::first, run_plan},
    {"eval", {"RUN"}, "Measure loss and metrics, with each sample counted once.",
     "lockstep eval runs/fashion --data test.h5", Ranks::all, run_eval},
    {"predict", {"RUN"}, "Write the model's output for each sample, in order.",
     "lockstep predict runs/fashion --data new.h5 --out logits.h5", Ranks::all, run_predict},
    {"pack", {}, "Convert any supported data to HDF5, laid out for fast shuffled reads.",
     "lockstep pack --data photos/train --image-size 256 --out train.h5", Ranks::first, run_pack},
    {"inspect", {"RUN"}, "Show the step, recipe, history and tensors of a checkpoint.",
     "lockstep inspect runs/fashion", Ranks::first, run_inspect},
    {"diff", {"RUN", "RUN"}, "Compare two states: exit 0 if they are identical, else 1.",
     "lockstep diff runs/one-rank runs/four-ranks", Ranks::first, run_diff},
    {"replay", {"RUN"}, "Compute some steps again: exit 0 if they agree with the run, else 1.",
     "lockstep replay runs/fashion --steps 1000:1200", Ranks::all, run_replay},
    {"compare", {"RUN..."}, "Set runs side by side: their options, metrics and curves.",
     "lockstep compare runs/sweep/* --html sweep.html", Ranks::first, run_compare},
    {"export", {"RUN"}, "Write the weights as safetensors, or an imported model as ONNX.",
     "lockstep export runs/fashion --out fashion.safetensors", Ranks::first, run_export},
    {"bench", {"[RECIPE.ini]"}, "Measure throughput and memory, and show where the time goes.",
     "lockstep bench --model cnn --batch 128", Ranks::all, run_bench},
    {"selftest", {"[RECIPE.ini]"}, "Check this machine, or a recipe's grain op by op against the CPU.",
     "mpirun -np 4 lockstep selftest", Ranks::all, run_selftest},
};
// clang-format on

std::string overview() {
  std::string text =
      "One recipe, one result, bit for bit, on any layout and across any restart.\n\n"
      "Usage: lockstep COMMAND [OPTIONS]\n\n";
  for (const Command& command : commands) {
    text += fmt::format("  {:<9} {}\n", command.name, command.summary);
  }
  return text +
         "\nRUN is a run folder or a checkpoint file. 'lockstep COMMAND --help' lists a command's\n"
         "options, and 'lockstep --version' names this build.";
}

const Command& find_command(const std::string& name) {
  if (name == "--help" || name == "-h" || name == "help") {
    throw SharedError(ExitCode::finished, overview());
  }
  if (name == "--version") {
    throw SharedError(ExitCode::finished, build_description());
  }
  std::vector<std::string> names;
  for (const Command& command : commands) {
    if (command.name == name) {
      return command;
    }
    names.emplace_back(command.name);
  }
  throw SharedError(ExitCode::bad_input,
                    name.empty() ? "name a command.\n\n" + overview()
                                 : fmt::format("there is no command '{}'; did you mean '{}'? "
                                               "'lockstep --help' lists them",
                                               name, nearest_name(name, names)));
}

ExitCode run_command(std::vector<std::string> arguments, World& world, const Stopwatch& start) {
  if (arguments.size() == 2 && arguments[0] == "help") {
    arguments = {arguments[1], "--help"};
  }
  const std::string name = arguments.empty() ? "" : arguments[0];
  const Command& command = find_command(name);
  arguments.erase(arguments.begin());
  if (command.runs_on == Ranks::all) {
    return command.run({command, arguments, world, start});
  }
  ExitCode code = ExitCode::finished;
  world.set_hang_timeout(0);
  world.on_root([&] { code = command.run({command, arguments, *world.alone(), start}); });
  return code;
}

bool is_training(const std::vector<std::string>& arguments) {
  return !arguments.empty() && arguments[0] == "train";
}

void print_error(const std::string& message) {
  std::fflush(stdout);
  std::fprintf(stderr, "lockstep: %s\n", message.c_str());
}

// Launchers do not pass exit codes on reliably, so job scripts read this file. Its second line has
// the nodes that the next job should do without, if there are any.
void write_status(ExitCode code, const std::vector<std::string>& faulty_nodes = {}) {
  if (const char* path = std::getenv("LOCKSTEP_STATUS_FILE")) {
    std::ofstream(path) << static_cast<int>(code) << '\n'
                        << (faulty_nodes.empty() ? "" : join(faulty_nodes, ",") + '\n');
  }
}

// Finalizes MPI on every rank, or throws an error that only this rank has.
ExitCode run_and_finalize(const std::vector<std::string>& arguments, World& world,
                          const Stopwatch& start) {
  ExitCode code = ExitCode::finished;
  std::vector<std::string> faulty_nodes;
  try {
    code = run_command(arguments, world, start);
  } catch (const SharedError& error) {
    if (const auto* fault = dynamic_cast<const FaultyHardware*>(&error)) {
      faulty_nodes = fault->nodes();
    }
    code = error.code();
    if (world.is_root() && code == ExitCode::finished) {
      std::puts(error.what());
    } else if (world.is_root()) {
      print_error(error.what());
    }
  }
  // What train prints is only a log; the other commands' output is their result.
  if ((std::fflush(stdout) != 0 || std::ferror(stdout) != 0) && !is_training(arguments)) {
    print_error("cannot write to standard output; is its disk full?");
    code = ExitCode::failure;
  }
  if (world.is_root()) {
    write_status(code, faulty_nodes);
  }
  world.leave();
  return code;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  using namespace lockstep;
  const Stopwatch since_start;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  // Before MPI starts, which can take long: a signal that comes meanwhile must not kill the rank.
  if (is_training(arguments)) {
    catch_stop_signals();
    std::signal(SIGPIPE, SIG_IGN);
  }
  // Past a quota on file size, a write then fails with a message.
  std::signal(SIGXFSZ, SIG_IGN);

  std::unique_ptr<World> world;
  ExitCode code = ExitCode::failure;
  std::string message;
  try {
    world = World::join();
    use_default_float_environment();  // MPI has loaded its plugins by now
    return static_cast<int>(run_and_finalize(arguments, *world, since_start));
  } catch (const Error& error) {
    code = error.code();
    message = error.what();
  } catch (const std::bad_alloc&) {
    message =
        "out of memory; ask for more, state what there is with --memory, lower --grain, or use a "
        "smaller model";
  } catch (const std::exception& error) {
    message = error.what();
  }

  if (!world) {
    if (is_first_launched() || code != ExitCode::bad_input) {
      print_error(message);
      write_status(code);
    } else {
      // A launcher may end all copies when one fails, so the first needs time to give the reason.
      sleep(2);
    }
    return static_cast<int>(code);
  }
  const bool is_one_of_many = world->size() > 1;
  print_error(is_one_of_many ? fmt::format("rank {} on {}: {}", world->rank(), host_name(), message)
                             : message);
  write_status(code);
  world->abort(static_cast<int>(code));
}
