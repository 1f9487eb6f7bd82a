#pragma once

#include <atomic>
#include <future>
#include <optional>

#include "lockstep/train/trainer.hpp"

namespace lockstep {

// Saves behind the training, which is held up only for a copy of the state. Each rank hashes its
// copy in the background, the ranks compare the hashes between two steps, and then rank 0 writes.
class Saver {
 public:
  Saver(const Training& training, RunState& run);

  // These four are collective. Each throws on every rank if the ranks' weights differ, and all but
  // proceed() also if a write has failed or the folder is no longer this run's.

  // Starts to save the run's present step, once the last save is over.
  void save();
  // The same, but only as far as the comparison.
  void verify();
  // Compares and starts the write, if a copy waits for that. It is quick once no rank is hashing.
  void proceed();
  // Returns once the last save is over.
  void settle();

  // These four are this rank's own view.
  bool is_hashing() const;
  bool has_failed();
  double seconds_since_save() const { return since_save_.seconds(); }
  // How long it would take from now to have the present step on the disk.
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

  const Training& training_;
  RunState& run_;
  World& world_;
  History history_;  // the writer's own copy
  std::optional<RunRecord> to_write_;
  int64_t copied_step_ = -1;
  int64_t verified_step_;
  Stopwatch since_save_;
  double write_seconds_ = 0;
  std::atomic<int64_t> progress_ = 0;
  std::exception_ptr failure_;
  // Last, so that their destructors wait while the rest still lives.
  std::future<std::string> hashing_;
  std::future<Written> writing_;
};

}  // namespace lockstep
