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

void print_warnings(const Session& session, Console& console) {
  for (const std::string& warning : session.warnings()) {
    console.warn(warning);
  }
}

void print_introduction(std::FILE* stream, Session& session, bool has_batch, Console& console) {
  print_start(stream, session);
  const Dataset* validation = session.validation_data();
  print_field(stream, "validation",
              validation != nullptr ? validation->info().summary : "none (no --val-data)");
  print_warnings(session, console);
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
  if (const RunRecord& record = run.record; record.stops_early()) {
    console.note(fmt::format(
        "{}finished early at step {}, as {} has not improved since step {}: {}; a higher "
        "--patience goes on",
        session.was_already_finished() ? "already " : "", step, record.validation.best_by,
        record.improved_step, checkpoint));
  } else if (outcome.reason.empty()) {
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

ExitCode train_and_print(Session& session, const Invocation& invocation,
                         const TrainOptions& options, bool has_batch) {
  std::optional<Console> console;
  if (invocation.world.is_root()) {
    std::FILE* stream = options.json ? stderr : stdout;
    session.add_observer(console.emplace(
        stream, options.progress, session.record().total_steps, options.session.log_every,
        session.plan().data->info().unit, target_unit(session.record())));
    if (session.was_already_finished()) {
      print_warnings(session, *console);
    } else {
      print_introduction(stream, session, has_batch, *console);
    }
  }
  const Outcome outcome = session.train(Deadline(options.time_limit, invocation.since_start));
  if (console) {
    print_outcome(session, outcome, options.json, *console);
  }
  return outcome.code;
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

  // After a touched data file, a new session goes on from the newest checkpoint. If that one is
  // interrupted too before it has saved, the files are still being worked on, so the job stops.
  for (bool is_repeat = false;; is_repeat = true) {
    Session session(world, options.recipe, options.session);
    try {
      return train_and_print(session, invocation, options, line.has("batch"));
    } catch (const DataTouched& error) {
      if (is_repeat && session.run().save_pauses.empty()) {
        throw;
      }
      if (world.is_root()) {
        print_warning(error.what());
      }
      options.session.shared_hardware = session.hardware();
      world.set_hang_timeout(options.session.hardware.hang_timeout);  // stops the steps' watchdog
    }
  }
}

}  // namespace lockstep
