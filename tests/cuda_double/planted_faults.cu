// Small CUDA programs with one mistake each: `planted-faults NAME planted` makes it, and
// `planted-faults NAME mended` does not. A wrong result gives exit code 1.

#include <cublasLt.h>
#include <cudnn.h>
#include <mpi.h>
#include <nccl.h>

#include <array>
#include <map>
#include <string>
#include <vector>

#include "cuda_double/cudnn.hpp"
#include "lockstep/core/format.hpp"

namespace {

constexpr int length = 64;
constexpr size_t byte_count = length * sizeof(float);

struct Output {
  bool unused;
  float* values;
};

__global__ void count_up(Output output, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) {
    output.values[i] = static_cast<float>(i);
  }
}

__global__ void reverse(float* values, bool barrier) {
  __shared__ float tile[length];
  tile[threadIdx.x] = values[threadIdx.x];
  if (barrier) {
    __syncthreads();
  }
  values[threadIdx.x] = tile[length - 1 - threadIdx.x];
}

__global__ void swap_neighbours(float* values, unsigned lanes) {
  if (threadIdx.x < lanes) {
    values[threadIdx.x] = __shfl_xor_sync(0xffffffff, values[threadIdx.x], 1);
  }
}

__global__ void copy_four(const float* from, float* to) {
  *reinterpret_cast<float4*>(to) = *reinterpret_cast<const float4*>(from);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, cudaStream_t stream,
            Arguments... arguments) {
  const cudaLaunchConfig_t config = {blocks, threads, 0, stream};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
  return stream;
}

float* new_floats(int count) {
  float* values = nullptr;
  cudaMalloc(&values, count * sizeof(float));
  return values;
}

// Each program starts with 0, 1, 2, ... being written to `values` on `stream`.
struct Program {
  bool planted;
  cudaStream_t stream = new_stream();
  float* values = new_floats(length);
  float* pinned = nullptr;

  explicit Program(bool plant) : planted(plant) {
    cudaMallocHost(reinterpret_cast<void**>(&pinned), byte_count);
    launch(count_up, 1, length, stream, Output{false, values}, length);
  }

  const float* fetch(const float* from) const {
    cudaMemcpyAsync(pinned, from, byte_count, cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
    return pinned;
  }

  bool missing_barrier() const {
    launch(reverse, 1, length, stream, values, !planted);
    return fetch(values)[1] == length - 2 && pinned[length - 2] == 1;
  }

  bool divergent_shuffle() const {
    launch(swap_neighbours, 1, length, stream, values, planted ? 16 : 32);
    return fetch(values)[0] == 1;
  }

  // Both streams finish before the result is read: only their order is left open.
  bool missing_event_wait() const {
    cudaStream_t other = new_stream();
    cudaEvent_t event = nullptr;
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    cudaEventRecord(event, stream);
    if (!planted) {
      cudaStreamWaitEvent(other, event, cudaEventWaitDefault);
    }
    launch(reverse, 1, length, other, values, true);
    cudaEventRecord(event, other);
    cudaStreamWaitEvent(stream, event, cudaEventWaitDefault);
    return fetch(values)[0] == length - 1;
  }

  bool missing_synchronise() const {
    cudaMemcpyAsync(pinned, values, byte_count, cudaMemcpyDeviceToHost, stream);
    if (!planted) {
      cudaStreamSynchronize(stream);
    }
    return pinned[5] == 5;
  }

  bool early_reuse_of_pinned_memory() const {
    pinned[0] = 7;
    cudaMemcpyAsync(values, pinned, byte_count, cudaMemcpyHostToDevice, stream);
    if (!planted) {
      cudaStreamSynchronize(stream);
    }
    pinned[0] = 8;
    return fetch(values)[0] == 7;
  }

  bool overrun() const {
    launch(count_up, 2, length, stream, Output{false, values}, length + (planted ? 1 : 0));
    return fetch(values)[5] == 5;
  }

  bool overrun_within_alignment() const {
    launch(count_up, 1, length, stream, Output{false, new_floats(3)}, planted ? 4 : 3);
    return fetch(values)[5] == 5;
  }

  bool misaligned_vector() const {
    launch(copy_four, 1, 1, stream, values + (planted ? 5 : 4), values);
    return fetch(values)[0] >= 4;
  }

  bool host_pointer() const {
    std::vector<float> on_host(length);
    launch(count_up, 1, length, stream, Output{false, planted ? on_host.data() : values}, length);
    return fetch(values)[5] == 5;
  }

  bool host_reads_device_memory() const {
    fetch(values);
    return (planted ? values : pinned)[5] == 5;
  }

  bool empty_grid() const {
    launch(count_up, planted ? 0 : 1, length, stream, Output{false, values}, length);
    return fetch(values)[5] == 5;
  }

  // The first 8 x 4 values, column-major, times their transpose.
  bool multiply(int leading, bool loses_workspace) const {
    cublasLtHandle_t handle = nullptr;
    cublasLtCreate(&handle);
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const int32_t transpose = CUBLAS_OP_T;
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSB, &transpose, 4);
    cublasLtMatrixLayout_t a = nullptr;
    cublasLtMatrixLayout_t b = nullptr;
    cublasLtMatrixLayout_t d = nullptr;
    cublasLtMatrixLayoutCreate(&a, CUDA_R_32F, 8, 4, leading);
    cublasLtMatrixLayoutCreate(&b, CUDA_R_32F, 8, 4, 8);
    cublasLtMatrixLayoutCreate(&d, CUDA_R_32F, 8, 8, 8);
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatmulHeuristicResult_t best = {};
    int found = 0;
    cublasLtMatmulAlgoGetHeuristic(handle, operation, a, b, d, d, preference, 1, &best, &found);
    const float one = 1;
    const float zero = 0;
    float* product = new_floats(length);
    cublasLtMatmul(handle, operation, &one, values, a, values, b, &zero, product, d, product, d,
                   &best.algo, loses_workspace ? nullptr : new_floats(1024), 4096, stream);
    return fetch(product)[0] == 8 * 8 + 16 * 16 + 24 * 24;
  }

