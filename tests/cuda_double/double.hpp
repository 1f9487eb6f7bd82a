#pragma once

// A strict stand-in for the CUDA runtime, cuBLAS, cuDNN and NCCL, written against NVIDIA's headers.
// What a correct program may meet (no GPU, no memory, an unsupported algorithm) is returned as a
// status. What only a wrong program does ends the process with a message and exit code 70.
//
// CUDA_DOUBLE_GPUS     the visible GPUs, as numbers that become their UUIDs: "0,1"; "" for none
// CUDA_DOUBLE_MIB      the memory of each
// CUDA_DOUBLE_SEED     0: of the work that may run, the newest runs first; else in a random order
// CUDA_DOUBLE_BREAK    "kernel:N" or "nccl:N": the Nth kernel or collective fails as hardware does
//                      "wrong:TEXT": work with TEXT in its name, in any case, writes no result
//                      "hang:TEXT": such work never ends, nor does the call that waits for it
// CUDA_DOUBLE_REPORT   a file that receives the counters at exit, as JSON
// CUDA_DOUBLE_CUBLAS_VERSION  as cublasLtGetVersion() gives it: 130100
// CUDA_DOUBLE_HEURISTIC       cuBLASLt's has "no-epilogues", lists only "bad-splits" where split-K
//                             can go wrong, or returns an "error"

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>

#include "lockstep/core/format.hpp"

namespace cuda_double {

struct Counters {
  int64_t kernels = 0;        // kernels that ran, inside graphs or not
  int64_t library_calls = 0;  // cuBLAS and cuDNN calls that ran
  int64_t launches = 0;       // what the host put on streams; a graph counts once
  int64_t graph_launches = 0;
  int64_t collectives = 0;
  int64_t overlapped_collectives = 0;  // those that ran before a graph issued earlier had finished
  int64_t host_waits = 0;              // times the host waited for unfinished work
  int64_t allocations = 0;             // memory, streams, events, graphs and handles
  int64_t bytes_to_device = 0;
  int64_t bytes_to_host = 0;
  int64_t bytes_on_device = 0;  // of the arrays given to kernels, libraries and memsets, once each
};

Counters& counters();

// While it is set, work is checked and counted but not done, and the host receives zeros.
bool& only_counts();

// The rest is for the double's own files.

[[noreturn]] void end_with_fault(const std::string& message);

template <class... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) {
    end_with_fault(fmt::format(format, std::forward<Args>(args)...));
  }
}

// Every entry point holds it.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock();

std::string setting(const char* name, const char* otherwise);
int64_t seed();
uint64_t random_number();
bool breaks_now(std::string_view what, int64_t count);
bool is_planted(std::string_view fault, std::string_view work_name);

// The calling thread must have chosen a GPU: a real runtime would silently take the first.
int current_gpu();
int current_gpu_identity();
int64_t gpu_capacity();

enum class Memory { device, pinned, pageable };

// A range that starts in device or pinned memory must end in the same allocation.
Memory memory_kind(const void* start, int64_t bytes, std::string_view user);
void require_device_memory(const void* start, int64_t bytes, std::string_view user);
void require_no_host_pointer(const void* argument, size_t bytes);
// The lengths of the arrays in a kernel's argument: each is the word after a device pointer.
int64_t array_bytes_in(const void* argument, size_t bytes);
// Device memory can be touched only while queued work runs.
void open_device_memory(bool open);
void require_intact_guards(std::string_view culprit);

// Returns false while it waits for other ranks. It is then called again, and has to open device
// memory itself.
using Work = std::function<bool()>;

// Nothing runs until the host waits for it.
cudaError_t enqueue(cudaStream_t stream, const char* name, Work work);
void finish_all_work();
// From then on nothing runs and every wait returns `error`.
void break_gpu(cudaError_t error);
// While a collective hangs, a real call that waits for the GPU or for the other ranks never
// returns.
bool& collective_hangs();
void require_no_hang(std::string_view call);
bool is_capturing(cudaStream_t stream);
void require_no_capture(std::string_view call);
// For running work: whether a graph that was launched before it has yet to finish.
bool earlier_graph_is_unfinished();

}  // namespace cuda_double
