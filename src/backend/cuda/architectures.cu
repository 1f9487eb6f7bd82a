// Only nvcc knows which architectures the kernels are built for.

#include <algorithm>

#include "backend/cuda/versions.hpp"

namespace lockstep::cuda {

int oldest_built_architecture() {
  return std::min({__CUDA_ARCH_LIST__}) / 10;
}

}  // namespace lockstep::cuda
