// Convolutions by cuDNN, or by cuBLAS where they are one matrix product.

#include <cudnn.h>

#include <array>
#include <limits>
#include <memory>

#include "backend/cuda/calls.hpp"
#include "backend/cuda/copies.hpp"
#include "backend/cuda/products.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::cuda {
namespace {

constexpr float one = 1;
constexpr float zero = 0;

int as_int(int64_t size, const Instruction& instruction) {
  if (size > std::numeric_limits<int>::max()) {
    refuse("{} in layer {} has a size of {}, beyond the 2^31 of NVIDIA's libraries; lower --grain",
           op_name(instruction.op), instruction.layer, size);
  }
  return static_cast<int>(size);
}

// A convolution relates three arrays, and each of its passes computes one from the other two.
enum Role { image, filter, features, roles };

struct Method {
  DType dtype;  // of all three arrays; the sums are in fp32
  MemoryFormat format;
  int algorithm;
};

// The candidates, best first; the first that cuDNN supports for the shape is used. These algorithms
// are deterministic, and round like a plain sum of products. Row-major costs a transpose of the
// feature maps, and fp32 in place of half precision costs a conversion.
std::vector<Method> methods_for(Role result, DType wanted) {
  std::vector<int> algorithms = {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
                                 CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM};
  if (result == image) {
    algorithms = {CUDNN_CONVOLUTION_BWD_DATA_ALGO_1};
  } else if (result == filter) {
    algorithms = {CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1};
  }
  std::vector<Method> methods;
  for (const DType dtype : {wanted, DType::f32}) {
    for (const MemoryFormat format : {MemoryFormat::channels_last, MemoryFormat::row_major}) {
      for (const int algorithm : algorithms) {
        methods.push_back({dtype, format, algorithm});
      }
    }
  }
  return methods;
}

cudnnDataType_t cudnn_type(DType dtype) {
  if (dtype == DType::f32) {
    return CUDNN_DATA_FLOAT;
  }
  return dtype == DType::bf16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_HALF;
}

class Convolution {
 public:
  Convolution(const Conv& conv, Role result, std::array<Operand, roles> arrays, Setup& setup)
      : result_(result), arrays_(std::move(arrays)) {
    create_descriptors(conv, setup);
    choose_method(setup);
    workspace_ = setup.scratch_for<std::byte>(static_cast<int64_t>(workspace_bytes_));
    for (const Operand& array : arrays_) {
      converted_.emplace_back(array, method_.dtype, method_.format, setup);
    }
  }

  void enqueue(const Context& ctx) const {
    std::array<void*, roles> data = {};
    for (int role = 0; role < roles; ++role) {
      data[role] =
          (role == result_ ? converted_[role].array(ctx) : converted_[role].fetch(ctx)).data;
    }
    convolve(ctx.cudnn, data, ctx.array(workspace_).data);
    converted_[result_].put_back(ctx);
  }

