#include "backend/cuda/versions.hpp"

#include <cublasLt.h>
#include <cudnn.h>
#include <nccl.h>
#include <nvrtc.h>

#include "backend/cuda/calls.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::cuda {
namespace {

constexpr const char* how_to_load = "load its module or put its folder first in LD_LIBRARY_PATH";

// 13020 is 13.2.
Release cuda_release(int number) {
  return {number / 1000, number % 1000 / 10};
}

// 91801 is 9.18.1.
Release library_release(size_t number) {
  const auto digits = static_cast<int>(number);
  return {digits / 10000, digits / 100 % 100, digits % 100};
}

}  // namespace

std::string Release::text() const {
  return fmt::format("{}.{}.{}", major, minor, patch);
}

std::string LibraryVersions::text() const {
  return fmt::format("CUDA {}.{}, driver for {}.{}, cuBLAS {}, cuDNN {}, NVRTC {}.{}",
                     runtime.major, runtime.minor, driver.major, driver.minor, cublas.text(),
                     cudnn.text(), nvrtc.major, nvrtc.minor);
}

LibraryVersions loaded_versions() {
  int runtime = 0;
  int driver = 0;
  Release nvrtc;
  CUDA_CALL(cudaRuntimeGetVersion, &runtime);
  CUDA_CALL(cudaDriverGetVersion, &driver);
  LIBRARY_FUNCTION(nvrtcVersion)(&nvrtc.major, &nvrtc.minor);  // fails only for null pointers
  return {cuda_release(runtime), cuda_release(driver),
          library_release(LIBRARY_FUNCTION(cublasLtGetVersion)()),
          library_release(LIBRARY_FUNCTION(cudnnGetVersion)()), nvrtc};
}

void refuse_old_gpu(const cudaDeviceProp& gpu, bool needs_bf16) {
  if (needs_bf16 && gpu.major < 8) {
    refuse(
        "bf16 needs compute capability 8.0 or newer, but {} has {}.{}; use a newer GPU, or "
        "--precision fp16",
        gpu.name, gpu.major, gpu.minor);
  }
  if (const int oldest = oldest_built_architecture(); 10 * gpu.major + gpu.minor < oldest) {
    refuse(
        "this build needs compute capability {}.{} or newer, but {} has {}.{}; use a newer GPU, or "
        "build with {}{} first in CUDA_ARCHS",
        oldest / 10, oldest % 10, gpu.name, gpu.major, gpu.minor, gpu.major, gpu.minor);
  }
}

void refuse_old_libraries(const cudaDeviceProp& gpu, const LibraryVersions& versions) {
  // Before 9.16, cudnn-frontend gives attention a workaround that cannot be captured in a graph. On
  // Blackwell, attention's backward pass repeats its bits from 9.18.1.
  const Release cudnn = gpu.major >= 10 ? Release{9, 18, 1} : Release{9, 16, 0};
  if (versions.cudnn < cudnn) {
    refuse("{} needs cuDNN {} or newer, but {} is loaded; {}", gpu.name, cudnn.text(),
           versions.cudnn.text(), how_to_load);
  }
  // NVIDIA's issue 5807900. The fix is in the patch 13.1.1 and in CUDA 13.2, whose cuBLAS is 13.3.
  const Release& cublas = versions.cublas;
  const bool is_fixed =
      cublas >= Release{13, 3} || (cublas >= Release{13, 1, 1} && cublas < Release{13, 2});
  if ((gpu.major == 10 || gpu.major == 11) && !is_fixed) {
    refuse(
        "on compute capability {}.{}, cuBLAS {} can give wrong products while another stream "
        "runs. {} needs cuBLAS 13.1.1, or 13.3 (CUDA 13.2) or newer; {}",
        gpu.major, gpu.minor, cublas.text(), gpu.name, how_to_load);
  }
}

void refuse_old_nccl(bool blocking) {
  int number = 0;
  LIBRARY_CALL(ncclGetVersion, &number);
  const Release nccl = library_release(number);
  if (nccl < Release{2, 14}) {
    refuse("lockstep needs NCCL 2.14 or newer, but an older one is loaded; {}", how_to_load);
  }
  if (!blocking && nccl >= Release{2, 26} && nccl < Release{2, 27}) {
    refuse(
        "NCCL {} can hang a non-blocking communicator. Set NCCL_COMM_BLOCKING=1, or use NCCL 2.27 "
        "or newer: {}",
        nccl.text(), how_to_load);
  }
}

}  // namespace lockstep::cuda
