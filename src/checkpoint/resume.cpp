#include "lockstep/checkpoint/run_folder.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "lockstep/config/layout.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

// A path may change. Its content is compared instead, by the data fingerprint and by init-hash.
bool is_only_a_path(const RecipeChange& change) {
  return only_locates_data(change.name) || change.name == "init-from" || change.name == "tokenizer";
}

bool changes_shapes(std::string_view option) {
  constexpr std::array options = {
      "model",           "hidden",      "classes",     "width-multiplier", "vq-codes", "vq-splits",
      "layers",          "heads",       "width",       "feed-forward",     "bias",     "vocabulary",
      "dense-couplings", "conv-blocks", "conv-filters"};
  return std::ranges::find(options, option) != options.end();
}

std::vector<RecipeChange> changes_between(const RunRecord& stored, const RunRecord& next) {
  std::vector<RecipeChange> changes = recipe_changes(stored.recipe, next.recipe);
  // A model's file may move. Its content is compared instead.
  if (stored.recipe.model.is_file() && next.recipe.model.is_file()) {
    std::erase_if(changes, [](const RecipeChange& change) { return change.name == "model"; });
    if (stored.assets != next.assets) {
      changes.push_back({"model", "the graph and weights that the run began with",
                         "others, in " + next.recipe.model.name});
    }
  }
  return changes;
}

// Refuses changes after which the checkpoint's tensors would mean something else.
void refuse_impossible(const RunRecord& stored, const RunRecord& next,
                       const std::vector<RecipeChange>& changes) {
  const bool both_adam = stored.recipe.optimizer.is_adam() && next.recipe.optimizer.is_adam();
  std::vector<std::string> impossible;
  for (const RecipeChange& change : changes) {
    if (changes_shapes(change.name) || (change.name == "optimizer" && !both_adam) ||
        change.name == "muon-parameters") {
      impossible.push_back(change.text());
    }
  }
  if (stored.shapes.input != next.shapes.input) {
    impossible.push_back(
        RecipeChange{"sample shape", shape_text(stored.shapes.input), shape_text(next.shapes.input)}
            .text());
  }
  if (!impossible.empty()) {
    refuse(
        "the run in --out cannot go on with another model or optimizer. Use a new --out, with "
        "--init-from to keep the weights:\n  {}",
        join(impossible, "\n  "));
  }
}

std::string dependence_on_length(LrSchedule schedule, int64_t descent) {
  if (schedule == LrSchedule::wsd) {
    return fmt::format(" (the rates after step {} depend on the length)", descent);
  }
  return fmt::format(" (the {} schedule depends on the length)",
                     schedule == LrSchedule::linear ? "linear" : "cosine");
}

// Describes the changes that alter the result, and so need --accept-changes.
std::vector<std::string> changes_to_accept(const RunRecord& stored, const RunRecord& next,
                                           const std::vector<RecipeChange>& changes,
                                           const std::string& changed_files,
                                           const LearningRate& lr) {
  const LearningRate stored_lr(stored.recipe.lr, Batches(stored.recipe, stored.data_samples));
  const int64_t descent = std::min(lr.descent_start(), stored_lr.descent_start());
  const bool length_changes_lr =
      next.total_steps != stored.total_steps && stored.step - 1 > descent;
  std::vector<std::string> lines;
  for (const RecipeChange& change : changes) {
    const bool is_length = change.name == "epochs" || change.name == "steps";
    if (is_length && length_changes_lr) {
      lines.push_back(change.text() + dependence_on_length(next.recipe.lr.schedule, descent));
    } else if (!is_length && !is_only_a_path(change)) {
      lines.push_back(change.text());
    }
  }
  if (stored.data_fingerprint != next.data_fingerprint || !changed_files.empty()) {
    const auto described = [](const RunRecord& record) {
      return fmt::format("{} ({}, fingerprint {:.8})", record.recipe.data.path,
                         counted(record.data_samples, "sample"), record.data_fingerprint);
    };
    lines.push_back(RecipeChange{"data", described(stored), described(next)}.text() +
                    (changed_files.empty() ? "" : ", with " + changed_files));
  } else {
    std::ranges::copy(scaling_changes(stored.schema, next.schema), std::back_inserter(lines));
  }
  return lines;
}

