// The fake GPUs and the runtime's questions about them.
//
// CUDA_DOUBLE_SM           their compute capability, 90 by default
// CUDA_DOUBLE_X_VERSION    for X in DRIVER, NVRTC, CUBLAS, CUDNN and NCCL: the version in the form
//                          of that header's macro, which is the default; NVRTC's is like CUDA's

#include <nvrtc.h>

#include <cstring>
#include <sstream>
#include <vector>

#include "cuda_double/double.hpp"

namespace cuda_double {
namespace {

thread_local int chosen_gpu = -1;

std::vector<int> visible_gpus() {
  std::istringstream list(setting("CUDA_DOUBLE_GPUS", "0"));
  std::vector<int> identities;
  for (std::string item; std::getline(list, item, ',');) {
    identities.push_back(std::stoi(item));
  }
  return identities;
}

bool exists(int gpu) {
  return gpu >= 0 && gpu < static_cast<int>(visible_gpus().size());
}

int number_setting(const char* name, int otherwise) {
  return std::stoi(setting(name, std::to_string(otherwise).c_str()));
}

}  // namespace

int current_gpu() {
  require(chosen_gpu >= 0, "this thread uses a GPU without having called cudaSetDevice");
  return chosen_gpu;
}

int current_gpu_identity() {
  return visible_gpus().at(current_gpu());
}

int64_t gpu_capacity() {
  return std::stoll(setting("CUDA_DOUBLE_MIB", "1024")) << 20;
}

}  // namespace cuda_double

using namespace cuda_double;

cudaError_t cudaGetDeviceCount(int* count) {
  if (visible_gpus().empty()) {
    return cudaErrorNoDevice;  // like the real one, it leaves the count unwritten
  }
  *count = static_cast<int>(visible_gpus().size());
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) {
    return cudaErrorInvalidDevice;
  }
  chosen_gpu = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  if (!exists(device)) {
    return cudaErrorInvalidDevice;
  }
  *prop = {};
  std::strcpy(prop->name, "Test Double");
  prop->uuid.bytes[15] = static_cast<char>(visible_gpus()[device]);
  prop->totalGlobalMem = gpu_capacity();
  const int capability = number_setting("CUDA_DOUBLE_SM", 90);
  prop->major = capability / 10;
  prop->minor = capability % 10;
  prop->multiProcessorCount = 4;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* runtimeVersion) {
  *runtimeVersion = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = number_setting("CUDA_DOUBLE_DRIVER_VERSION", CUDART_VERSION);
  return cudaSuccess;
}

nvrtcResult nvrtcVersion(int* major, int* minor) {
  const int version = number_setting("CUDA_DOUBLE_NVRTC_VERSION", CUDART_VERSION);
  *major = version / 1000;
  *minor = version % 1000 / 10;
  return NVRTC_SUCCESS;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorECCUncorrectable:
      return "uncorrectable ECC error encountered";
    default:
      return "unknown error";
  }
}
