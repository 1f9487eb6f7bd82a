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
  MemoryFormat order;
  int algorithm;
};

// The first that cuDNN supports for a shape is taken. These are the algorithms that repeat their
// bits and round like a plain sum of products. Row-major costs transposing the feature maps, and
// fp32 in place of a narrow format costs widening them.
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
    for (const MemoryFormat order : {MemoryFormat::channels_last, MemoryFormat::row_major}) {
      for (const int algorithm : algorithms) {
        methods.push_back({dtype, order, algorithm});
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
  Convolution(const Conv& conv, Role result, std::array<Operand, roles> arrays, Preparation& at)
      : result_(result), arrays_(std::move(arrays)) {
    create_descriptors(conv, at);
    choose_method(at);
    workspace_ = at.scratch_for<std::byte>(static_cast<int64_t>(workspace_bytes_));
    for (const Operand& array : arrays_) {
      staged_.emplace_back(array, method_.dtype, method_.order, at);
    }
  }

  void enqueue(const Call& call) const {
    std::array<void*, roles> data = {};
    for (int role = 0; role < roles; ++role) {
      data[role] = (role == result_ ? staged_[role].place(call) : staged_[role].fetch(call)).data;
    }
    convolve(call.cudnn, data, call.floats(workspace_).data);
    staged_[result_].put_back(call);
  }

 private:
  void create_descriptors(const Conv& conv, const Preparation& at) {
    LIBRARY_CALL(cudnnCreateTensorDescriptor, x_.receiver());
    LIBRARY_CALL(cudnnCreateFilterDescriptor, w_.receiver());
    LIBRARY_CALL(cudnnCreateTensorDescriptor, y_.receiver());
    LIBRARY_CALL(cudnnCreateConvolutionDescriptor, conv_.receiver());
    const auto size = [&](int64_t value) { return as_int(value, at.instruction); };
    const auto& [rows, columns] = conv.window;
    LIBRARY_CALL(cudnnSetConvolution2dDescriptor, conv_, size(rows.padding), size(columns.padding),
                 size(rows.stride), size(columns.stride), size(rows.dilation),
                 size(columns.dilation), CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
    LIBRARY_CALL(cudnnSetConvolutionGroupCount, conv_, size(conv.groups));
    for (const Operand& array : arrays_) {
      size(array.size());
    }
  }

  // Sizes are given as N, C, H, W in either order.
  void describe_method(bool tf32) {
    // For fp32, the default math is the one that allows TF32, and nothing coarser.
    const cudnnMathType_t wide_math = tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
    LIBRARY_CALL(cudnnSetConvolutionMathType, conv_,
                 method_.dtype == DType::f32 ? wide_math : CUDNN_TENSOR_OP_MATH);
    const cudnnDataType_t type = cudnn_type(method_.dtype);
    const auto layout =
        method_.order == MemoryFormat::channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW;
    const Shape& x = arrays_[image].shape;
    const Shape& w = arrays_[filter].shape;
    const Shape& y = arrays_[features].shape;
    LIBRARY_CALL(cudnnSetTensor4dDescriptor, x_, layout, type, x[0], x[1], x[2], x[3]);
    LIBRARY_CALL(cudnnSetFilter4dDescriptor, w_, type, layout, w[0], w[1], w[2], w[3]);
    LIBRARY_CALL(cudnnSetTensor4dDescriptor, y_, layout, type, y[0], y[1], y[2], y[3]);
  }

  void choose_method(const Preparation& at) {
    cudnnStatus_t status = CUDNN_STATUS_NOT_SUPPORTED;
    // A filter's gradient may be rounded like its factors. Other fp32 results have to be exact.
    const bool rounds = result_ == filter || is_half(at.out(0).dtype);
    const DType wanted = rounds ? common_dtype(at.in(0), at.in(1)) : DType::f32;
    for (const Method& method : methods_for(result_, wanted)) {
      method_ = method;
      describe_method(at.tf32);
      status = ask_workspace(at.cudnn);
      // Any other status could depend on the moment, and must not steer the choice.
      if (CUDNN_STATUS_CATEGORY(status) != CUDNN_STATUS_NOT_SUPPORTED &&
          CUDNN_STATUS_CATEGORY(status) != CUDNN_STATUS_BAD_PARAM) {
        break;
      }
    }
    const std::string what =
        fmt::format("finding a repeatable cuDNN algorithm for {} in layer {} ({} with weights {})",
                    op_name(at.instruction.op), at.instruction.layer,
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

  // cuDNN is told of just the workspace that it asked for: given more, it may pick another kernel.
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
  std::vector<Staged> staged_;
  Method method_ = {};
  size_t workspace_bytes_ = 0;
  Operand workspace_;
  Owned<cudnnTensorDescriptor_t> x_{LIBRARY_FUNCTION(cudnnDestroyTensorDescriptor)};
  Owned<cudnnFilterDescriptor_t> w_{LIBRARY_FUNCTION(cudnnDestroyFilterDescriptor)};
  Owned<cudnnTensorDescriptor_t> y_{LIBRARY_FUNCTION(cudnnDestroyTensorDescriptor)};
  Owned<cudnnConvolutionDescriptor_t> conv_{LIBRARY_FUNCTION(cudnnDestroyConvolutionDescriptor)};
};

// The image is then {pixels, channels}, the filter {maps, channels}, the features {pixels, maps}.
Task pointwise_task(Role result, const std::array<Operand, roles>& arrays, Preparation& at) {
  const int64_t maps = arrays[filter].shape[0];
  const int64_t channels = arrays[filter].shape[1];
  const int64_t pixels = arrays[image].size() / channels;
  if (result == features) {
    return product_task({{false, true}, 1, pixels, channels, maps}, arrays[image], arrays[filter],
                        at);
  }
  if (result == image) {
    return product_task({{}, 1, pixels, maps, channels}, arrays[features], arrays[filter], at);
  }
  return product_task({{true, false}, 1, maps, pixels, channels}, arrays[features], arrays[image],
                      at);
}

Task convolution_task(const Conv& conv, Role result, const std::array<Operand, roles>& arrays,
                      Preparation& at) {
  if (conv.is_pointwise()) {
    return pointwise_task(result, arrays, at);
  }
  const auto convolution = std::make_shared<const Convolution>(conv, result, arrays, at);
  return {[=](const Call& call) { convolution->enqueue(call); }, true};
}

}  // namespace

template <>
Task prepare(const Conv& op, Preparation& at) {
  return convolution_task(op, features, {at.in(0), at.in(1), at.out(0)}, at);
}

template <>
Task prepare(const ConvInputGrad& op, Preparation& at) {
  return convolution_task(op.conv, image, {at.out(0), at.in(1), at.in(0)}, at);
}

template <>
Task prepare(const ConvWeightGrad& op, Preparation& at) {
  return convolution_task(op.conv, filter, {at.in(0), at.out(0), at.in(1)}, at);
}

}  // namespace lockstep::cuda
