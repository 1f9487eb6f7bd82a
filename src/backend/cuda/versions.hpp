#pragma once

// The GPUs and library versions that the back end can work with.

#include <cuda_runtime_api.h>

#include <compare>
#include <string>

namespace lockstep::cuda {

struct Release {
  int major = 0;
  int minor = 0;
  int patch = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads the comparison with 0.
  auto operator<=>(const Release&) const = default;
  std::string text() const;
};

// Those that can change a bit, as loaded, which may differ from the build's headers.
struct LibraryVersions {
  Release runtime;
  Release driver;  // the newest CUDA that the driver supports
  Release cublas;
  Release cudnn;
  Release nvrtc;  // compiles cuDNN's attention

  std::string text() const;
};

LibraryVersions loaded_versions();

// The lowest of the build's CUDA_ARCHS, such as 80.
int oldest_built_architecture();

// The nvcc that compiled the kernels, and so supplied their exp, log and pow.
Release kernel_compiler();

// Each refusal names the version needed.
void refuse_old_gpu(const cudaDeviceProp& gpu, bool needs_bf16);
void refuse_old_libraries(const cudaDeviceProp& gpu, const LibraryVersions& versions);
void refuse_old_nccl(bool blocking);

}  // namespace lockstep::cuda
