#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace lockstep::cpu {

// A fixed set of threads, all with the same floating-point mode. The caller is worker 0.
class Workers {
 public:
  using Task = std::function<void(int64_t item, int worker)>;

  explicit Workers(int count);
  ~Workers();
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  int count() const { return count_; }

  // Runs the task once for each item in [0, items), on whichever worker is free, and throws what
  // a task threw. While the caller waits for the others' last items, it keeps calling `meanwhile`.
  void for_each(int64_t items, const Task& task, const std::function<void()>& meanwhile = {});

 private:
  void serve(int worker);
  void take_items(int worker);
  template <class Action>
  void run_catching(const Action& action);
  void wake(std::condition_variable& sleepers);
  void stop();

  int count_;
  const Task* task_ = nullptr;  // these two are read only by a worker that has taken an item
  int64_t items_ = 0;
  std::atomic<int64_t> untaken_ = 0;  // goes negative as workers find no item left
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable work_ready_;
  std::condition_variable work_done_;
  std::exception_ptr error_;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep::cpu
