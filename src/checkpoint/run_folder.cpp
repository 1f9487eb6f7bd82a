#include "lockstep/checkpoint/run_folder.hpp"

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "lockstep/checkpoint/frozen_file.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/archive.hpp"
#include "lockstep/formats/input_file.hpp"
#include "lockstep/formats/unused_path.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view recipe_header =
    "# Written by lockstep: the whole recipe of this run, with its defaults filled in.";

constexpr const char* event_file_pattern = "events.out.tfevents.*.lockstep";

void check(const std::error_code& error, const char* verb, const std::string& path) {
  if (error) {
    fail("cannot {} {}: {}", verb, path, error.message());
  }
}

// None for a folder that does not exist.
std::vector<fs::path> files_in(const std::string& folder) {
  std::error_code error;
  const fs::directory_iterator files(folder, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    refuse("cannot read the folder {}: {}", folder, error.message());
  }
  return {fs::begin(files), fs::end(files)};
}

void rename_file(const std::string& path, const std::string& new_name) {
  std::error_code error;
  fs::rename(path, new_name, error);
  check(error, "rename", path);
}

// Renames a file that is not this run's, and returns a warning.
std::string set_aside(const std::string& path) {
  const std::string new_name = unused_path(path + ".original");
  rename_file(path, new_name);
  return fmt::format("{} is not as this run left it, so it is kept as {}", path, new_name);
}

// Empty for anything but a regular file.
std::string first_bytes(const std::string& path, size_t count) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) ? InputFile(path).text(0, static_cast<int64_t>(count))
                                            : "";
}

bool has_content(const std::string& path, const std::string& text) {
  return first_bytes(path, text.size() + 1) == text;
}

void remove_file(const std::string& path) {
  std::error_code error;
  fs::remove(path, error);
  check(error, "remove", path);
}

// Makes a hard link, or a copy where the file system has no hard links.
void link_atomically(const std::string& path, const std::string& new_name) {
  const std::string partial = unused_path(new_name + ".partial");
  std::error_code error;
  fs::create_hard_link(path, partial, error);
  if (error) {
    fs::copy_file(path, partial, error);
  }
  if (!error) {
    fs::rename(partial, new_name, error);
  }
  // Renaming one link over another of the same file leaves both.
  remove_file(partial);
  check(error, "write", new_name);
}

}  // namespace

std::string RunFolder::checkpoint_path(int64_t step) const {
  return fmt::format("{}/checkpoints/step-{:08}.h5", path_, step);
}

std::vector<std::string> RunFolder::log_paths() const {
  std::vector<std::string> paths = {metrics_path()};
  for (const fs::path& file : files_in(tensorboard_path())) {
    paths.push_back(file);
  }
  return paths;
}

bool RunFolder::reserves(const std::string& file) const {
  const std::string name = fs::path(file).filename();
  const std::string folder = fs::path(file).parent_path();
  return file == recipe_path() || file == metrics_path() || file == best_path() ||
         (folder == path_ && glob_matches(frozen_file_pattern, name)) ||
         (folder == path_ + "/checkpoints" && glob_matches("step-*.h5", name)) ||
         (folder == tensorboard_path() && glob_matches(event_file_pattern, name));
}

std::vector<int64_t> RunFolder::checkpoint_steps() const {
  constexpr std::string_view prefix = "step-";
  std::vector<int64_t> steps;
  for (const fs::path& file : files_in(path_ + "/checkpoints")) {
    const std::string name = file.filename();
    int64_t step = -1;
    if (name.starts_with(prefix)) {
      std::from_chars(name.data() + prefix.size(), name.data() + name.size(), step);
    }
    if (step >= 0 && fs::path(checkpoint_path(step)).filename() == name) {
      steps.push_back(step);
    }
  }
  std::ranges::sort(steps);
  return steps;
}

NewestCheckpoint RunFolder::newest_checkpoint() const {
  NewestCheckpoint newest = {.steps = checkpoint_steps()};
  for (auto step = newest.steps.rbegin(); step != newest.steps.rend(); ++step) {
    try {
      Checkpoint checkpoint = read_checkpoint(checkpoint_path(*step));
      if (checkpoint.record.step != *step) {
        refuse("{} holds step {}, against its name", checkpoint.path, checkpoint.record.step);
      }
      newest.checkpoint = std::move(checkpoint);
      return newest;
    } catch (const NewerFormat&) {
      throw;
    } catch (const Error& error) {
      newest.faults.emplace_back(error.what());
    }
  }
  std::error_code ignored;
  if (newest.steps.empty() && !fs::exists(best_path(), ignored)) {
    return newest;
  }
  // A live run may have replaced every file that was listed.
  if (checkpoint_steps() != newest.steps) {
    return newest_checkpoint();
  }
  if (newest.steps.empty()) {
    refuse("{} has no checkpoint but {}. Name that file, or start afresh in another folder", path_,
           best_path());
  }
  refuse("{} has no valid checkpoint. Restore one, or start afresh in another folder:\n  {}", path_,
         join(newest.faults, "\n  "));
}

