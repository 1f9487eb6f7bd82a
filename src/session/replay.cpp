#include "lockstep/session/replay.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <tuple>
#include <utility>

#include "lockstep/checkpoint/moved_run.hpp"
#include "lockstep/formats/input_file.hpp"
#include "lockstep/report/json.hpp"
#include "session/root_io.hpp"

namespace lockstep {
namespace {

using StepFigures = std::map<int64_t, History::Step>;

// The steps after `first` in metrics.jsonl. A torn line has none, and null stands for NaN.
StepFigures logged_steps(const std::string& path, int64_t first) {
  StepFigures steps;
  std::ifstream file(path);
  for (std::string text; std::getline(file, text);) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    const auto number = [&](const char* key) {
      return line.contains(key) && line[key].is_number() ? line[key].get<double>() : NAN;
    };
    if (line.contains("kind") && line["kind"] == "train" &&
        number("step") > static_cast<double>(first) && number("step") < 0x1p62) {
      steps[std::llround(number("step"))] = {number("loss"), number("lr"), number("gnorm")};
    }
  }
  return steps;
}

// The steps at which a change was accepted, from `first` on.
std::vector<int64_t> change_steps(const RunRecord& record, int64_t first) {
  std::vector<int64_t> steps;
  for (const Departure& departure : record.departures) {
    if (departure.step >= first && departure.text.starts_with(accepted_change)) {
      steps.push_back(departure.step);
    }
  }
  return steps;
}

// What a run folder says of a stretch. For rank 0.
struct Evidence {
  Evidence() = default;
  explicit Evidence(const ReplayOptions& options);

  std::string compare(const StepReport& report) const;

