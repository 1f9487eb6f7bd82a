// cuDNN's convolutions. As in the real library, default math means TF32. Which problems are
// unsupported here is made up, so that a program's fallbacks get used.

#include <cblas.h>
#include <cudnn.h>

#include <algorithm>
#include <array>

#include "cuda_double/cudnn.hpp"

struct cudnnTensorStruct {
  int64_t n, c, h, w;
  bool channels_last;
  cudaDataType type = CUDA_R_32F;

  int64_t count() const { return n * c * h * w; }
  int64_t bytes() const { return count() * cuda_double::element_bytes(type); }

  // Where the element lies that has this place in channels-last order.
  int64_t place_of(int64_t i) const {
    return channels_last ? i : (i / (c * h * w) * c + i % c) * h * w + i / c % (h * w);
  }
};

struct cudnnFilterStruct : cudnnTensorStruct {};

struct cudnnConvolutionStruct {
  int pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w;
  int groups = 1;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

using namespace cuda_double;

namespace {

enum class Pass { forward, data, filter };

struct Algorithm {
  bool deterministic;
  bool supported;
  size_t workspace_bytes;
};

struct Problem {
  Pass pass;
  cudnnTensorStruct x;
  cudnnFilterStruct w;
  cudnnConvolutionStruct conv;
  cudnnTensorStruct y;

  void require_consistent() const {
    const auto output = [](int64_t size, int64_t window, int pad, int stride, int dilation) {
      return 1 + (size + 2 * pad - ((window - 1) * dilation + 1)) / stride;
    };
    require(x.n == y.n && x.c == w.c * conv.groups && y.c == w.n && w.n % conv.groups == 0 &&
                y.h == output(x.h, w.h, conv.pad_h, conv.stride_h, conv.dilation_h) &&
                y.w == output(x.w, w.w, conv.pad_w, conv.stride_w, conv.dilation_w),
            "the descriptors of {} do not fit each other", text());
    require(x.channels_last == w.channels_last && x.channels_last == y.channels_last,
            "{} mixes formats, which few algorithms support", text());
    require(x.type == w.type && x.type == y.type, "{} mixes data types", text());
    require(x.type == CUDA_R_32F || conv.math == CUDNN_TENSOR_OP_MATH,
            "{} is in 16 bits but does not ask for tensor cores", text());
  }

  std::string text() const {
    return fmt::format("convolution pass {} of {}x{}x{}x{} with {}x{}x{}x{} to {}x{}, type {}",
                       static_cast<int>(pass), x.n, x.c, x.h, x.w, w.n, w.c, w.h, w.w, y.h, y.w,
                       static_cast<int>(x.type));
  }

  Algorithm algorithm(int number) const {
    require_consistent();
    const size_t some = 4 * y.count() + 100;
    if (pass == Pass::forward) {
      const bool precomputed = number == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
      return {true,
              precomputed ? conv.groups == 1 : number == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
              precomputed ? some : 0};
    }
    const int repeatable = pass == Pass::data ? int{CUDNN_CONVOLUTION_BWD_DATA_ALGO_1}
                                              : int{CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1};
    const bool dilated = conv.dilation_h > 1 || conv.dilation_w > 1;
    return {number == repeatable, !dilated || (!x.channels_last && x.type != CUDA_R_16BF), some};
  }

  // Calls visit(place in the patch matrix, place in the image) for each run of one group's
  // channels. The matrix is {output pixels, window height x window width x channels of a group}.
  template <class Visit>
  void for_each_tap(int64_t sample, int group, Visit visit) const {
    for (int64_t pixel = 0; pixel < y.h * y.w; ++pixel) {
      for (int64_t tap = 0; tap < w.h * w.w; ++tap) {
        const int64_t row = pixel / y.w * conv.stride_h - conv.pad_h + tap / w.w * conv.dilation_h;
        const int64_t col = pixel % y.w * conv.stride_w - conv.pad_w + tap % w.w * conv.dilation_w;
        if (row >= 0 && row < x.h && col >= 0 && col < x.w) {
          visit((pixel * w.h * w.w + tap) * w.c,
                ((sample * x.h + row) * x.w + col) * x.c + group * w.c);
        }
      }
    }
  }

