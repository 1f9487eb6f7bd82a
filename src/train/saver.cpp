#include "train/saver.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/hash.hpp"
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

Saver::Saver(const RankContext& context, const Model& model, RunState& run, bool has_snapshot)
    : world_(context.world),
      device_(context.device),
      spec_(model.spec()),
      run_(run),
      has_snapshot_(has_snapshot),
      supply_(context, has_snapshot),
      frozen_(model, run.folder.path()),
      verified_step_(run.record.step) {
  for (const StateArray array : state_arrays) {
    // Most of a large array of buffers is frozen, and so written only once.
    const int64_t floats = array == StateArray::buffers ? 0 : device_.layout().floats(array);
    write_seconds_ += static_cast<double>(floats * sizeof(float)) / assumed_bytes_per_second;
  }
  write_seconds_ = world_.is_root() ? write_seconds_ : 0;
}

Saver::~Saver() {
  supply_.abandon();
}

void Saver::start_save() {
  const Stopwatch pause;
  wait();
  verify();
  supply_.take_snapshot();
  run_.saved_step = run_.record.step;
  since_save_.lap();
  if (world_.is_root()) {
    append_new_rows(history_.steps, run_.history.steps);
    append_new_rows(history_.validations, run_.history.validations);
    history_.metrics = run_.history.metrics;
  }
  if (world_.is_root() || device_.layout().is_sharded()) {
    writing_ = std::async(std::launch::async, &Saver::write_or_serve, this,
                          world_.is_root() ? run_.record : RunRecord());
  }
  if (!has_snapshot_) {
    wait();
    since_save_.lap();
  }
  run_.save_pauses.push_back(pause.seconds());
}

Saver::Written Saver::write_or_serve(const RunRecord& record) {
  if (!world_.is_root()) {
    supply_.serve();
    return {};
  }
  Written written;
  try {
    written = write(record);
  } catch (...) {
    supply_.dismiss();
    throw;
  }
  supply_.dismiss();
  return written;
}

Saver::Written Saver::write(const RunRecord& record) {
  const Stopwatch stopwatch;
  run_.lock->check();
  for (const std::string& path : run_.folder.log_paths()) {
    sync_log(path);
  }
  const WriteProgress progress = [this] { ++progress_; };
  const auto read = [&](StateArray array, int64_t first, std::span<float> values) {
    supply_.fetch(array, first, values);
    progress();
    // A checkpoint with such weights would evict the last good one.
    if ((array == StateArray::parameters || array == StateArray::buffers) && !is_finite(values)) {
      throw Error(ExitCode::diverged,
                  fmt::format("training diverged: the weights after step {} are NaN or infinite, "
                              "and were not saved. Lower --lr, or add a warm-up or --clip-norm",
                              record.step));
    }
  };
  const std::vector<LazyTensor> state =
      name_tensors(spec_, optimizer_slots(record.recipe.optimizer), device_.layout().has_average(),
                   record.step, read);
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
  const auto has_ended = [&] {
    supply_.attend();
    return is_ready(writing_);
  };
  if (world_.is_root()) {
    world_.wait_for_disk(
        has_ended, [&] { return progress_.load(); }, "a checkpoint to be written");
  } else {
    world_.wait_until(has_ended, "a checkpoint to be written");
  }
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
  wait_for_write();
  world_.together([&] {
    if (run_.lock && run_.lock->is_lost()) {
      run_.lock->check();
    }
    if (failure_) {
      std::rethrow_exception(failure_);
    }
  });
}

// The optimizer's slots are left out: corruption in a slot reaches the weights with the next
// update.
std::string Saver::hash_of_weights() {
  constexpr int64_t piece_floats = 1 << 20;
  const StateLayout& layout = device_.layout();
  Hasher hasher;
  std::vector<float> piece;
  for (const StateArray array :
       {StateArray::parameters, StateArray::buffers, StateArray::average}) {
    const bool is_on_all_ranks = array != StateArray::average || !layout.is_sharded();
    for (int64_t at = 0; is_on_all_ranks && at < layout.floats(array); at += piece_floats) {
      piece.resize(std::min(piece_floats, layout.floats(array) - at));
      device_.read(array, at, piece);
      hasher.add_bytes(std::as_bytes(std::span(piece)));
    }
  }
  return hasher.hex();
}

void Saver::verify() {
  const std::vector<std::string> hashes = world_.gather(world_.size() > 1 ? hash_of_weights() : "");
  if (std::ranges::count(hashes, hashes[0]) == world_.size()) {
    verified_step_ = run_.record.step;
    return;
  }
  wait_for_write();  // that save passed its own comparison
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
          run_.record.step, verified_step_, join(suspects, " and ")));
}

double Saver::expected_seconds() const {
  return (writing_.valid() ? 2 : 1) * write_seconds_;
}

}  // namespace lockstep
