#pragma once

// How the back end calls NVIDIA's code. The runtime is linked statically. cuBLASLt, cuDNN, NVRTC
// and NCCL are opened at their first call, so a run on the CPU neither needs nor loads them.

#include <functional>
#include <utility>

namespace lockstep::cuda {

// Refuses, with the fix, if the library that the name belongs to cannot be opened.
void* library_function(const char* name);

// For the status types of the runtime and the three libraries.
template <class Status>
[[noreturn]] void fail_call(Status status, const char* call);

// In all four, 0 means success.
template <class Status>
void check(Status status, const char* call) {
  if (status != Status{}) {
    fail_call(status, call);
  }
}

// Runs a destructor's GPU work, and turns its errors into warnings. The work is skipped while an
// exception unwinds the stack: releasing memory, a handle or a communicator may wait for a GPU or a
// rank that is stuck, and the error would never be printed. The driver cleans up at exit.
void run_in_destructor(const std::function<void()>& action) noexcept;

// Owns any handle or memory.
template <class Handle>
class Owned {
 public:
  Owned() = default;
  template <class Status>
  explicit Owned(Status (*deleter)(Handle))
      : deleter_([deleter](Handle handle) {
          run_in_destructor(
              [&] { check(deleter(handle), "releasing memory or a handle on the GPU"); });
        }) {}
  Owned(Owned&& other) noexcept { swap(other); }
  Owned& operator=(Owned other) noexcept {
    swap(other);
    return *this;
  }
  ~Owned() {
    if (handle_ != nullptr) {
      deleter_(handle_);
    }
  }

  // For the call that creates the handle.
  Handle* out_param() { return &handle_; }
  Handle get() const { return handle_; }
  Handle release() { return std::exchange(handle_, nullptr); }
  operator Handle() const { return handle_; }

 private:
  void swap(Owned& other) noexcept {
    std::swap(handle_, other.handle_);
    std::swap(deleter_, other.deleter_);
  }

  Handle handle_ = nullptr;
  std::function<void(Handle)> deleter_;
};

}  // namespace lockstep::cuda

// The second level of macro lets the headers' own renaming (cublasCreate_v2) happen first.
#define LOCKSTEP_QUOTED(name) #name
#define LIBRARY_FUNCTION(name)                                                              \
  [] {                                                                                      \
    static void* const address = ::lockstep::cuda::library_function(LOCKSTEP_QUOTED(name)); \
    return reinterpret_cast<decltype(&name)>(address);                                      \
  }()

#define LIBRARY_CALL(name, ...) ::lockstep::cuda::check(LIBRARY_FUNCTION(name)(__VA_ARGS__), #name)
#define CUDA_CALL(name, ...) ::lockstep::cuda::check(name(__VA_ARGS__), #name)