  // All three are channels-last, and the pass's result starts as zeros.
  void compute(float* image, float* filters, float* output) const {
    const int64_t pixels = y.h * y.w;
    const int64_t patch = w.h * w.w * w.c;
    const int64_t maps = w.n / conv.groups;
    for (int64_t sample = 0; sample < x.n; ++sample) {
      for (int group = 0; group < conv.groups; ++group) {
        float* filter = filters + group * maps * patch;
        float* out = output + sample * pixels * y.c + group * maps;
        std::vector<float> patches(pixels * patch);
        if (pass == Pass::data) {
          cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, pixels, patch, maps, 1, out, y.c,
                      filter, patch, 0, patches.data(), patch);
          for_each_tap(sample, group, [&](int64_t from, int64_t to) {
            std::transform(image + to, image + to + w.c, &patches[from], image + to, std::plus());
          });
          continue;
        }
        for_each_tap(sample, group, [&](int64_t to, int64_t from) {
          std::copy_n(image + from, w.c, &patches[to]);
        });
        if (pass == Pass::forward) {
          cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, pixels, maps, patch, 1,
                      patches.data(), patch, filter, patch, 0, out, y.c);
        } else {
          cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, maps, patch, pixels, 1, out, y.c,
                      patches.data(), patch, 1, filter, patch);
        }
      }
    }
  }
};

cudnnStatus_t workspace_size(const Problem& problem, int number, size_t* bytes) {
  const Algorithm algorithm = problem.algorithm(number);
  *bytes = algorithm.workspace_bytes;
  return algorithm.supported ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
}

cudnnStatus_t convolve(cudnnHandle_t handle, const Problem& problem, int number, const void* alpha,
                       const void* beta, const void* x, const void* w, const void* y,
                       void* workspace, size_t workspace_bytes) {
  const auto held = lock();
  const Algorithm algorithm = problem.algorithm(number);
  if (!algorithm.supported) {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  require(algorithm.deterministic, "cuDNN algorithm {} of {} does not repeat its bits", number,
          problem.text());
  require(*static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0,
          "only alpha 1 and beta 0 are modelled");
  require(workspace_bytes >= algorithm.workspace_bytes, "the cuDNN workspace is too small");
  if (workspace_bytes > 0) {
    require_device_memory(workspace, workspace_bytes, "the cuDNN workspace");
    require_aligned(workspace, 256, "the cuDNN workspace");
  }
  const std::array<const void*, 3> arrays = {y, x, w};  // each pass's result, in the order of Pass
  const std::array<cudnnTensorStruct, 3> sizes = {problem.y, problem.x, problem.w};
  for (size_t i = 0; i < arrays.size(); ++i) {
    require_device_memory(arrays[i], sizes[i].bytes(), "a cuDNN tensor");
    require_aligned(arrays[i], 16, "a cuDNN tensor");
  }
  const auto work = [=] {
    if (workspace_bytes > 0) {
      scribble(workspace, workspace_bytes);
    }
    const auto result = static_cast<size_t>(problem.pass);
    std::array<std::vector<float>, 3> copies;
    for (size_t i = 0; i < arrays.size(); ++i) {
      copies[i].resize(sizes[i].count());
      for (int64_t at = 0; i != result && at < sizes[i].count(); ++at) {
        copies[i][at] = read_element(arrays[i], sizes[i].type, sizes[i].place_of(at),
                                     problem.conv.math != CUDNN_FMA_MATH);
      }
    }
    problem.compute(copies[1].data(), copies[2].data(), copies[0].data());
    for (int64_t at = 0; at < sizes[result].count(); ++at) {
      write_element(const_cast<void*>(arrays[result]), sizes[result].type,
                    sizes[result].place_of(at), copies[result][at]);
    }
  };
  const int64_t bytes = problem.x.bytes() + problem.w.bytes() + problem.y.bytes();
  return handle->submit("cuDNN", problem.text(), bytes, work) ? CUDNN_STATUS_SUCCESS
                                                              : CUDNN_STATUS_EXECUTION_FAILED;
}

cudnnStatus_t set_sizes(cudnnTensorStruct& tensor, cudnnDataType_t type,
                        const cudnnTensorStruct& sizes) {
  const bool is_narrow = type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16;
  require(is_narrow || type == CUDNN_DATA_FLOAT, "only fp32, bf16 and fp16 are modelled");
  if (std::min({sizes.n, sizes.c, sizes.h, sizes.w}) <= 0) {
    return CUDNN_STATUS_BAD_PARAM;
  }
  tensor = sizes;
  if (is_narrow) {
    tensor.type = type == CUDNN_DATA_HALF ? CUDA_R_16F : CUDA_R_16BF;
  }
  return sizes.count() < int64_t{1} << 31 ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
}

template <class Descriptor>
cudnnStatus_t create(Descriptor** descriptor) {
  *descriptor = new Descriptor{};
  return CUDNN_STATUS_SUCCESS;
}

template <class Descriptor>
cudnnStatus_t destroy(Descriptor* descriptor) {
  delete descriptor;
  return CUDNN_STATUS_SUCCESS;
}

using Tensor = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Convolution = cudnnConvolutionDescriptor_t;

}  // namespace

