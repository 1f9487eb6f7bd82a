#include "backend/cuda/select_gpu.hpp"

#include <algorithm>
#include <cstdlib>

#include "backend/cuda/runtime.hpp"
#include "backend/cuda/versions.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {

std::string why_no_gpu() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("there is no NVIDIA driver, or it is too old for CUDA {}",
                       CUDART_VERSION / 1000);
  }
  if (status != cudaSuccess) {
    return fmt::format("CUDA says: {}", cudaGetErrorString(status));
  }
  return count == 0 ? "CUDA sees no GPU" : "";
}

namespace cuda {
namespace {

// With CUDA's default of 8 hardware queues, the collectives' stream would share one with a grain's
// and could wait behind it. CUDA reads the variable when it starts, which MPI_Init may cause, so it
// is set before main(). A user's value stays.
[[maybe_unused]] const int queues_are_set = setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);

std::string uuid_text(const cudaUUID_t& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < std::ssize(uuid.bytes); ++i) {
    const bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += fmt::format("{}{:02x}", dash ? "-" : "", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

// NCCL is left out: it only moves values and adds integers.
std::string fingerprint(const cudaDeviceProp& gpu, const LibraryVersions& versions,
                        FastPaths paths) {
  std::string text =
      fmt::format("{}, sm_{}{}, {} SMs, nvcc {}, {}", gpu.name, gpu.major, gpu.minor,
                  gpu.multiProcessorCount, kernel_compiler().text(), versions.text());
  paths.graphs = true;  // they change no bit
  if (fast_paths_text(paths) != fast_paths_text({})) {
    text += ", --kernels " + fast_paths_text(paths);
  }
  for (const char* name : {"NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION"}) {
    if (const char* value = std::getenv(name)) {
      text += fmt::format(", {}={}", name, value);
    }
  }
  return text;
}

void refuse_shared_gpu(const std::vector<std::string>& uuids) {
  // For testing NCCL on one GPU. NCCL accepts that if every rank has its own NCCL_HOSTID.
  if (is_set_to_one("LOCKSTEP_NCCL_SHARES_GPU")) {
    return;
  }
  for (auto uuid = uuids.begin(); uuid != uuids.end(); ++uuid) {
    const auto first = std::find(uuids.begin(), uuid, *uuid);
    if (first != uuid) {
      refuse(
          "ranks {} and {} would share {}, which NCCL does not allow; start one rank for each GPU, "
          "or share it with --transport mpi",
          first - uuids.begin(), uuid - uuids.begin(), *uuid);
    }
  }
}

}  // namespace

SelectedGpu select_gpu(World& world, const CudaOptions& options) {
  int visible = 0;
  int index = 0;
  cudaDeviceProp gpu = {};
  world.together([&] {
    if (const std::string why = why_no_gpu(); !why.empty()) {
      refuse("rank {} on {} has no GPU: {}; ask for GPUs, or use --device cpu", world.rank(),
             host_name(), why);
    }
    CUDA_CALL(cudaGetDeviceCount, &visible);
    index = world.local_rank() % visible;
    CUDA_CALL(cudaGetDeviceProperties, &gpu, index);
  });

  const std::vector<std::string> uuids = world.gather(uuid_text(gpu.uuid));
  SelectedGpu selected;
  selected.ranks_on_gpu =
      static_cast<int>(std::count(uuids.begin(), uuids.end(), uuids[world.rank()]));
  world.together([&] {
    if (options.transport == Transport::nccl) {
      refuse_shared_gpu(uuids);
    }
    refuse_old_gpu(gpu, options.bf16);
    CUDA_CALL(cudaSetDevice, index);
    const LibraryVersions versions = loaded_versions();
    refuse_old_libraries(gpu, versions);
    selected.info.fingerprint = fingerprint(gpu, versions, options.paths);
  });

  selected.info.kind = "cuda";
  selected.info.description = fmt::format("cuda:{}, {}, {}", index, gpu.name,
                                          bytes_text(static_cast<int64_t>(gpu.totalGlobalMem)));
  if (selected.ranks_on_gpu > 1) {
    selected.info.description += fmt::format(", shared by {} ranks", selected.ranks_on_gpu);
  } else if (visible == 1 && world.local_size() > 1) {
    selected.info.warnings.emplace_back(
        "each rank sees only its own GPU, which can keep NCCL from using NVLink; ask Slurm for "
        "--gpus-per-node instead of --gpus-per-task");
  } else if (visible > world.local_size()) {
    selected.info.warnings.push_back(
        fmt::format("this node has {} GPUs but {}; start one rank for each GPU to use them all",
                    visible, counted(world.local_size(), "rank")));
  }
  return selected;
}

}  // namespace cuda
}  // namespace lockstep
