#pragma once

#include <memory>
#include <optional>
#include <string>

#include "lockstep/backend/device.hpp"
#include "lockstep/backend/fast_paths.hpp"
#include "lockstep/comm/world.hpp"

namespace lockstep {

enum class Transport {
  nccl,
  mpi,  // staged through the host, so that several ranks can share one GPU
};

struct CudaOptions {
  Transport transport = Transport::nccl;
  bool tf32 = false;
  bool transport_when_alone = false;  // lets a test on one GPU exercise the transport
  FastPaths paths;
  bool bf16 = false;  // whether a GPU without bf16 is refused
};

// Why this process can use no GPU; empty if it can. Not collective.
std::string why_no_gpu();

// Needs no GPU, and leaves out the libraries' workspaces. A build without CUDA cannot tell.
std::optional<Footprint> cuda_footprint(Graph graph, const ModelSpec& spec, Sharding sharding,
                                        ProgramOptions options, const FastPaths& paths);

// Of a GPU with so many bytes, what is left to the driver and the libraries: for code, graphs and
// NCCL's buffers.
constexpr int64_t gpu_reserve(int64_t gpu_bytes) {
  return gpu_bytes / 16;
}

// Collective.
std::unique_ptr<Device> make_cuda_device(World& world, const CudaOptions& options);

}  // namespace lockstep
