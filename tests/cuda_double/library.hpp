#pragma once

// What the doubles of cuBLAS and cuDNN share.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "cuda_double/double.hpp"

namespace cuda_double {

struct LibraryHandle {
  cudaStream_t stream = nullptr;
  std::set<std::string> problems_seen;

  // On meeting a problem for the first time the real libraries may load code and allocate.
  bool submit(const char* name, const std::string& problem, int64_t bytes,
              const std::function<void()>& work) {
    require(!problems_seen.insert(problem).second || !is_capturing(stream),
            "{} meets {} for the first time during capture", name, problem);
    return cudaSuccess ==
           enqueue(stream, name, [bytes, work, is_dropped = is_planted("wrong", problem)] {
             ++counters().library_calls;
             counters().bytes_on_device += bytes;
             if (!only_counts() && !is_dropped) {
               work();
             }
             return true;
           });
  }
};

template <class Handle>
Handle* create_handle(std::string_view call) {
  const auto held = lock();
  current_gpu();
  require_no_capture(call);
  ++counters().allocations;
  return new Handle;
}

// Like the real calls, this waits for the whole GPU.
template <class Handle>
void destroy_handle(Handle* handle, std::string_view call) {
  const auto held = lock();
  require_no_capture(call);
  require_no_hang(call);
  finish_all_work();
  delete handle;
}

inline void require_aligned(const void* pointer, size_t alignment, std::string_view what) {
  require(reinterpret_cast<uintptr_t>(pointer) % alignment == 0, "{} is not aligned to {} bytes",
          what, alignment);
}

// Whatever else a program keeps at the ends of a workspace is lost.
inline void scribble(void* workspace, size_t bytes) {
  const size_t edge = std::min<size_t>(bytes, 1 << 16);
  std::memset(workspace, -1, edge);
  std::memset(static_cast<char*>(workspace) + bytes - edge, -1, edge);
}

inline int64_t element_bytes(cudaDataType type) {
  require(type == CUDA_R_32F || type == CUDA_R_16BF || type == CUDA_R_16F,
          "only fp32, bf16 and fp16 are modelled");
  return type == CUDA_R_32F ? 4 : 2;
}

// With `tf32`, an fp32 value is cut to 10 bits of mantissa.
inline float read_element(const void* data, cudaDataType type, int64_t at, bool tf32) {
  if (type == CUDA_R_32F) {
    const uint32_t bits = static_cast<const uint32_t*>(data)[at];
    return std::bit_cast<float>(tf32 ? bits & 0xffffe000U : bits);
  }
  return type == CUDA_R_16BF ? __bfloat162float(static_cast<const __nv_bfloat16*>(data)[at])
                             : __half2float(static_cast<const __half*>(data)[at]);
}

inline void write_element(void* data, cudaDataType type, int64_t at, float value) {
  if (type == CUDA_R_32F) {
    static_cast<float*>(data)[at] = value;
  } else if (type == CUDA_R_16BF) {
    static_cast<__nv_bfloat16*>(data)[at] = __float2bfloat16_rn(value);
  } else {
    static_cast<__half*>(data)[at] = __float2half_rn(value);
  }
}

}  // namespace cuda_double
