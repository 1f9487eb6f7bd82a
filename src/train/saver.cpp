#include "train/saver.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

// The speed of a busy shared file system, assumed until a write has been timed.
constexpr double assumed_bytes_per_second = 50e6;

template <class Row>
void append_new_rows(std::vector<Row>& copy, const std::vector<Row>& rows) {
  copy.insert(copy.end(), rows.begin() + std::ssize(copy), rows.end());
}

// If a checkpoint survives a crash of the node, the logs up to its step must survive too.
void sync_log(const std::string& path) {
  const int file = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  if (file >= 0) {
    fdatasync(file);
    close(file);
  }
}

template <class Result>
bool is_ready(const std::future<Result>& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

Saver::Saver(const RankContext& context, const Model& model, RunState& run)
    : world_(context.world),
      device_(context.device),
      spec_(model.spec()),
      run_(run),
      frozen_(model, run.folder.path()),
      verified_step_(run.record.step) {
  if (world_.is_root()) {
    const size_t floats =
        run.state.parameters.size() * (1 + run.state.slots.size()) + run.state.average.size();
    write_seconds_ = static_cast<double>(floats * sizeof(float)) / assumed_bytes_per_second;
  }
}

void Saver::start_save() {
  const Stopwatch pause;
  copy_state();
  run_.saved_step = run_.record.step;
  since_save_.lap();
  if (world_.is_root()) {
    append_new_rows(history_.steps, run_.history.steps);
    append_new_rows(history_.validations, run_.history.validations);
    history_.metrics = run_.history.metrics;
    to_write_ = run_.record;
  }
  if (world_.size() == 1) {
    advance();
  }
  run_.save_pauses.push_back(pause.seconds());
}

void Saver::start_verify() {
  if (world_.size() > 1) {
    copy_state();
  }
}

void Saver::copy_state() {
  wait();
  device_.store(run_.state);
  copied_step_ = run_.record.step;
  if (world_.size() > 1) {
    hashing_ =
        std::async(std::launch::async, weights_hash, std::cref(spec_), std::cref(run_.state));
  }
}

bool Saver::is_hashing() const {
  return hashing_.valid() && !is_ready(hashing_);
}

void Saver::advance() {
  if (hashing_.valid()) {
    compare_ranks(hashing_.get());
  }
  if (to_write_) {
    writing_ = std::async(std::launch::async, &Saver::write, this, std::move(*to_write_));
    to_write_.reset();
  }
}

Saver::Written Saver::write(const RunRecord& record) {
  const Stopwatch stopwatch;
  // A checkpoint with such weights would evict the last good one.
  if (!is_finite(run_.state)) {
    throw Error(ExitCode::diverged,
                fmt::format("training diverged: the weights after step {} are NaN or infinite, and "
                            "were not saved. Lower --lr, or add a warm-up or --clip-norm",
                            record.step));
  }
  run_.lock->check();
  for (const std::string& path : run_.folder.log_paths()) {
    sync_log(path);
  }
  const std::vector<TensorView> state =
      name_tensors(spec_, run_.state, optimizer_slots(record.recipe.optimizer), record.step);
  const WriteProgress progress = [this] { ++progress_; };
  const Links links = frozen_.store(state, record.assets, progress);
  const std::string hash = write_checkpoint(run_.folder.checkpoint_path(record.step), record,
                                            history_, state, progress, links);
  run_.lock->check();
  run_.folder.mark_best(record);
  run_.folder.prune(record);
  return {hash, stopwatch.seconds()};
}

void Saver::wait_for_write() {
  if (!writing_.valid()) {
    return;
  }
  world_.wait_for_disk([&] { return is_ready(writing_); }, [&] { return progress_.load(); },
                       "a checkpoint to be written");
  try {
    const Written written = writing_.get();
    run_.saved_hash = written.hash;
    write_seconds_ = written.seconds;
  } catch (const Error&) {
    failure_ = std::current_exception();
  }
}

bool Saver::has_failed() {
  if (writing_.valid() && is_ready(writing_)) {
    wait_for_write();
  }
  return failure_ != nullptr || (run_.lock && run_.lock->is_lost());
}

void Saver::wait() {
  advance();
  wait_for_write();
  world_.on_root([&] {
    if (run_.lock->is_lost()) {
      run_.lock->check();
    }
    if (failure_) {
      std::rethrow_exception(failure_);
    }
  });
}

void Saver::compare_ranks(const std::string& own_hash) {
  const std::vector<std::string> hashes = world_.gather(own_hash);
  if (std::ranges::count(hashes, hashes[0]) == world_.size()) {
    verified_step_ = copied_step_;
    return;
  }
  // Without a majority, as between two ranks, each is a suspect.
  const std::vector<std::string> hosts = world_.gather(host_name());
  std::vector<std::string> suspects;
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (2 * std::ranges::count(hashes, hashes[rank]) <= world_.size()) {
      suspects.push_back(fmt::format("rank {} on {}", rank, hosts[rank]));
    }
  }
  throw SharedError(
      ExitCode::failure,
      fmt::format(
          "at step {} the ranks' weights differ, though all agreed at step {}: memory or a device "
          "is corrupting values. Nothing since was saved. Check the hardware of {}, and run the "
          "same command again to resume",
          copied_step_, verified_step_, join(suspects, " and ")));
}

double Saver::expected_seconds() const {
  return (to_write_ || writing_.valid() ? 2 : 1) * write_seconds_;
}

}  // namespace lockstep
