#pragma once

#include <atomic>
#include <future>
#include <string>
#include <thread>

namespace lockstep {

// Keeps a second live run out of a folder, without flock, which parallel file systems may refuse.
// Each run creates a lock file and then looks for others, so at least one of two runs sees the
// other. A lock is live while its process exists or, from another node, while its heartbeat lasts.
class RunLock {
 public:
  // Creates the folder if need be. Refuses one that a live run holds.
  explicit RunLock(const std::string& folder);
  ~RunLock();
  RunLock(const RunLock&) = delete;
  RunLock& operator=(const RunLock&) = delete;

  // Throws if another run has taken the folder over, as it may while this one is suspended.
  void check() const;
  // The same test without file access, so it may be up to a second late.
  bool is_lost() const { return lost_; }

 private:
  void keep_alive(const std::future<void>& stop);
  void release();

  std::string folder_;
  std::string path_;
  std::atomic<bool> lost_ = false;
  std::promise<void> stop_;
  std::thread thread_;
};

}  // namespace lockstep
