#include "lockstep/checkpoint/run_folder.hpp"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>

#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view recipe_header =
    "# Written by lockstep: the whole recipe of this run, with its defaults filled in.";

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

// Renames a file to PATH + `ending`, with a number appended if that name is taken.
void set_aside(const std::string& path, const std::string& ending) {
  std::string free_name = path + ending;
  for (int copy = 2; fs::exists(free_name); ++copy) {
    free_name = fmt::format("{}{}{}", path, ending, copy);
  }
  std::error_code error;
  fs::rename(path, free_name, error);
  check(error, "rename", path);
}

void remove_file(const std::string& path) {
  std::error_code error;
  fs::remove(path, error);
  check(error, "remove", path);
}

// Makes a hard link, or a copy where the file system has no hard links.
void link_atomically(const std::string& path, const std::string& new_name) {
  const std::string partial = new_name + ".partial";
  std::error_code error;
  fs::create_hard_link(path, partial, error);
  if (error) {
    fs::copy_file(path, partial, fs::copy_options::overwrite_existing, error);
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

void RunFolder::prepare(int64_t step, const Recipe& recipe) const {
  std::error_code error;
  fs::create_directories(path_ + "/checkpoints", error);
  check(error, "create", path_ + "/checkpoints");
  remove_file(best_path() + ".partial");
  for (const fs::path& file : files_in(path_ + "/checkpoints")) {
    if (glob_matches("step-*.h5.partial", file.filename())) {
      remove_file(file);
    }
  }
  for (const int64_t later : checkpoint_steps()) {
    if (later > step) {
      set_aside(checkpoint_path(later), ".damaged");
    }
  }

  std::string first_line;
  if (std::getline(std::ifstream(recipe_path()), first_line) && first_line != recipe_header) {
    set_aside(recipe_path(), ".original");
  }
  AtomicFile file(recipe_path());
  file.write(fmt::format("{}\n{}", recipe_header, recipe_text(recipe)));
  file.commit();
}

void RunFolder::mark_best(const RunRecord& record) const {
  if (record.best_step == record.step) {
    link_atomically(checkpoint_path(record.step), best_path());
  }
}

void RunFolder::keep_newest(int64_t keep) const {
  const std::vector<int64_t> steps = checkpoint_steps();
  for (int64_t old = 0; keep > 0 && old < std::ssize(steps) - keep; ++old) {
    remove_file(checkpoint_path(steps[old]));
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
