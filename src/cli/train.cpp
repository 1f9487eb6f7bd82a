#include <numeric>

#include "cli/command_line.hpp"
#include "cli/summary.hpp"
#include "cli/train_options.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

// The stored recipe, with the options of this command on top. `line` is bound to `recipe`.
Recipe override_recipe(const Recipe& stored, const CommandLine& line, Recipe& recipe) {
  recipe = stored;
  line.apply();
  // The stored loss scale options belong to the stored precision.
  if (recipe.precision != stored.precision) {
    recipe.loss_scale = line.has("loss-scale") ? recipe.loss_scale : 0;
    recipe.loss_scale_window = line.has("loss-scale-window") ? recipe.loss_scale_window : 0;
  }
  return recipe;
}

void print_introduction(std::FILE* stream, Session& session, bool has_batch, Console& console) {
  print_start(stream, session);
  const Dataset* validation = session.validation_data();
  print_field(stream, "validation",
              validation != nullptr ? validation->info().summary : "none (no --val-data)");
  for (const std::string& warning : session.warnings()) {
    console.warn(warning);
  }
  if (const std::optional<int64_t> step = session.resumed_step()) {
    console.note(fmt::format("resuming {} from step {}", session.run().folder.path(), *step));
  } else if (!has_batch) {
    console.note("no --batch was given, so the layout has set it; this run keeps that batch");
  }
  std::fflush(stream);
}

void print_outcome(const Session& session, const Outcome& outcome, bool json, Console& console) {
  const RunState& run = session.run();
  const int64_t step = run.record.step;
  const std::string checkpoint = run.folder.checkpoint_path(step);
  console.print_totals();
  if (const std::vector<double>& pauses = run.save_pauses; pauses.size() > 1) {
    console.note(fmt::format("{} saves held training up for {:.3f}s in all", pauses.size(),
                             std::accumulate(pauses.begin(), pauses.end(), 0.0)));
  }
  if (outcome.reason.empty()) {
    console.note(fmt::format("{}finished at step {}: {}",
                             session.was_already_finished() ? "already " : "", step, checkpoint));
  } else {
    console.note(fmt::format("stopped by {} at step {}: {}; the same command resumes",
                             outcome.reason, step, checkpoint));
  }
  console.note("state hash " + run.saved_hash);
  if (json) {
    print_json({{"step", step},
                {"finished", outcome.reason.empty()},
                {"checkpoint", checkpoint},
                {"state_hash", run.saved_hash}});
  }
}

}  // namespace

ExitCode run_train(const Invocation& invocation) {
  World& world = invocation.world;
  TrainOptions options;
  const CommandLine line(invocation, train_settings(options));
  world.set_hang_timeout(options.session.hardware.hang_timeout);
  world.together([&] {
    if (options.session.folder.empty()) {
      refuse("name the run folder with --out. Example: {}", invocation.command.example);
    }
  });
  // A command that names its data is the whole recipe, so an option taken out of it is a change. A
  // command that names no data resumes with the stored recipe.
  if (!line.has("data")) {
    options.session.recipe_on_resume = [&](const Recipe& stored) {
      return override_recipe(stored, line, options.recipe);
    };
  }
  if (line.has("data") || line.has("val-data")) {
    options.session.validation_data = options.validation_data;
  }

  Session session(world, options.recipe, options.session);
  std::optional<Console> console;
  if (world.is_root()) {
    std::FILE* stream = options.json ? stderr : stdout;
    session.add_observer(console.emplace(
        stream, options.progress, session.record().total_steps, options.session.log_every,
        session.plan().data->info().unit, target_unit(session.record())));
    if (!session.was_already_finished()) {
      print_introduction(stream, session, line.has("batch"), *console);
    }
  }
  const Outcome outcome = session.train(Deadline(options.time_limit, invocation.since_start));
  if (console) {
    print_outcome(session, outcome, options.json, *console);
  }
  return outcome.code;
}

}  // namespace lockstep
