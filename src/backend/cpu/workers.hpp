#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "backend/cpu/placement.hpp"

namespace lockstep::cpu {

// A fixed set of threads. The caller is worker 0.
class Workers {
 public:
  using Task = std::function<void(int64_t item, int worker)>;

  explicit Workers(int count);
  ~Workers();
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  int count() const { return static_cast<int>(seats_.size()); }
  const Placement& placement() const { return placement_; }

  // Each of these runs the task once for each item in [0, items), on whichever of its workers is
  // free, and throws what a task threw.
  void for_each(int64_t items, const Task& task) { share({0, count()}, items, task); }
  // On the teams' leaders. While the caller waits for their last items, it calls `meanwhile`.
  void lead(std::span<const Team> teams, int64_t items, const Task& task,
            const std::function<void()>& meanwhile = {});
  // On one team, for its leader to call.
  void share(Team team, int64_t items, const Task& task);

 private:
  struct Job;

  struct alignas(64) Seat {
    std::atomic<Job*> invitation = nullptr;
    std::mutex mutex;
    std::condition_variable bell;
  };

  void run(Job& job, std::span<const int> guests, const std::function<void()>& meanwhile);
  void serve(int worker);
  template <class Condition>
  void wait_until(int worker, Condition condition);
  void wake(int worker);
  void stop();

  Placement placement_;
  std::vector<Seat> seats_;
  std::vector<int> numbers_;  // 0, 1, 2, ...
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep::cpu
