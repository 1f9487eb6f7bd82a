#include "cli/summary.hpp"

#include <algorithm>

#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/optim/muon.hpp"
#include "lockstep/report/console.hpp"

namespace lockstep {
namespace {

std::string batch_text(const Batches& batches, const Split& split, const std::string& unit) {
  const int64_t batch = batches.samples_in(0);
  const int64_t rest = batch % batches.grain();
  std::string text = fmt::format("{} in {} of {}", counted(batch, unit),
                                 counted(split.grains, "grain"), std::min(batch, batches.grain()));
  if (rest > 0 && split.grains > 1) {
    text += fmt::format(", the last of {}", rest);
  }
  return batch < batches.batch() ? text + " (all the data; --batch is larger)" : text;
}

std::string layout_text(const Layout& layout, const Split& split) {
  const bool even = split.grains % layout.ranks == 0;
  std::string text = fmt::format(
      "{} x {}; {}{} a rank, as micro-batch {} x accumulate {}", counted(layout.ranks, "rank"),
      counted(split.workers / layout.ranks, "worker"), even ? "" : "up to ",
      counted(split.grains_per_rank, "grain"), split.micro_batch, split.accumulate);
  if (const int64_t teams = split.grains_at_once; teams < layout.threads) {
    text += fmt::format("; {} at once, on {}{} threads{}", counted(teams, "grain"),
                        layout.threads % teams == 0 ? "" : "about ",
                        ceil_div(layout.threads, teams), teams > 1 ? " each" : "");
  }
  if (split.idle_workers > 0) {
    text += fmt::format("; {} of {} idle", split.idle_workers, counted(split.workers, "worker"));
  }
  return text;
}

std::string length_text(const Batches& batches, const std::string& unit) {
  const int64_t last = batches.samples_in(batches.steps_per_epoch() - 1);
  const double epochs = double(batches.total_steps()) / double(batches.steps_per_epoch());
  return fmt::format("{} per epoch{}; {} in all ({:.4g} epoch{})",
                     counted(batches.steps_per_epoch(), "step"),
                     last < batches.samples_in(0) ? ", the last of " + counted(last, unit) : "",
                     counted(batches.total_steps(), "step"), epochs, epochs == 1 ? "" : "s");
}

std::string base_lr_text(const Recipe& recipe, const LearningRate& lr) {
  std::string text = fmt::format("{:.6g}", lr.base());
  if (recipe.lr.base_batch > 0 && recipe.lr.scaling != LrScaling::none) {
    text += fmt::format(" = {:.6g} x {}({} / {})", recipe.lr.lr,
                        recipe.lr.scaling == LrScaling::sqrt ? "sqrt" : "", recipe.batch,
                        recipe.lr.base_batch);
  }
  if (lr.warmup_steps() > 0) {
    text += ", after a warm-up of " + counted(lr.warmup_steps(), "step");
  }
  return text;
}

std::string decay_text(const LrRecipe& recipe, const LearningRate& lr) {
  switch (recipe.schedule) {
    case LrSchedule::exponential:
      if (recipe.decay == 1) {
        return "none";
      }
      return fmt::format("x{:.6g} every {} ({:.6g} epoch{}){}", recipe.decay,
                         counted(lr.decay_steps(), "step"), recipe.epochs_per_decay,
                         recipe.epochs_per_decay == 1 ? "" : "s",
                         recipe.staircase ? "" : ", smoothly");
    case LrSchedule::piecewise: {
      std::vector<std::string> changes;
      for (const int64_t step : lr.change_steps()) {
        changes.push_back(fmt::format("{:.6g} from step {}", lr.at(step), count_text(step)));
      }
      return join(changes, ", ");
    }
    case LrSchedule::cosine:
      return "along a cosine, until the last step";
    case LrSchedule::linear:
    case LrSchedule::wsd:
      return fmt::format("in a line, from step {} to the last", count_text(lr.descent_start()));
    case LrSchedule::inverse_sqrt:
      break;
  }
  return "with the inverse square root of the step";
}

std::string precision_text(const Recipe& recipe) {
  switch (recipe.precision) {
    case Precision::fp32:
      break;
    case Precision::tf32:
      return "tf32";
    case Precision::bf16:
      return "bf16 with fp32 master weights";
    case Precision::fp16:
      return "fp16 with fp32 master weights and a loss scale";
  }
  return "fp32";
}

// "1x28x28 -> 10", or for a captured model "input image, target mask".
std::string signature_text(const Model& model) {
  const Schema fields = data_needs(model.recipe().model, model.assets()).fields;
  if (fields.empty()) {
    return shape_text(model.shapes().input) + " -> " + shape_text(model.shapes().output);
  }
  std::vector<std::string> parts;
  for (const Field& field : fields) {
    parts.push_back((field.role == Role::input ? "input " : "target ") + field.name);
  }
  return join(parts, ", ");
}

std::string muon_text(const ModelSpec& spec) {
  std::vector<std::string> others;
  for (const TensorSpec& tensor : spec.parameters) {
    if (!tensor.is_muon_matrix && is_matrix(tensor.shape)) {
      others.push_back(tensor.name);
    }
  }
  const auto count = std::ranges::count_if(spec.parameters, &TensorSpec::is_muon_matrix);
  return fmt::format("updates {} {}; AdamW has the vectors{}", count,
                     count == 1 ? "matrix" : "matrices",
                     others.empty()       ? ""
                     : others.size() <= 6 ? " and " + join(others, ", ")
                                          : fmt::format(" and {} other matrices", others.size()));
}

}  // namespace

void print_field(std::FILE* stream, const std::string& label, const std::string& text) {
  std::fputs(fmt::format("{:<11} {}\n", label, text).c_str(), stream);
}

Split split_of(const Batches& batches, const Layout& layout, int64_t grains_in_flight,
               bool is_gpu) {
  const int64_t grains = batches.grains_in(0);
  const int64_t share = ceil_div(grains, layout.ranks);
  const int64_t in_flight = grains_in_flight > 0 ? std::min(grains_in_flight, share) : share;
  const int64_t workers = layout.ranks * layout.threads;
  const int64_t busy = is_gpu ? std::min(grains, layout.ranks * in_flight)
                              : std::min(grains, layout.ranks) * layout.threads;
  return {
      .grains = grains,
      .grains_per_rank = share,
      .micro_batch = std::min(in_flight * batches.grain(), batches.samples_in(0)),
      .accumulate = ceil_div(share, in_flight),
      .workers = workers,
      .idle_workers = workers - busy,
      .grains_at_once = is_gpu ? layout.threads : cpu_grains_at_once(layout.threads, in_flight)};
}

std::string model_text(const Recipe& recipe, const Model& model) {
  const int64_t frozen = model.spec().frozen_count();
  return fmt::format("{}, {}, {}{}, {}", recipe.model.name, signature_text(model),
                     counted(model.spec().parameter_count(), "parameter"),
                     frozen > 0 ? fmt::format(" ({} frozen)", count_text(frozen)) : "",
                     precision_text(recipe));
}

std::string target_unit(const RunRecord& record) {
  const SampleKind kind = data_needs(record.recipe.model, record.assets).samples;
  return kind == SampleKind::text || kind == SampleKind::parallel_text ? "token" : "sample";
}

Evaluation evaluation_of(const History& history, const History::Validation& row) {
  Evaluation evaluation = {static_cast<int64_t>(row.step), static_cast<int64_t>(row.samples),
                           row.loss,
                           std::isnan(row.accuracy) ? std::nullopt : std::optional(row.accuracy)};
  for (const auto& [name, points] : history.metrics) {
    const auto found = std::ranges::lower_bound(points, row.step, {}, &History::Point::step);
    if (found != points.end() && found->step == row.step) {
      evaluation.metrics.push_back({name, {found->value}});
    }
  }
  return evaluation;
}

void print_derived(std::FILE* stream, const Recipe& recipe, const Batches& batches,
                   const LearningRate& lr, const Layout& layout, const Split& split,
                   const std::string& unit) {
  print_field(stream, "batch", batch_text(batches, split, unit));
  print_field(stream, "layout", layout_text(layout, split));
  print_field(stream, "length", length_text(batches, unit));
  print_field(stream, "rate", base_lr_text(recipe, lr));
  const double floor = recipe.lr.min_lr;
  print_field(
      stream, "decay",
      decay_text(recipe.lr, lr) + (floor > 0 ? fmt::format(", down to {:.6g}", floor) : ""));
  std::ranges::for_each(ineffective_options(recipe), print_warning);
}

void print_memory(std::FILE* stream, const MemoryPlan& plan) {
  const RankMemory& memory = plan.memory;
  const std::string saving =
      fmt::format(plan.resources.is_gpu ? fmt::runtime("; {} on the host for saving")
                                        : fmt::runtime(", {} for saving"),
                  bytes_text(memory.snapshot));
  print_field(
      stream, "memory",
      fmt::format("about {} a {}: {} of state, {} of activations{}",
                  bytes_text(plan.needed_bytes()), plan.resources.is_gpu ? "GPU" : "CPU rank",
                  bytes_text(memory.state + memory.copies), bytes_text(memory.activations),
                  memory.snapshot > 0 ? saving : ""));
  print_field(stream, "", plan.text());
}

void print_hardware(std::FILE* stream, const Hardware& hardware) {
  print_field(stream, "device",
              fmt::format("{} ({})", hardware.device->info().kind, hardware.reason));
  for (size_t rank = 0; rank < hardware.ranks.size(); ++rank) {
    print_field(stream, fmt::format("rank {}", rank), hardware.ranks[rank]);
  }
  std::ranges::for_each(hardware.warnings, print_warning);
}

void print_start(std::FILE* stream, Session& session) {
  const TrainingPlan& plan = session.plan();
  const int64_t in_flight = session.runner().grains_in_flight();
  Layout layout = session.layout();
  // On a GPU a worker is a stream, and each grain in flight has one.
  layout.threads = session.hardware().is_gpu ? in_flight : session.hardware().threads;
  print_field(stream, "data", plan.data->info().summary);
  print_field(stream, "model", model_text(plan.recipe, plan.model));
  if (plan.recipe.optimizer.kind == OptimizerKind::muon) {
    print_field(stream, "muon", muon_text(plan.model.spec()));
  }
  std::ranges::for_each(plan.model.traits().warnings, print_warning);
  print_derived(stream, plan.recipe, plan.batches, plan.lr, layout,
                split_of(plan.batches, layout, in_flight, session.hardware().is_gpu),
                plan.data->info().unit);
  print_memory(stream, session.memory_plan());
  print_hardware(stream, session.hardware());
  if (!session.collectives().empty()) {
    print_field(stream, "collectives", session.collectives());
  }
}

}  // namespace lockstep