// A file with such a name is this run's only if it starts as the finished file would.
void RunFolder::remove_partial_files() const {
  const auto remove_matching = [](const std::string& folder, const std::string& name,
                                  std::string_view start) {
    for (const fs::path& file : files_in(folder)) {
      if (glob_matches(name + ".partial", file.filename()) ||
          glob_matches(name + ".partial[0-9]", file.filename())) {
        std::string found = first_bytes(file, start.size());
        std::erase(found, '\0');  // a crash of the node may leave zeros
        if (fs::is_regular_file(file) && start.starts_with(found)) {
          remove_file(file);
        }
      }
    }
  };
  constexpr std::string_view archive_start = "lockstep archive";
  remove_matching(path_ + "/checkpoints", "step-[0-9]*[0-9].h5", archive_start);
  remove_matching(path_, "best.h5", archive_start);
  remove_matching(path_, frozen_file_pattern, archive_start);
  remove_matching(path_, "recipe.ini", recipe_header);
  remove_matching(path_, "metrics.jsonl", R"({"kind":")");
}

// Returns a warning, or nothing if there are no logs. Other programs' event files stay in place.
std::string RunFolder::set_logs_aside() const {
  const std::string events_folder = unused_path(tensorboard_path() + ".original");
  for (const fs::path& file : files_in(tensorboard_path())) {
    if (glob_matches(event_file_pattern, file.filename())) {
      std::error_code error;
      fs::create_directory(events_folder, error);
      check(error, "create", events_folder);
      rename_file(file, events_folder / file.filename());
    }
  }
  return first_bytes(metrics_path(), 1).empty() ? "" : set_aside(metrics_path());
}

// best.h5 may be replaced only by a checkpoint that beat it on the same validation data. Any other
// best.h5, as after a change of that data or a return to an earlier step, gets a second name.
// Returns a warning if so.
std::string RunFolder::keep_other_best(const RunRecord& record) const {
  if (!is_path_taken(best_path())) {
    return "";
  }
  RunRecord best;
  try {
    best = read_checkpoint(best_path()).record;
  } catch (const Error&) {
    return set_aside(best_path());
  }
  const bool is_current = best.step == record.best_step && best.best_value == record.best_value;
  // The previous job may have been killed after its save, but before it marked the best.
  const bool is_beaten = record.best_step == record.step &&
                         record.validation.beats(record.best_value, best.best_value) &&
                         best.validation.best_by == record.validation.best_by &&
                         best.validation_fingerprint == record.validation_fingerprint;
  const std::string name = fmt::format("{}/best-step-{:08}.h5", path_, best.step);
  constexpr size_t header_bytes = 512;  // they hold the hash of the rest
  if (is_current || is_beaten ||
      first_bytes(name, header_bytes) == first_bytes(best_path(), header_bytes)) {
    return "";
  }
  const std::string unused_name = unused_path(name);
  link_atomically(best_path(), unused_name);
  return fmt::format("a later validation may replace {}, so it is also kept as {}", best_path(),
                     unused_name);
}

std::vector<std::string> RunFolder::prepare(const RunRecord& record,
                                            const std::string& stored_recipe) const {
  std::error_code error;
  fs::create_directories(path_ + "/checkpoints", error);
  check(error, "create", path_ + "/checkpoints");
  remove_partial_files();
  for (const int64_t later : checkpoint_steps()) {
    if (later > record.step) {
      rename_file(checkpoint_path(later), unused_path(checkpoint_path(later) + ".damaged"));
    }
  }

  std::vector<std::string> warnings = {keep_other_best(record)};
  const auto with_header = [](const std::string& recipe) {
    return fmt::format("{}\n{}", recipe_header, recipe);
  };
  const std::string text = with_header(recipe_text(record.recipe));
  if (!has_content(recipe_path(), text)) {
    // Without a checkpoint, only an equal recipe shows that the logs are from this run's first job.
    if (stored_recipe.empty()) {
      warnings.push_back(set_logs_aside());
    }
    if (is_path_taken(recipe_path()) && !has_content(recipe_path(), with_header(stored_recipe))) {
      warnings.push_back(set_aside(recipe_path()));
    }
    AtomicFile file(recipe_path());
    file.write(text);
    file.commit();
  }
  std::erase(warnings, "");
  return warnings;
}

void RunFolder::mark_best(const RunRecord& record) const {
  if (record.best_step == record.step) {
    const bool has_links = std::ranges::any_of(files_in(path_), [](const fs::path& file) {
      return glob_matches(frozen_file_pattern, file.filename());
    });
    (has_links ? copy_to_run_folder : link_atomically)(checkpoint_path(record.step), best_path());
  }
}

void RunFolder::prune(const RunRecord& record) const {
  const std::vector<int64_t> steps = checkpoint_steps();
  for (int64_t old = 0; record.keep > 0 && old < std::ssize(steps) - record.keep; ++old) {
    const std::string path = checkpoint_path(steps[old]);
    std::error_code ignored;
    const bool is_source = fs::equivalent(path, record.recipe.model.init_from, ignored);
    // A run writes no symbolic links, and nothing but archives.
    if (steps[old] > record.kept_up_to && !is_source && !fs::is_symlink(path, ignored) &&
        is_archive(path)) {
      remove_file(path);
    }
  }
}

Checkpoint open_run(const std::string& path, std::vector<std::string>& faults) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) {
    return read_checkpoint(path);
  }
  NewestCheckpoint newest = RunFolder(path).newest_checkpoint();
  if (!newest.checkpoint) {
    refuse("{} has no checkpoints/step-*.h5; name a run folder or a checkpoint file", path);
  }
  faults = newest.faults;
  return std::move(*newest.checkpoint);
}

}  // namespace lockstep
