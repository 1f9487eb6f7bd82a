#include "backend/cpu/workers.hpp"

#include <algorithm>
#include <chrono>
#include <exception>
#include <numeric>
#include <system_error>

#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"

namespace lockstep::cpu {

struct Workers::Job {
  const Task& task;
  int64_t items;
  int host;
  std::atomic<int64_t> next_item = 0;
  std::atomic<size_t> guests = 0;  // that are invited and have not left
  std::atomic_flag has_failed;
  std::exception_ptr error;  // the first, which the host throws once the guests have left

  template <class Action>
  void attempt(const Action& action) {
    try {
      action();
    } catch (...) {
      if (!has_failed.test_and_set()) {
        error = std::current_exception();
      }
    }
  }

  void take_items(int worker) {
    for (int64_t item = next_item++; item < items; item = next_item++) {
      attempt([&] { task(item, worker); });
    }
  }
};

Workers::Workers(int count) : placement_(count, allowed_cores()), seats_(count), numbers_(count) {
  std::iota(numbers_.begin(), numbers_.end(), 0);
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
  std::ranges::for_each(numbers_, [this](int worker) { wake(worker); });
  for (std::thread& thread : threads_) {
    thread.join();
  }
}

void Workers::lead(std::span<const Team> teams, int64_t items, const Task& task,
                   const std::function<void()>& meanwhile) {
  std::vector<int> leaders;
  for (const Team& team : teams.subspan(1)) {
    leaders.push_back(team.leader);
  }
  // Only for a while, because the threads that the caller starts later inherit its binding.
  const NodeBinding binding(placement_, 0);
  Job job = {task, items, 0};
  run(job, leaders, meanwhile);
}

void Workers::share(Team team, int64_t items, const Task& task) {
  const int64_t guests = std::clamp<int64_t>(items, 1, team.size) - 1;
  Job job = {task, items, team.leader};
  run(job, std::span(numbers_).subspan(team.leader + 1, guests), {});
}

void Workers::run(Job& job, std::span<const int> guests, const std::function<void()>& meanwhile) {
  job.guests = guests.size();
  for (const int guest : guests) {
    seats_[guest].invitation = &job;
    wake(guest);
  }
  job.take_items(job.host);
  // A guest that has not come by now is not waited for.
  for (const int guest : guests) {
    job.guests -= seats_[guest].invitation.exchange(nullptr) == nullptr ? 0 : 1;
  }

  const auto is_done = [&] { return job.guests == 0; };
  while (meanwhile && !is_done()) {
    job.attempt(meanwhile);
    std::unique_lock lock(seats_[job.host].mutex);
    seats_[job.host].bell.wait_for(lock, std::chrono::microseconds(20), is_done);
  }
  wait_until(job.host, is_done);
  if (job.error) {
    std::rethrow_exception(job.error);
  }
}

void Workers::serve(int worker) {
  const NodeBinding binding(placement_, worker);
  std::atomic<Job*>& invitation = seats_[worker].invitation;
  while (!stopping_) {
    wait_until(worker, [&] { return stopping_ || invitation != nullptr; });
    if (Job* job = invitation.exchange(nullptr)) {
      job->take_items(worker);
      // The job may be gone as soon as its last guest has left.
      const int host = job->host;
      if (--job->guests == 0) {
        wake(host);
      }
    }
  }
}

// Waking a thread takes longer than many of the passes in a step, so a worker spins briefly before
// it sleeps. It yields, so that the loader or another rank can use the core.
template <class Condition>
void Workers::wait_until(int worker, Condition condition) {
  constexpr double awake_seconds = 2e-3;
  if (condition()) {
    return;
  }
  for (const Stopwatch waited; waited.seconds() < awake_seconds; std::this_thread::yield()) {
    if (condition()) {
      return;
    }
  }
  std::unique_lock lock(seats_[worker].mutex);
  seats_[worker].bell.wait(lock, condition);
}

// Takes the lock, so that the worker is not between testing its condition and going to sleep.
void Workers::wake(int worker) {
  const std::lock_guard lock(seats_[worker].mutex);
  seats_[worker].bell.notify_one();
}

}  // namespace lockstep::cpu
