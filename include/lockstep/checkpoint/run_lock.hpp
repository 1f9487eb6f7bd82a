#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

namespace lockstep {

// Keeps a second live run out of a folder, without flock, which parallel file systems may refuse.
// Each run makes a file of its own and then looks for others', so of two runs at least one sees the
// other. A file counts while its process lives; from another node, while its content keeps
// changing.
class RunLock {
 public:
  // Creates the folder if need be. Refuses one that a live run holds.
  explicit RunLock(const std::string& folder);
  ~RunLock();
  RunLock(const RunLock&) = delete;
  RunLock& operator=(const RunLock&) = delete;

  // Throws if another run has taken the folder over, as it may while this one is suspended.
  void check() const;
  // The same verdict without a look at the disk, and so up to a second late.
  bool is_lost() const { return lost_; }

 private:
  void keep_alive();
  void release();

  std::string folder_;
  std::string path_;
  std::atomic<bool> lost_ = false;
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace lockstep
