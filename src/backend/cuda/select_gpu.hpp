#pragma once

#include "lockstep/backend/cuda/cuda.hpp"

namespace lockstep::cuda {

struct SelectedGpu {
  DeviceInfo info;
  int ranks_on_gpu = 1;  // this one included
};

// Makes one GPU current, chosen by the rank's place on its node. Collective.
SelectedGpu select_gpu(World& world, const CudaOptions& options);

}  // namespace lockstep::cuda
