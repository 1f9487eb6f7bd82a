#pragma once

// The CUDA runtime's objects, as the back end uses them.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "backend/cuda/calls.hpp"

namespace lockstep::cuda {

class Memory {
 public:
  Memory() = default;
  static Memory on_device(int64_t bytes);
  static Memory pinned(int64_t bytes);

  int64_t bytes() const { return bytes_; }

  template <class T = std::byte>
  T* as(int64_t byte_offset = 0) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(start_.get()) + byte_offset);
  }

 private:
  Owned<void*> start_;
  int64_t bytes_ = 0;
};

using Event = Owned<cudaEvent_t>;
using CapturedGraph = Owned<cudaGraphExec_t>;

Event ordering_event();
Event timing_event();
double seconds_between(const Event& first, const Event& second);

// No method waits for the GPU, except for a copy to or from pageable memory.
class Stream {
 public:
  enum class Priority { normal, urgent };
  explicit Stream(Priority priority);

  operator cudaStream_t() const { return stream_; }

  void upload(void* device, const void* host, int64_t bytes) const;
  void download(void* host, const void* device, int64_t bytes) const;
  void clear(void* device, int64_t bytes) const;
  void record(const Event& event) const;
  void wait_event(const Event& event) const;
  void replay(const CapturedGraph& graph) const;
  // What `enqueue` puts on this stream becomes a graph and does not run.
  CapturedGraph capture(const std::function<void()>& enqueue) const;

  // Throws if any work on the GPU has failed.
  bool finished() const;

 private:
  Owned<cudaStream_t> stream_;
};

// Blocks until a stream has finished. It obeys the hang timeout, and polls for errors of NCCL.
using Wait = std::function<void(const Stream&)>;

template <class T>
Memory uploaded(const std::vector<T>& values, const Stream& stream, const Wait& wait) {
  Memory memory = Memory::on_device(static_cast<int64_t>(values.size() * sizeof(T)));
  stream.upload(memory.as(), values.data(), memory.bytes());
  wait(stream);
  return memory;
}

// The gpu_reserve() of this GPU.
int64_t reserved_memory();
// Free memory, less that reserve.
int64_t usable_memory();

// Whether an environment variable is "1".
bool is_set_to_one(const char* variable);

// Names a scope on a profiler's timeline.
class ProfiledRange {
 public:
  explicit ProfiledRange(const char* name);
  ~ProfiledRange();
  ProfiledRange(const ProfiledRange&) = delete;
  ProfiledRange& operator=(const ProfiledRange&) = delete;
};

}  // namespace lockstep::cuda