// Whether the same outputs on the same validation files would now have another loss.
bool changes_meaning_of_loss(const RunRecord& stored, const RunRecord& next,
                             const std::vector<RecipeChange>& changes) {
  std::vector<std::string> options = {
      "loss",     "label-smoothing", "class-axis", "sequence-length", "vq-norm",
      "vq-alpha", "vq-beta",         "vq-gamma",   "class-weights",   "pos-weight"};
  if (!counts_tokens(next.recipe)) {
    options.emplace_back("context");  // a transformer validates on pairs of any length
  }
  // A model's own loss, such as a density, may be in the units of its input.
  const ModelRecipe& model = next.recipe.model;
  const bool has_own_loss = model.loss == Loss::output || model.flow.sequence_length > 0;
  if (has_own_loss) {
    options.insert(options.end(), {"mean", "std"});
  }
  const auto is_listed = [&](const RecipeChange& change) {
    return std::ranges::count(options, change.name) > 0;
  };
  const auto is_rescaled = [&](const Field& field) {
    const Field* old = find_field(stored.schema, field.name);
    return (has_own_loss || field.role == Role::target) && old != nullptr && old->stored_dtype &&
           (old->divisor != field.divisor || old->void_label != field.void_label);
  };
  return std::ranges::any_of(changes, is_listed) || std::ranges::any_of(next.schema, is_rescaled);
}

// A run saves at each best validation, so if such a step is older than all of `steps`, it is gone.
bool has_pruned(const History& history, const std::vector<int64_t>& steps) {
  return std::ranges::any_of(history.validations, [&](const History::Validation& validation) {
    // The first finite loss is a best one.
    return std::isfinite(validation.loss) && validation.step < static_cast<double>(steps.front());
  });
}

// Only a run of format 1 or 2 has no stored type in its schema.
std::string advice_for_older_run(const RunRecord& stored, const RunRecord& next) {
  if (stored.data_fingerprint == next.data_fingerprint || stored.schema.at(0).stored_dtype) {
    return "";
  }
  return "\nAn earlier release began this run. If the files are unchanged, that release read them "
         "differently, as CHANGELOG.md lists (photos unturned, other tokens). Add --accept-changes "
         "to go on with today's reading, or finish the run with that release";
}

std::string machine_change(const std::string& stored, const std::string& next) {
  if (!stored.starts_with("numerics ")) {
    return fmt::format(
        "an earlier release, which rounded differently, trained the steps so far [{}]. The run "
        "goes on with [{}]",
        stored, next);
  }
  return fmt::format("the numerics version or the device changed from [{}] to [{}]", stored, next);
}

}  // namespace

RunRecord new_record(const TrainingPlan& plan, const std::string& data_fingerprint) {
  return {.total_steps = plan.batches.total_steps(),
          .recipe = plan.recipe,
          .shapes = plan.model.shapes(),
          .schema = plan.data->info().schema,
          .data_samples = plan.data->info().samples,
          .data_fingerprint = data_fingerprint,
          .assets = plan.model.assets()};
}

