// cuDNN's convolutions, by im2col: sums in fp32, and one rounding of the result.

#include <cblas.h>

#include <algorithm>
#include <array>

#include "cuda_double/cudnn.hpp"
#include "lockstep/core/error.hpp"

namespace cuda_double {
namespace {

using lockstep::cuda::ConvProblem;
using enum ConvProblem::Role;

struct ConvTensor {
  int64_t n, c, h, w;

  explicit ConvTensor(const lockstep::Shape& shape)
      : n(shape.at(0)), c(shape.at(1)), h(shape.at(2)), w(shape.at(3)) {}
  int64_t count() const { return n * c * h * w; }
};

class ConvolutionPlan : public lockstep::cuda::CudnnPlan {
 public:
  explicit ConvolutionPlan(const ConvProblem& problem)
      : problem_(problem),
        text_(problem.text()),
        type_(library_type(problem.dtype)),
        x_(problem.shapes[image]),
        w_(problem.shapes[filter]),
        y_(problem.shapes[features]) {
    const auto& [rows, columns] = problem.conv.window;
    require(std::min({x_.count(), w_.count(), y_.count(), problem.conv.groups, rows.stride,
                      columns.stride, rows.dilation, columns.dilation}) > 0 &&
                std::min(rows.padding, columns.padding) >= 0,
            "{} has a size out of range", text_);
    require(x_.n == y_.n && x_.c == w_.c * problem.conv.groups && y_.c == w_.n &&
                w_.n % problem.conv.groups == 0 && w_.h == rows.size && w_.w == columns.size &&
                y_.h == rows.outputs(x_.h) && y_.w == columns.outputs(x_.w),
            "the shapes of {} do not fit each other", text_);
  }

  std::string engine() const override { return "im2col"; }

  // As in most of cuDNN 9.19's plans for an H100: a few bytes, and a padded copy of each array
  // whose channels are no multiple of 16 bytes, unless the convolution is depthwise.
  int64_t workspace_bytes() const override {
    const bool is_depthwise = problem_.conv.groups > 1 && w_.c == 1;
    int64_t bytes = 131;
    for (const ConvTensor& tensor : {x_, w_, y_}) {
      if (const int64_t pixel = tensor.c * element_bytes(type_); pixel % 16 != 0 && !is_depthwise) {
        bytes += tensor.count() / tensor.c * lockstep::round_up(pixel, 16);
      }
    }
    return bytes;
  }

  void execute(cudnnContext* handle, std::span<void* const> operands,
               void* workspace) const override {
    const auto held = lock();
    require(operands.size() == 3, "{} takes an image, a filter and features", text_);
    const std::array<void*, 3> arrays = {operands[image], operands[filter], operands[features]};
    require_cudnn_workspace(workspace, workspace_bytes());
    int64_t moved = workspace_bytes();
    for (const ConvProblem::Role role : {image, filter, features}) {
      require_cudnn_operand(arrays[role], bytes(role), "an operand of a convolution");
      require_apart(arrays[role], bytes(role), workspace, workspace_bytes(),
                    "a convolution's operand and workspace");
      if (role != problem_.result) {
        require_apart(arrays[role], bytes(role), arrays[problem_.result], bytes(problem_.result),
                      "a convolution's operand and result");
      }
      moved += bytes(role);
    }
    const auto work = [plan = *this, arrays, workspace] {
      scribble(workspace, plan.workspace_bytes());
      plan.run(arrays);
    };
    if (!handle->submit("cuDNN", text_, moved, work)) {
      lockstep::fail("cuDNN could not run {}", text_);
    }
  }

 private:
  int64_t count(ConvProblem::Role role) const { return ConvTensor(problem_.shapes[role]).count(); }
  int64_t bytes(ConvProblem::Role role) const { return count(role) * element_bytes(type_); }