  Checkpoint start;  // without tensors, if it stands for the first weights
  int64_t last = 0;
  RunRecord trained_with;  // of a checkpoint that has the stretch's recipe
  StepFigures logged;
  std::vector<History::Step> history;
  std::map<int64_t, std::string> state_hashes;  // by step
  std::vector<std::string> warnings;
};

Evidence::Evidence(const ReplayOptions& options) {
  const RunFolder folder(options.folder);
  const std::vector<int64_t> steps = std::filesystem::is_directory(folder.path())
                                         ? folder.checkpoint_steps()
                                         : std::vector<int64_t>();
  if (steps.empty()) {
    refuse("{} has no checkpoints/step-*.h5; name a run folder, and the steps with --steps",
           options.folder);
  }
  last = options.last >= 0 ? options.last : steps.back();
  const int64_t first = options.first >= 0 ? options.first : last - 1;
  if (first < 0 || first >= last) {
    refuse("there is no step after step {} and up to step {}; give --steps A:B, with A below B",
           std::max<int64_t>(first, 0), last);
  }
  // Newest first: from the checkpoint that ends the stretch, if one does, back to its start.
  std::vector<Checkpoint> found;
  const auto ending = std::min(std::ranges::lower_bound(steps, last), steps.end() - 1);
  for (auto step = std::make_reverse_iterator(ending + 1); step != steps.rend(); ++step) {
    try {
      found.push_back(read_checkpoint(folder.checkpoint_path(*step)));
    } catch (const NewerFormat&) {
      throw;
    } catch (const Error& error) {
      warnings.push_back(fmt::format("{}; it is left out", error.what()));
      continue;
    }
    if (*step <= first) {
      start = found.back();
      break;
    }
    state_hashes[*step] = found.back().state_hash;
    found.back().state = {};
  }
  if (found.empty()) {
    refuse("{} has no valid checkpoint for those steps:\n  {}", folder.path(),
           join(warnings, "\n  "));
  }

  const int64_t from = start.record.step;
  const std::vector<int64_t> changes = change_steps(found.front().record, from + 1);
  const auto unchanged = std::ranges::find_if(found, [&](const Checkpoint& checkpoint) {
    return change_steps(checkpoint.record, from + 1).empty();
  });
  if (!changes.empty() && (changes[0] < last || unchanged == found.end() ||
                           change_steps(unchanged->record, from).size() + changes.size() !=
                               change_steps(found.front().record, from).size())) {
    std::vector<std::string> kept(steps.size());
    std::ranges::transform(steps, kept.begin(), [](int64_t step) { return std::to_string(step); });
    refuse(
        "the recipe or the data changed after step {}, so a replay needs a checkpoint on its own "
        "side of that; this one would start at step {}. The run has those of steps {}",
        changes[0], from, join(kept, ", "));
  }
  trained_with = unchanged->record;
  history = std::move(found.front().history.steps);
  logged = logged_steps(folder.metrics_path(), from);
  const int64_t known = std::max(std::ssize(history), logged.empty() ? 0 : logged.rbegin()->first);
  if (last > known) {
    refuse("{} has no record of step {}: its last is {}", folder.path(), last, known);
  }
  // A job writes recipe.ini as it starts, so that shows a change which no checkpoint has yet.
  if (const Checkpoint& newest = found.front();
      last > newest.record.step &&
      !InputFile(folder.recipe_path()).text(0, INT32_MAX).ends_with(newest.recipe_text)) {
    refuse("the steps after {0} have a recipe that no checkpoint holds yet; end --steps at {0}",
           newest.record.step);
  }
  if (start.state.empty()) {
    start.record = trained_with;
    start.record.step = 0;
    start.record.loss_scale = {};
    start.record.parameters = {};
    start.record.departures = {};
  }
  start.record.validated_step = -1;  // or a run that stopped early would count as finished
}

// Describes the first figure that differs, or returns "".
std::string Evidence::compare(const StepReport& report) const {
  const auto difference = [&](const History::Step& old, const char* source) -> std::string {
    const std::tuple<const char*, double, double> figures[] = {
        {"loss", report.loss, old.loss},
        {"learning rate", report.lr, old.lr},
        {"gradient's norm", report.gradient_norm, old.gradient_norm}};
    for (const auto& [name, now, then] : figures) {
      if (now != then && (std::isfinite(now) || std::isfinite(then))) {
        return fmt::format("the {} is {}, but {} has {}", name, now, source, then);
      }
    }
    return "";
  };
  const auto line = logged.find(report.step);
  const std::string in_log = line == logged.end() ? "" : difference(line->second, "metrics.jsonl");
  return in_log.empty() && report.step <= std::ssize(history)
             ? difference(history[report.step - 1], "the checkpoint's history")
             : in_log;
}

// Accepts any change, so that it can refuse them all in its own words: all but those that the run
// itself accepted at that step.
std::unique_ptr<Session> open_replay(World& world, const ReplayOptions& options,
                                     Evidence& evidence) {
  RunRecord& trained = evidence.trained_with;
  broadcast_record(world, trained);
  Recipe recipe =
      MovedInputs(trained, options.folder).recipe(trained.recipe, MovedInputs::Prefer::new_place);
  recipe.data.path = options.data.empty() ? recipe.data.path : options.data;
  std::unique_ptr<Session> session;
  try {
    session = std::make_unique<Session>(world, recipe,
                                        SessionOptions{.folder = options.folder,
                                                       .hardware = options.hardware,
                                                       .loop = {.monitor = {.every = 0}},
                                                       .validation_data = "",
                                                       .accept_changes = true,
                                                       .replay_from = evidence.start});
  } catch (const SharedError& error) {
    if (!std::string_view(error.what()).starts_with("cannot open")) {
      throw;
    }
    throw SharedError(error.code(),
                      fmt::format("{}. A replay needs the run's data (--data names its new place), "
                                  "and from step 0 its first weights too",
                                  error.what()));
  }
  const RunRecord& record = session->record();
  world.on_root([&] {
    if (record.data_fingerprint != trained.data_fingerprint || record.assets != trained.assets ||
        (change_steps(trained, record.step).empty() &&
         !change_steps(record, record.step).empty())) {
      refuse(
          "the data or the model's file is not what the run was trained with{}; put it back, or "
          "name the data's new place with --data",
          record.departures.empty() ? "" : " (" + record.departures.back().text + ")");
    }
    if (record.machine_fingerprint != trained.machine_fingerprint) {
      evidence.warnings.push_back(fmt::format(
          "the bits may differ for no fault: the run had [{}], and this replay has [{}]",
          trained.machine_fingerprint, record.machine_fingerprint));
    }
  });
  return session;
}

}  // namespace

ReplayResult replay_run(World& world, const ReplayOptions& options, Observer& observer) {
  Evidence evidence;
  run_root_io(world, [&] { evidence = Evidence(options); });
  world.broadcast(std::as_writable_bytes(std::span(&evidence.last, 1)));
  const std::unique_ptr<Session> session = open_replay(world, options, evidence);
  for (const std::string& warning : evidence.warnings) {
    observer.warn(warning);
  }
  session->add_observer(observer);

  ReplayResult result = {session->record().step, evidence.last};
  for (int64_t step = result.start + 1; step <= result.last; ++step) {
    try {
      result.difference = evidence.compare(session->step());
    } catch (const SharedError& error) {
      result.difference = error.what();
    }
    result.compared_steps +=
        step <= std::ssize(evidence.history) || evidence.logged.contains(step) ? 1 : 0;
    uint32_t flags[] = {!result.difference.empty(), evidence.state_hashes.contains(step)};
    world.max(flags);
    if (flags[0] == 0 && flags[1] != 0) {
      ++result.compared_checkpoints;
      const std::string hash = session->state_hash();
      if (world.is_root() && hash != evidence.state_hashes[step]) {
        result.difference = fmt::format("the state hash is {}, but the checkpoint has {}", hash,
                                        evidence.state_hashes[step]);
      }
      world.broadcast(result.difference);
      flags[0] = !result.difference.empty();
    }
    if (flags[0] != 0) {
      result.differing_step = step;
      break;
    }
  }
  return result;
}

}  // namespace lockstep
