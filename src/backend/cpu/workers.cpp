#include "backend/cpu/workers.hpp"

#include <chrono>
#include <system_error>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace lockstep::cpu {
namespace {

// Denormal numbers slow a kernel a hundredfold, so every worker flushes them to zero.
#if defined(__x86_64__)
constexpr uint64_t flush_bits = 0x8040;
uint64_t float_mode() {
  return _mm_getcsr();
}
void set_float_mode(uint64_t mode) {
  _mm_setcsr(static_cast<unsigned>(mode));
}
#elif defined(__aarch64__)
constexpr uint64_t flush_bits = 1 << 24;
uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) {
  asm volatile("msr fpcr, %0" : : "r"(mode));
}
#else
constexpr uint64_t flush_bits = 0;
uint64_t float_mode() {
  return 0;
}
void set_float_mode(uint64_t /*mode*/) {}
#endif

// Waking a thread takes longer than many of the passes in a step, so a worker spins briefly before
// it sleeps. It yields, so that the loader or another rank can use the core.
template <class Condition>
bool spin_until(Condition condition) {
  constexpr double awake_seconds = 500e-6;
  for (const Stopwatch waited; !condition(); std::this_thread::yield()) {
    if (waited.seconds() > awake_seconds) {
      return false;
    }
  }
  return true;
}

}  // namespace

Workers::Workers(int count) : count_(count) {
  try {
    for (int worker = 1; worker < count; ++worker) {
      threads_.emplace_back([this, worker] { serve(worker); });
    }
  } catch (const std::system_error& error) {
    stop();
    refuse("cannot start {} threads ({}); lower --threads", count, error.what());
  }
}

Workers::~Workers() {
  stop();
}

void Workers::stop() {
  stopping_ = true;
  wake(work_ready_);
  for (std::thread& thread : threads_) {
    thread.join();
  }
}

void Workers::for_each(int64_t items, const Task& task, const std::function<void()>& meanwhile) {
  task_ = &task;
  items_ = items;
  unfinished_ = items;
  untaken_ = items;
  if (items > 1) {
    wake(work_ready_);
  }
  take_items(0);

  const auto is_done = [&] { return unfinished_ == 0; };
  while (meanwhile && !is_done()) {
    run_catching(meanwhile);
    std::unique_lock lock(mutex_);
    work_done_.wait_for(lock, std::chrono::microseconds(20), is_done);
  }
  if (!spin_until(is_done)) {
    std::unique_lock lock(mutex_);
    work_done_.wait(lock, is_done);
  }
  if (error_) {
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void Workers::serve(int worker) {
  const auto is_needed = [&] { return stopping_ || untaken_ > 0; };
  while (!stopping_) {
    take_items(worker);
    if (!spin_until(is_needed)) {
      std::unique_lock lock(mutex_);
      work_ready_.wait(lock, is_needed);
    }
  }
}

void Workers::take_items(int worker) {
  const uint64_t callers_mode = float_mode();
  set_float_mode(callers_mode | flush_bits);
  for (int64_t untaken = untaken_--; untaken > 0; untaken = untaken_--) {
    run_catching([this, untaken, worker] { (*task_)(items_ - untaken, worker); });
    if (--unfinished_ == 0 && worker != 0) {
      wake(work_done_);
    }
  }
  set_float_mode(callers_mode);
}

// Stores the first exception, which for_each() rethrows once no worker is using the task.
template <class Action>
void Workers::run_catching(const Action& action) {
  try {
    action();
  } catch (...) {
    const std::lock_guard lock(mutex_);
    error_ = error_ ? error_ : std::current_exception();
  }
}

// Takes the lock, so that no thread is between testing its condition and going to sleep.
void Workers::wake(std::condition_variable& sleepers) {
  const std::lock_guard lock(mutex_);
  sleepers.notify_all();
}

}  // namespace lockstep::cpu