  bool short_leading_dimension() const { return multiply(planted ? 4 : 8, false); }
  bool long_leading_dimension() const { return multiply(planted ? 9 : 8, false); }
  bool lost_workspace() const { return multiply(8, planted); }

  // The filter gradient of a 1x1 convolution of one channel is a dot product.
  bool filter_gradient(bool own_workspace, bool warm_up) const {
    cudnnHandle_t handle = nullptr;
    cudnnCreate(&handle);
    cudnnSetStream(handle, stream);
    const auto plan =
        cuda_double::plan_convolution({.result = lockstep::cuda::ConvProblem::filter,
                                       .dtype = lockstep::DType::f32,
                                       .shapes = {{1, 1, 2, 2}, {1, 1, 1, 1}, {1, 1, 2, 2}}});
    float* gradient = new_floats(1024);
    float* workspace = own_workspace ? new_floats(1024) : gradient;
    const std::array<void*, 3> operands = {values, gradient, values};
    const auto call = [&] { plan->execute(handle, operands, workspace); };
    if (warm_up) {
      call();
    }
    replay(call);
    return fetch(gradient)[0] == 1 + 4 + 9;
  }

  bool result_in_workspace() const { return filter_gradient(!planted, true); }
  bool first_library_call_in_capture() const { return filter_gradient(true, !planted); }

  void replay(const std::function<void()>& work) const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    work();
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiateWithFlags(&executable, graph, 0);
    cudaGraphLaunch(executable, stream);
  }

  bool reverse_in_graph(const std::function<void()>& illegal) const {
    replay([&] {
      launch(reverse, 1, length, stream, values, true);
      if (planted) {
        illegal();
      }
    });
    return fetch(values)[0] == length - 1;
  }

  bool allocation_in_capture() const {
    return reverse_in_graph([] { new_floats(1); });
  }

  bool synchronise_in_capture() const {
    return reverse_in_graph([this] { cudaStreamSynchronize(stream); });
  }

  // Sums `values` over the ranks, `rounds` times, and returns the first element of each sum.
  std::vector<float> sum_over_ranks(int count, bool poll, int rounds = 1) const {
    ncclUniqueId id = {};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    const auto settle = [&] {
      ncclResult_t state = ncclInProgress;
      while (state == ncclInProgress) {
        ncclCommGetAsyncError(comm, &state);
      }
    };
    ncclCommInitRankConfig(&comm, ranks(), id, rank(), &config);
    settle();
    float* sums = new_floats(length);
    std::vector<float> results;
    for (int round = 0; round < rounds; ++round) {
      ncclAllReduce(values + 1, sums, count, ncclFloat32, ncclSum, comm, stream);
      if (poll) {
        settle();
      }
      results.push_back(fetch(sums)[0]);
    }
    return results;
  }

  bool mismatched_collectives() const {
    return sum_over_ranks(planted ? 8 + rank() : 8, true)[0] == static_cast<float>(ranks());
  }

  bool unpolled_collective() const {
    return sum_over_ranks(8, !planted)[0] == static_cast<float>(ranks());
  }

  // Small whole numbers sum exactly in any order; 1e8, 1 and -1e8 do not.
  bool order_dependent_sum() const {
    const float large = planted ? 1e8F : 8;
    fetch(values);
    pinned[1] = std::array{large, 1.0F, -large}.at(rank());
    cudaMemcpyAsync(values, pinned, byte_count, cudaMemcpyHostToDevice, stream);
    const std::vector<float> sums = sum_over_ranks(1, true, 12);
    return std::equal(sums.begin() + 1, sums.end(), sums.begin());
  }

  static int rank() {
    int value = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &value);
    return value;
  }

  static int ranks() {
    int value = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &value);
    return value;
  }
};

#define PROGRAM(name) \
  { #name, &Program::name }

const std::map<std::string, bool (Program::*)() const> programs = {
    PROGRAM(missing_barrier),
    PROGRAM(divergent_shuffle),
    PROGRAM(missing_event_wait),
    PROGRAM(missing_synchronise),
    PROGRAM(early_reuse_of_pinned_memory),
    PROGRAM(overrun),
    PROGRAM(overrun_within_alignment),
    PROGRAM(misaligned_vector),
    PROGRAM(host_pointer),
    PROGRAM(host_reads_device_memory),
    PROGRAM(empty_grid),
    PROGRAM(short_leading_dimension),
    PROGRAM(long_leading_dimension),
    PROGRAM(lost_workspace),
    PROGRAM(result_in_workspace),
    PROGRAM(first_library_call_in_capture),
    PROGRAM(allocation_in_capture),
    PROGRAM(synchronise_in_capture),
    PROGRAM(mismatched_collectives),
    PROGRAM(unpolled_collective),
    PROGRAM(order_dependent_sum),
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3 || !programs.contains(argv[1])) {
    fmt::print(stderr, "usage: planted-faults NAME planted|mended\n");
    return 2;
  }
  MPI_Init(nullptr, nullptr);
  cudaSetDevice(Program::rank());
  const Program program(std::string(argv[2]) == "planted");
  const bool right = (program.*programs.at(argv[1]))();
  if (!right) {
    fmt::print(stderr, "wrong result\n");
  }
  MPI_Finalize();
  return right ? 0 : 1;
}
