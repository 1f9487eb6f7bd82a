#pragma once

#include "lockstep/backend/cuda/cuda.hpp"

namespace lockstep::cuda {

struct TakenGpu {
  DeviceInfo info;
  int sharers = 1;  // the ranks on this GPU, this one included
};

// Makes one GPU current, chosen by the rank's place on its node. Collective.
TakenGpu take_gpu(World& world, const CudaOptions& options);

}  // namespace lockstep::cuda
