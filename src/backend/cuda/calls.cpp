#include "backend/cuda/calls.hpp"

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <dlfcn.h>
#include <nccl.h>

#include <exception>
#include <string_view>

#include "lockstep/core/error.hpp"

namespace lockstep::cuda {
namespace {

// The major version of the headers is the one whose types this build has.
std::string library_of(std::string_view function) {
  if (function.starts_with("cublasLt")) {
    return fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  }
  if (function.starts_with("nvrtc")) {
    return fmt::format("libnvrtc.so.{}", CUDART_VERSION / 1000);
  }
  if (function.starts_with("cudnn")) {
    return fmt::format("libcudnn.so.{}", CUDNN_MAJOR);
  }
  return fmt::format("libnccl.so.{}", NCCL_MAJOR);
}

std::string explained(cudaError_t status) {
  std::string text = cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    text += "; build with this GPU's compute capability in CUDA_ARCHS";
  }
  if (status == cudaErrorMemoryAllocation) {
    text += "; lower --micro-batch, or see whether another process uses this GPU";
  }
  return text;
}

std::string explained(cublasStatus_t status) {
  return fmt::format("{}; CUBLASLT_LOG_LEVEL=1 shows more",
                     LIBRARY_FUNCTION(cublasLtGetStatusString)(status));
}

std::string explained(cudnnStatus_t status) {
  return fmt::format("{}; CUDNN_LOGLEVEL_DBG=2 with CUDNN_LOGDEST_DBG=stderr shows more",
                     LIBRARY_FUNCTION(cudnnGetErrorString)(status));
}

std::string explained(ncclResult_t status) {
  return fmt::format("{}; NCCL_DEBUG=WARN shows more",
                     LIBRARY_FUNCTION(ncclGetErrorString)(status));
}

}  // namespace

void* library_function(const char* name) {
  const std::string file = library_of(name);
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    refuse("the GPU needs {} ({}); load its module or add its folder to LD_LIBRARY_PATH", file,
           dlerror());
  }
  void* function = dlsym(library, name);
  if (function == nullptr) {
    refuse("{} lacks {}; use the version that lockstep was built with", file, name);
  }
  return function;
}

void run_in_destructor(const std::function<void()>& action) noexcept {
  try {
    if (std::uncaught_exceptions() == 0) {
      action();
    }
  } catch (const Error& error) {
    fmt::print(stderr, "warning: {}\n", error.what());
  }
}

template <class Status>
void fail_call(Status status, const char* call) {
  fail("{} failed: {}", call, explained(status));
}

template void fail_call(cudaError_t, const char*);
template void fail_call(cublasStatus_t, const char*);
template void fail_call(cudnnStatus_t, const char*);
template void fail_call(ncclResult_t, const char*);

}  // namespace lockstep::cuda
