// Only nvcc knows its own version, and which architectures the kernels are built for.

#include <algorithm>

#include "backend/cuda/versions.hpp"

namespace lockstep::cuda {

int oldest_built_architecture() {
  return std::min({__CUDA_ARCH_LIST__}) / 10;
}

Release kernel_compiler() {
  return {__CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__, __CUDACC_VER_BUILD__};
}

}  // namespace lockstep::cuda
