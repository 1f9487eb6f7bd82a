#pragma once

#include <atomic>
#include <future>

#include "lockstep/checkpoint/frozen_file.hpp"
#include "lockstep/train/trainer.hpp"
#include "train/state_supply.hpp"

namespace lockstep {

// Writes checkpoints. Training waits for the ranks to compare their weights and take a snapshot,
// and rank 0 then writes in the background. With no memory for a snapshot, it waits for the write.
class Saver {
 public:
  Saver(const RankContext& context, const Model& model, RunState& run, bool has_snapshot);
  ~Saver();
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;

  // These three are collective, and throw on every rank.

  // Returns once the last save is over. Throws if it failed, or the folder is no longer this run's.
  void wait();
  // Throws if the ranks' weights differ.
  void verify();
  // Does both, and starts to save the run's current step.
  void start_save();

  // These three are local to this rank.
  bool has_failed();
  double seconds_since_save() const { return since_save_.seconds(); }
  // How long it would take from now to have the current step on the disk.
  double expected_seconds() const;

 private:
  struct Written {
    std::string hash;
    double seconds = 0;
  };

  std::string hash_of_weights();
  Written write_or_serve(const RunRecord& record);
  Written write(const RunRecord& record);
  void wait_for_write();

  World& world_;
  Device& device_;
  const ModelSpec& spec_;
  RunState& run_;
  bool has_snapshot_;
  StateSupply supply_;
  FrozenFile frozen_;
  History history_;  // the writing thread's own copy
  int64_t verified_step_;
  Stopwatch since_save_;
  double write_seconds_ = 0;
  std::atomic<int64_t> progress_ = 0;
  std::exception_ptr failure_;
  // Last, so that its destructor joins the thread before the other members are destroyed.
  std::future<Written> writing_;
};

}  // namespace lockstep
