#include "backend/cuda/runtime.hpp"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "lockstep/backend/cuda/cuda.hpp"

namespace lockstep::cuda {
namespace {

Event event_with(unsigned flags) {
  Event event(cudaEventDestroy);
  CUDA_CALL(cudaEventCreateWithFlags, event.out_param(), flags);
  return event;
}

struct MemoryInfo {
  size_t free = 0;
  size_t total = 0;
};

MemoryInfo memory_info() {
  MemoryInfo info;
  CUDA_CALL(cudaMemGetInfo, &info.free, &info.total);
  return info;
}

}  // namespace

Memory Memory::on_device(int64_t bytes) {
  Memory memory;
  memory.start_ = Owned<void*>(cudaFree);
  memory.bytes_ = bytes;
  if (bytes > 0) {
    CUDA_CALL(cudaMalloc, memory.start_.out_param(), bytes);
  }
  return memory;
}

Memory Memory::pinned(int64_t bytes) {
  Memory memory;
  memory.start_ = Owned<void*>(cudaFreeHost);
  memory.bytes_ = bytes;
  CUDA_CALL(cudaMallocHost, memory.start_.out_param(), bytes);
  return memory;
}

Event ordering_event() {
  return event_with(cudaEventDisableTiming);
}

Event timing_event() {
  return event_with(cudaEventDefault);
}

double seconds_between(const Event& first, const Event& second) {
  float milliseconds = 0;
  CUDA_CALL(cudaEventElapsedTime, &milliseconds, first, second);
  return milliseconds * 1e-3;
}

Stream::Stream(Priority priority) : stream_(cudaStreamDestroy) {
  int least = 0;
  int greatest = 0;
  CUDA_CALL(cudaDeviceGetStreamPriorityRange, &least, &greatest);
  CUDA_CALL(cudaStreamCreateWithPriority, stream_.out_param(), cudaStreamNonBlocking,
            priority == Priority::urgent ? greatest : least);
}

void Stream::upload(void* device, const void* host, int64_t bytes) const {
  if (bytes > 0) {
    CUDA_CALL(cudaMemcpyAsync, device, host, bytes, cudaMemcpyHostToDevice, stream_);
  }
}

void Stream::download(void* host, const void* device, int64_t bytes) const {
  if (bytes > 0) {
    CUDA_CALL(cudaMemcpyAsync, host, device, bytes, cudaMemcpyDeviceToHost, stream_);
  }
}

void Stream::clear(void* device, int64_t bytes) const {
  if (bytes > 0) {
    CUDA_CALL(cudaMemsetAsync, device, 0, bytes, stream_);
  }
}

void Stream::record(const Event& event) const {
  CUDA_CALL(cudaEventRecord, event, stream_);
}

void Stream::wait_event(const Event& event) const {
  CUDA_CALL(cudaStreamWaitEvent, stream_, event, cudaEventWaitDefault);
}

void Stream::replay(const CapturedGraph& graph) const {
  CUDA_CALL(cudaGraphLaunch, graph, stream_);
}

CapturedGraph Stream::capture(const std::function<void()>& enqueue) const {
  Owned<cudaGraph_t> graph(cudaGraphDestroy);
  // In the global mode, a call by one of NCCL's own threads could spoil the capture.
  CUDA_CALL(cudaStreamBeginCapture, stream_, cudaStreamCaptureModeThreadLocal);
  try {
    enqueue();
  } catch (...) {
    cudaStreamEndCapture(stream_, graph.out_param());  // its status would hide the first error
    throw;
  }
  CUDA_CALL(cudaStreamEndCapture, stream_, graph.out_param());
  CapturedGraph executable(cudaGraphExecDestroy);
  CUDA_CALL(cudaGraphInstantiateWithFlags, executable.out_param(), graph, 0);
  return executable;
}

bool Stream::finished() const {
  const cudaError_t status = cudaStreamQuery(stream_);
  if (status == cudaErrorNotReady) {
    return false;
  }
  check(status, "work on the GPU");
  return true;
}

int64_t reserved_memory() {
  return gpu_reserve(static_cast<int64_t>(memory_info().total));
}

int64_t usable_memory() {
  return std::max<int64_t>(static_cast<int64_t>(memory_info().free) - reserved_memory(), 0);
}

bool is_set_to_one(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

ProfiledRange::ProfiledRange(const char* name) {
  nvtxRangePushA(name);
}

ProfiledRange::~ProfiledRange() {
  nvtxRangePop();
}

}  // namespace lockstep::cuda
