#pragma once

#include <atomic>
#include <future>
#include <optional>

#include "lockstep/checkpoint/frozen_file.hpp"
#include "lockstep/train/trainer.hpp"

namespace lockstep {

// Asynchronous checkpoints: training waits only for a copy of the state. Each rank hashes its copy
// in the background, the ranks compare the hashes between two steps, and then rank 0 writes.
class Saver {
 public:
  Saver(const RankContext& context, const Model& model, RunState& run);

  // These four are collective. Each throws on every rank if the ranks' weights differ, and all but
  // advance() also if a write has failed or the folder is no longer this run's.

  // Starts to save the run's current step, once the last save is over.
  void start_save();
  // The same, but only as far as the comparison.
  void start_verify();
  // Compares the hashes and starts the write, if either is pending. Quick once no rank is hashing.
  void advance();
  // Returns once the last save is over.
  void wait();

  // These four are local to this rank.
  bool is_hashing() const;
  bool has_failed();
  double seconds_since_save() const { return since_save_.seconds(); }
  // How long it would take from now to have the current step on the disk.
  double expected_seconds() const;

 private:
  struct Written {
    std::string hash;
    double seconds = 0;
  };

  void copy_state();
  void compare_ranks(const std::string& own_hash);
  Written write(const RunRecord& record);
  void wait_for_write();

  World& world_;
  Device& device_;
  const ModelSpec& spec_;
  RunState& run_;
  FrozenFile frozen_;
  History history_;  // the writing thread's own copy
  std::optional<RunRecord> to_write_;
  int64_t copied_step_ = -1;
  int64_t verified_step_;
  Stopwatch since_save_;
  double write_seconds_ = 0;
  std::atomic<int64_t> progress_ = 0;
  std::exception_ptr failure_;
  // Last, so that their destructors join the threads before the other members are destroyed.
  std::future<std::string> hashing_;
  std::future<Written> writing_;
};

}  // namespace lockstep