RunRecord resumed_record(const RunRecord& stored, const TrainingPlan& plan,
                         const std::string& data_fingerprint, const std::string& changed_files,
                         bool accept_changes) {
  RunRecord next = new_record(plan, data_fingerprint);
  next.step = stored.step;
  next.machine_fingerprint = stored.machine_fingerprint;
  next.kernel_plans = stored.kernel_plans;
  next.departures = stored.departures;
  next.validation_fingerprint = stored.validation_fingerprint;
  next.validation_files = stored.validation_files;
  next.keep = stored.keep;
  next.kept_up_to = stored.kept_up_to;
  next.validated_step = stored.validated_step;
  next.best_step = stored.best_step;
  next.best_loss = stored.best_loss;
  next.best_value = stored.best_value;
  next.improved_step = stored.improved_step;
  next.improved_value = stored.improved_value;
  next.validation = stored.validation;
  // A tensor that is now frozen loses its optimizer slots, and with them its count of updates.
  next.parameters = stored.parameters;
  std::erase_if(next.parameters, [&](const ParameterState& parameter) {
    return std::ranges::count(plan.model.spec().parameters, parameter.name, &TensorSpec::name) == 0;
  });

  const std::vector<RecipeChange> changes = changes_between(stored, next);
  refuse_impossible(stored, next, changes);
  const std::vector<std::string> differences =
      changes_to_accept(stored, next, changes, changed_files, plan.lr);
  if (!differences.empty() && !accept_changes) {
    refuse(
        "the run in --out is at step {} of another recipe. Undo the change, use a new --out, or "
        "add --accept-changes to go on with it:\n  {}{}",
        stored.step, join(differences, "\n  "), advice_for_older_run(stored, next));
  }
  if (next.total_steps < stored.step) {
    refuse(
        "the run in --out is already at step {}, but the recipe now ends at step {} (it was {}); "
        "raise --epochs or --steps, or use a new --out",
        stored.step, next.total_steps, stored.total_steps);
  }
  if (!differences.empty() && next.total_steps == stored.step) {
    refuse(
        "the run in --out ends at its present step, {}, so no step would be trained with the "
        "change. Undo it, or raise --epochs or --steps:\n  {}",
        stored.step, join(differences, "\n  "));
  }
  if (!differences.empty() && changes_meaning_of_loss(stored, next, changes)) {
    next.best_step = -1;
  }
  for (const std::string& difference : differences) {
    next.departures.push_back({stored.step, accepted_change + difference});
  }

  // A change may have fixed the overflows, and a lowered loss scale would take long to grow back.
  const bool has_fallen = stored.loss_scale.scale < next.recipe.loss_scale;
  const bool restarts_scale = next.recipe.precision != stored.recipe.precision ||
                              next.recipe.loss_scale != stored.recipe.loss_scale ||
                              (has_fallen && !differences.empty());
  next.loss_scale = restarts_scale ? LossScale{.skipped_steps = stored.loss_scale.skipped_steps}
                                   : stored.loss_scale;
  return next;
}

void record_keep(RunRecord& record, int64_t asked, const std::vector<int64_t>& steps,
                 const History& history) {
  constexpr int64_t default_keep = 3;
  if (asked >= 0) {
    record.keep = asked;
    record.kept_up_to = -1;
  } else if (record.keep < 0 && steps.empty()) {
    record.keep = default_keep;
  } else if (record.keep < 0) {
    // Formats 1 and 2 did not store --keep. So their checkpoints stay, and so do all later ones,
    // unless the run was pruning to the default or below.
    const bool was_pruning = std::ssize(steps) <= default_keep && has_pruned(history, steps);
    record.keep = was_pruning ? default_keep : 0;
    record.kept_up_to = record.step;
  }
}

void record_machines(RunRecord& record, const std::vector<std::string>& fingerprints_by_rank) {
  std::vector<std::string> distinct = fingerprints_by_rank;
  std::ranges::sort(distinct);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  const std::string fingerprint = join(distinct, " | ");
  if (distinct.size() > 1) {
    record.departures.push_back(
        {record.step,
         "the result depends on the layout, because the ranks differ: " + fingerprint});
  } else if (record.step > 0 && fingerprint != record.machine_fingerprint) {
    record.departures.push_back(
        {record.step, "the bits may differ from an undisturbed run's, because " +
                          machine_change(record.machine_fingerprint, fingerprint)});
  }
  if (fingerprint != record.machine_fingerprint) {
    record.kernel_plans.clear();
  }
  record.machine_fingerprint = fingerprint;
}

void record_kernel_plan(RunRecord& record, const std::string& problem, const std::string& plan) {
  const std::string cause = "the bits may depend on the layout or the restart, because";
  std::string& known = record.kernel_plans.try_emplace(problem, plan).first->second;
  const std::vector<Departure>& departures = record.departures;
  const bool is_recorded = !departures.empty() && departures.back().text.starts_with(cause);
  if (known != plan && !is_recorded) {
    record.departures.push_back(
        {record.step, fmt::format("{} the libraries chose both [{}] and [{}] for [{}]", cause,
                                  known, plan, problem)});
  }
  known = plan;
}

}  // namespace lockstep
