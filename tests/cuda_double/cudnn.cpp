// cuDNN's handles, version and messages. Its plans are behind cudnn_plan.hpp.

#include "cuda_double/cudnn.hpp"

#include <cudnn.h>

using namespace cuda_double;

size_t cudnnGetVersion() {
  return std::stoul(setting("CUDA_DOUBLE_CUDNN_VERSION", std::to_string(CUDNN_VERSION).c_str()));
}

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == CUDNN_STATUS_NOT_SUPPORTED ? "CUDNN_STATUS_NOT_SUPPORTED" : "a cuDNN error";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = create_handle<cudnnContext>("cudnnCreate");
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  destroy_handle(handle, "cudnnDestroy");
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}
