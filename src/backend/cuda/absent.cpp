// Takes the place of the back end in a build without CUDA.

#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep {

std::string why_no_gpu() {
  return "this lockstep was built without CUDA";
}

std::unique_ptr<Device> make_cuda_device(World& /*world*/, const CudaOptions& /*options*/) {
  refuse("{}", why_no_gpu());
}

}  // namespace lockstep
