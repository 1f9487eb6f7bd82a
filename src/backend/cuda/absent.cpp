// Takes the place of the back end in a build without CUDA.

#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep {

std::string why_no_gpu() {
  return "this lockstep was built without CUDA";
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the back end's own consumes the graph
std::optional<Footprint> cuda_footprint(Graph /*graph*/, const ModelSpec& /*spec*/,
                                        Sharding /*sharding*/, ProgramOptions /*options*/,
                                        const FastPaths& /*paths*/) {
  return std::nullopt;
}

std::unique_ptr<Device> make_cuda_device(World& /*world*/, const CudaOptions& /*options*/) {
  refuse("{}", why_no_gpu());
}

}  // namespace lockstep