size_t cudnnGetVersion() {
  return CUDNN_VERSION;
}

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == CUDNN_STATUS_NOT_SUPPORTED ? "CUDNN_STATUS_NOT_SUPPORTED" : "a cuDNN error";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = create_handle<cudnnContext>("cudnnCreate");
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  destroy_handle(handle, "cudnnDestroy");
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateTensorDescriptor(Tensor* tensor) {
  return create(tensor);
}

cudnnStatus_t cudnnCreateFilterDescriptor(Filter* filter) {
  return create(filter);
}

cudnnStatus_t cudnnCreateConvolutionDescriptor(Convolution* conv) {
  return create(conv);
}

cudnnStatus_t cudnnDestroyTensorDescriptor(Tensor tensor) {
  return destroy(tensor);
}

cudnnStatus_t cudnnDestroyFilterDescriptor(Filter filter) {
  return destroy(filter);
}

cudnnStatus_t cudnnDestroyConvolutionDescriptor(Convolution conv) {
  return destroy(conv);
}

cudnnStatus_t cudnnSetTensor4dDescriptor(Tensor tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
  return set_sizes(*tensor, type, {n, c, h, w, format == CUDNN_TENSOR_NHWC});
}

cudnnStatus_t cudnnSetFilter4dDescriptor(Filter filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
  return set_sizes(*filter, type, {k, c, h, w, format == CUDNN_TENSOR_NHWC});
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(Convolution conv, int pad_h, int pad_w, int u, int v,
                                              int dilation_h, int dilation_w,
                                              cudnnConvolutionMode_t mode, cudnnDataType_t type) {
  require(mode == CUDNN_CROSS_CORRELATION && type == CUDNN_DATA_FLOAT,
          "only cross-correlation with fp32 sums is modelled");
  *conv = {pad_h, pad_w, u, v, dilation_h, dilation_w};
  const bool valid = std::min(pad_h, pad_w) >= 0 && std::min({u, v, dilation_h, dilation_w}) > 0;
  return valid ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(Convolution conv, int groups) {
  conv->groups = groups;
  return groups > 0 ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnSetConvolutionMathType(Convolution conv, cudnnMathType_t math) {
  conv->math = math;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t /*handle*/, Tensor x, Filter w,
                                                      Convolution conv, Tensor y,
                                                      cudnnConvolutionFwdAlgo_t algo,
                                                      size_t* bytes) {
  return workspace_size({Pass::forward, *x, *w, *conv, *y}, algo, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t /*handle*/, Filter w,
                                                           Tensor y, Convolution conv, Tensor x,
                                                           cudnnConvolutionBwdDataAlgo_t algo,
                                                           size_t* bytes) {
  return workspace_size({Pass::data, *x, *w, *conv, *y}, algo, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnnHandle_t /*handle*/, Tensor x,
                                                             Tensor y, Convolution conv, Filter w,
                                                             cudnnConvolutionBwdFilterAlgo_t algo,
                                                             size_t* bytes) {
  return workspace_size({Pass::filter, *x, *w, *conv, *y}, algo, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, Tensor x_sizes,
                                      const void* x, Filter w_sizes, const void* w,
                                      Convolution conv, cudnnConvolutionFwdAlgo_t algo,
                                      void* workspace, size_t bytes, const void* beta,
                                      Tensor y_sizes, void* y) {
  return convolve(handle, {Pass::forward, *x_sizes, *w_sizes, *conv, *y_sizes}, algo, alpha, beta,
                  x, w, y, workspace, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha, Filter w_sizes,
                                           const void* w, Tensor y_sizes, const void* y,
                                           Convolution conv, cudnnConvolutionBwdDataAlgo_t algo,
                                           void* workspace, size_t bytes, const void* beta,
                                           Tensor x_sizes, void* x) {
  return convolve(handle, {Pass::data, *x_sizes, *w_sizes, *conv, *y_sizes}, algo, alpha, beta, x,
                  w, y, workspace, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha,
                                             Tensor x_sizes, const void* x, Tensor y_sizes,
                                             const void* y, Convolution conv,
                                             cudnnConvolutionBwdFilterAlgo_t algo, void* workspace,
                                             size_t bytes, const void* beta, Filter w_sizes,
                                             void* w) {
  return convolve(handle, {Pass::filter, *x_sizes, *w_sizes, *conv, *y_sizes}, algo, alpha, beta, x,
                  w, y, workspace, bytes);
}