 private:
  void create_descriptors(const Conv& conv, const Setup& setup) {
    LIBRARY_CALL(cudnnCreateTensorDescriptor, x_.out_param());
    LIBRARY_CALL(cudnnCreateFilterDescriptor, w_.out_param());
    LIBRARY_CALL(cudnnCreateTensorDescriptor, y_.out_param());
    LIBRARY_CALL(cudnnCreateConvolutionDescriptor, conv_.out_param());
    const auto size = [&](int64_t value) { return as_int(value, setup.instruction); };
    const auto& [rows, columns] = conv.window;
    LIBRARY_CALL(cudnnSetConvolution2dDescriptor, conv_, size(rows.padding), size(columns.padding),
                 size(rows.stride), size(columns.stride), size(rows.dilation),
                 size(columns.dilation), CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
    LIBRARY_CALL(cudnnSetConvolutionGroupCount, conv_, size(conv.groups));
    for (const Operand& array : arrays_) {
      size(array.size());
    }
  }

  // Sizes are given as N, C, H, W in either memory format.
  void describe_method(bool tf32) {
    // For fp32, the default math is the one that allows TF32, and nothing coarser.
    const cudnnMathType_t fp32_math = tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
    LIBRARY_CALL(cudnnSetConvolutionMathType, conv_,
                 method_.dtype == DType::f32 ? fp32_math : CUDNN_TENSOR_OP_MATH);
    const cudnnDataType_t type = cudnn_type(method_.dtype);
    const auto format =
        method_.format == MemoryFormat::channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW;
    const Shape& x = arrays_[image].shape;
    const Shape& w = arrays_[filter].shape;
    const Shape& y = arrays_[features].shape;
    LIBRARY_CALL(cudnnSetTensor4dDescriptor, x_, format, type, x[0], x[1], x[2], x[3]);
    LIBRARY_CALL(cudnnSetFilter4dDescriptor, w_, type, format, w[0], w[1], w[2], w[3]);
    LIBRARY_CALL(cudnnSetTensor4dDescriptor, y_, format, type, y[0], y[1], y[2], y[3]);
  }

  void choose_method(const Setup& setup) {
    cudnnStatus_t status = CUDNN_STATUS_NOT_SUPPORTED;
    // A filter's gradient may be rounded like its factors. Other fp32 results have to be exact.
    const bool rounds = result_ == filter || is_half(setup.out(0).dtype);
    const DType wanted = rounds ? common_dtype(setup.in(0), setup.in(1)) : DType::f32;
    for (const Method& method : methods_for(result_, wanted)) {
      method_ = method;
      describe_method(setup.tf32);
      status = ask_workspace(setup.cudnn);
      // Any other status could depend on the moment, and must not steer the choice.
      if (CUDNN_STATUS_CATEGORY(status) != CUDNN_STATUS_NOT_SUPPORTED &&
          CUDNN_STATUS_CATEGORY(status) != CUDNN_STATUS_BAD_PARAM) {
        break;
      }
    }
    const std::string what =
        fmt::format("finding a repeatable cuDNN algorithm for {} in layer {} ({} with weights {})",
                    op_name(setup.instruction.op), setup.instruction.layer,
                    shape_text(arrays_[image].shape), shape_text(arrays_[filter].shape));
    check(status, what.c_str());
  }

  cudnnStatus_t ask_workspace(cudnnHandle_t cudnn) {
    if (result_ == features) {
      return LIBRARY_FUNCTION(cudnnGetConvolutionForwardWorkspaceSize)(
          cudnn, x_, w_, conv_, y_, cudnnConvolutionFwdAlgo_t(method_.algorithm),
          &workspace_bytes_);
    }
    if (result_ == image) {
      return LIBRARY_FUNCTION(cudnnGetConvolutionBackwardDataWorkspaceSize)(
          cudnn, w_, y_, conv_, x_, cudnnConvolutionBwdDataAlgo_t(method_.algorithm),
          &workspace_bytes_);
    }
    return LIBRARY_FUNCTION(cudnnGetConvolutionBackwardFilterWorkspaceSize)(
        cudnn, x_, y_, conv_, w_, cudnnConvolutionBwdFilterAlgo_t(method_.algorithm),
        &workspace_bytes_);
  }

  // cuDNN is given exactly the workspace that it asked for: given more, it may pick another kernel.
  void convolve(cudnnHandle_t cudnn, const std::array<void*, roles>& data, void* workspace) const {
    if (result_ == features) {
      LIBRARY_CALL(cudnnConvolutionForward, cudnn, &one, x_, data[image], w_, data[filter], conv_,
                   cudnnConvolutionFwdAlgo_t(method_.algorithm), workspace, workspace_bytes_, &zero,
                   y_, data[features]);
    } else if (result_ == image) {
      LIBRARY_CALL(cudnnConvolutionBackwardData, cudnn, &one, w_, data[filter], y_, data[features],
                   conv_, cudnnConvolutionBwdDataAlgo_t(method_.algorithm), workspace,
                   workspace_bytes_, &zero, x_, data[image]);
    } else {
      LIBRARY_CALL(cudnnConvolutionBackwardFilter, cudnn, &one, x_, data[image], y_, data[features],
                   conv_, cudnnConvolutionBwdFilterAlgo_t(method_.algorithm), workspace,
                   workspace_bytes_, &zero, w_, data[filter]);
    }
  }

  Role result_;
  std::array<Operand, roles> arrays_;
  std::vector<Converted> converted_;
  Method method_ = {};
  size_t workspace_bytes_ = 0;
  Operand workspace_;
  Owned<cudnnTensorDescriptor_t> x_{LIBRARY_FUNCTION(cudnnDestroyTensorDescriptor)};
  Owned<cudnnFilterDescriptor_t> w_{LIBRARY_FUNCTION(cudnnDestroyFilterDescriptor)};
  Owned<cudnnTensorDescriptor_t> y_{LIBRARY_FUNCTION(cudnnDestroyTensorDescriptor)};
  Owned<cudnnConvolutionDescriptor_t> conv_{LIBRARY_FUNCTION(cudnnDestroyConvolutionDescriptor)};
};

// As matrices: image {pixels, channels}, filter {filters, channels}, features {pixels, filters}.
Kernel pointwise_kernel(Role result, const std::array<Operand, roles>& arrays, Setup& setup) {
  const int64_t filters = arrays[filter].shape[0];
  const int64_t channels = arrays[filter].shape[1];
  const int64_t pixels = arrays[image].size() / channels;
  if (result == features) {
    return product_kernel({{false, true}, 1, pixels, channels, filters}, arrays[image],
                          arrays[filter], setup);
  }
  if (result == image) {
    return product_kernel({{}, 1, pixels, filters, channels}, arrays[features], arrays[filter],
                          setup);
  }
  return product_kernel({{true, false}, 1, filters, pixels, channels}, arrays[features],
                        arrays[image], setup);
}

Kernel convolution_kernel(const Conv& conv, Role result, const std::array<Operand, roles>& arrays,
                          Setup& setup) {
  if (conv.is_pointwise()) {
    return pointwise_kernel(result, arrays, setup);
  }
  const auto convolution = std::make_shared<const Convolution>(conv, result, arrays, setup);
  return {[=](const Context& ctx) { convolution->enqueue(ctx); }, true};
}

}  // namespace

template <>
Kernel make_kernel(const Conv& op, Setup& setup) {
  return convolution_kernel(op, features, {setup.in(0), setup.in(1), setup.out(0)}, setup);
}

template <>
Kernel make_kernel(const ConvInputGrad& op, Setup& setup) {
  return convolution_kernel(op.conv, image, {setup.out(0), setup.in(1), setup.in(0)}, setup);
}

template <>
Kernel make_kernel(const ConvWeightGrad& op, Setup& setup) {
  return convolution_kernel(op.conv, filter, {setup.in(0), setup.out(0), setup.in(1)}, setup);
}

}  // namespace lockstep::cuda
