#include "cli/train_options.hpp"

#include <filesystem>

#include "cli/command_line.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/models/registry.hpp"

namespace lockstep {
namespace {

constexpr Bounds step_count = {0, 1e12};

Setting checkpoint_setting(LoopOptions& operation) {
  const std::string name = "checkpoint-every";
  const auto parse = [name, &operation](const std::string& text) {
    const bool is_time = text.find_first_of("smhdSMHD:") != std::string::npos;
    operation.checkpoint_seconds = is_time ? parse_duration(name, text) : 0;
    operation.checkpoint_steps = is_time ? 0 : parse_integer(name, text, step_count);
  };
  return {name, "N|TIME", "save every N steps, or after a time; 0 only at the end", parse,
          [&operation] { return number_text(operation.checkpoint_seconds / 60) + "m"; }};
}

SettingGroup operation_settings(TrainOptions& options) {
  LoopOptions& operation = options.operation;
  return {
      "Operation (free to change on every restart)",
      {text_setting("out", "DIR", options.out, "the run folder"),
       text_setting("val-data", "PATH", options.validation_data, "samples to validate on"),
       integer_setting("val-every", operation.validate_every, step_count,
                       "steps between validations (default: at each epoch's end)"),
       integer_setting("log-every", options.log_every, step_count,
                       "steps between log lines (default: metrics.jsonl gets every step, the "
                       "console a line every 10 s)"),
       choice_setting("progress", options.progress, {"auto", "bar", "lines"},
                      "auto draws a bar on a terminal"),
       checkpoint_setting(operation),
       integer_setting("keep", operation.keep, step_count,
                       "newest checkpoints to keep, beside best.h5; 0 keeps all"),
       integer_setting(
           "verify-every", operation.verify_every, step_count,
           "steps between comparisons of the ranks' weights, beside those at each save"),
       integer_setting("stop-at-step", operation.stop_at_step, step_count, "save there and exit 0"),
       duration_setting("time-limit", options.time_limit,
                        "save and exit 75 before this time is up"),
       flag_setting("accept-changes", options.accept_changes,
                    "resume although the recipe or the data has changed, and record that"),
       json_setting(options.json)}};
}

// So that the stored recipe means the same from any folder, and after the file is gone.
void make_absolute(std::string& path) {
  if (!path.empty()) {
    path = std::filesystem::absolute(path);
  }
}

}  // namespace

std::vector<SettingGroup> train_settings(TrainOptions& options) {
  std::vector<SettingGroup> groups = recipe_settings(options.recipe);
  groups.push_back(hardware_settings(options.hardware));
  groups.push_back(operation_settings(options));
  groups.push_back(monitor_settings(options.operation.monitor));
  return groups;
}

int64_t settle_recipe(Recipe& recipe, const Layout& layout) {
  settle_batch(recipe, layout);
  resolve(recipe);
  resolve_model(recipe.model);
  recipe.data.path = with_absolute_paths(recipe.data.path);
  make_absolute(recipe.model.init_from);
  make_absolute(recipe.model.text.tokenizer);
  if (recipe.model.is_onnx()) {
    make_absolute(recipe.model.name);
  }
  return grains_in_flight(layout, recipe);
}

void print_start(std::FILE* stream, const TrainingPlan& job, const Hardware& hardware,
                 Layout layout, int64_t grains_in_flight) {
  // On a GPU a worker is a stream, and each grain in flight has one.
  layout.threads = hardware.is_gpu ? grains_in_flight : hardware.threads;
  print_field(stream, "data", job.data->info().summary);
  print_field(stream, "model", model_text(job.recipe, job.model));
  for (const std::string& warning : job.model.traits().warnings) {
    print_warning(warning);
  }
  print_derived(stream, job.recipe, job.batches, job.lr, layout,
                split_of(job.batches, layout, grains_in_flight), job.data->info().unit);
  print_hardware(stream, hardware);
}

}  // namespace lockstep