  void run(const std::array<void*, 3>& arrays) const {
    std::array<std::vector<float>, 3> floats;
    for (const ConvProblem::Role role : {image, filter, features}) {
      floats[role].resize(count(role));
      const int64_t to_read = role == problem_.result ? 0 : count(role);
      for (int64_t at = 0; at < to_read; ++at) {
        floats[role][at] = read_element(arrays[role], type_, at, problem_.tf32);
      }
    }
    compute(floats[image].data(), floats[filter].data(), floats[features].data());
    const std::vector<float>& result = floats[problem_.result];
    for (int64_t at = 0; at < std::ssize(result); ++at) {
      write_element(arrays[problem_.result], type_, at, result[at]);
    }
  }

  // Neighbouring values that lie both in the patch matrix, which is {output pixels, R x S x
  // channels of a group}, and in the first group of the first sample of the image.
  struct Run {
    int64_t in_patches;
    int64_t in_image;
    int64_t length;
  };

  // The padding is in no run.
  std::vector<Run> patch_runs() const {
    const auto& [rows, columns] = problem_.conv.window;
    std::vector<Run> runs;
    const int64_t taps = w_.h * w_.w;
    for (int64_t i = 0; i < y_.h * y_.w * taps; ++i) {
      const int64_t row = rows.input_at(i / taps / y_.w, i % taps / w_.w);
      const int64_t column = columns.input_at(i / taps % y_.w, i % taps % w_.w);
      if (row < 0 || row >= x_.h || column < 0 || column >= x_.w) {
        continue;
      }
      const Run next = {i * w_.c, (row * x_.w + column) * x_.c, w_.c};
      if (!runs.empty() && runs.back().in_patches + runs.back().length == next.in_patches &&
          runs.back().in_image + runs.back().length == next.in_image) {
        runs.back().length += next.length;
      } else {
        runs.push_back(next);
      }
    }
    return runs;
  }

  // The result starts as zeros.
  void compute(float* images, float* filters, float* outputs) const {
    const auto pixels = static_cast<int>(y_.h * y_.w);
    const auto patch = static_cast<int>(w_.h * w_.w * w_.c);
    const auto maps = static_cast<int>(w_.n / problem_.conv.groups);
    const auto all_maps = static_cast<int>(y_.c);
    const std::vector<Run> runs = patch_runs();
    std::vector<float> matrix(int64_t{pixels} * patch);
    float* patches = matrix.data();
    for (int64_t sample = 0; sample < x_.n; ++sample) {
      for (int64_t group = 0; group < problem_.conv.groups; ++group) {
        float* x = images + sample * x_.h * x_.w * x_.c + group * w_.c;
        float* w = filters + group * maps * patch;
        float* y = outputs + sample * pixels * all_maps + group * maps;
        if (problem_.result == image) {
          cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, pixels, patch, maps, 1, y,
                      all_maps, w, patch, 0, patches, patch);
          for (const auto& [from, to, length] : runs) {
            cblas_saxpy(static_cast<int>(length), 1, patches + from, 1, x + to, 1);
          }
          continue;
        }
        for (const auto& [to, from, length] : runs) {
          std::copy_n(x + from, length, patches + to);
        }
        if (problem_.result == features) {
          cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, pixels, maps, patch, 1, patches,
                      patch, w, patch, 0, y, all_maps);
        } else {
          cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, maps, patch, pixels, 1, y, all_maps,
                      patches, patch, 1, w, patch);
        }
      }
    }
  }

  ConvProblem problem_;
  std::string text_;
  cudaDataType type_;
  ConvTensor x_;
  ConvTensor w_;
  ConvTensor y_;
};

}  // namespace

// cuDNN 9.19 has an engine for nearly every convolution. Declining the gradients of dilated ones is
// made up, so that the fallback gets used.
std::shared_ptr<const lockstep::cuda::CudnnPlan> plan_convolution(const ConvProblem& problem) {
  const auto plan = std::make_shared<const ConvolutionPlan>(problem);
  const auto& [rows, columns] = problem.conv.window;
  const bool is_dilated = rows.dilation > 1 || columns.dilation > 1;
  return is_dilated && problem.result != features ? nullptr : plan;
}

}  // namespace cuda_double
