// cuDNN's graph API. cudnn-frontend is slow to compile, so no other file includes it.

#include "backend/cuda/cudnn_graphs.hpp"

// The first opens cuDNN on demand. The second leaves out a copy of nlohmann-json, which would clash
// with the system's.
#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include "backend/cuda/calls.hpp"
#include "lockstep/core/error.hpp"

static_assert(CUDNN_FRONTEND_VERSION >= 11900, "lockstep needs cudnn-frontend 1.19 or later");

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace lockstep::cuda {
namespace {

namespace fe = cudnn_frontend;
using GraphTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// Returns the version of the library.
size_t open_cudnn() {
  const size_t version = LIBRARY_FUNCTION(cudnnGetVersion)();
  [[maybe_unused]] static const void* const opened = fe::cudnn_dlhandle =
      dlopen(fmt::format("libcudnn.so.{}", CUDNN_MAJOR).c_str(), RTLD_NOW | RTLD_LOCAL);
  return version;
}

void require_good(fe::error_t status, std::string_view doing) {
  if (status.is_bad()) {
    fail("cuDNN failed while {}: {}", doing, status.get_message());
  }
}

// cudnn-frontend passes the library's status on only as text. Some statuses of the category "not
// supported" are about the installation, such as a missing NVRTC, and not about the problem.
bool says_unsupported(const std::string& text) {
  const auto has = [&](const char* part) { return text.find(part) != std::string::npos; };
  return has("CUDNN_STATUS_NOT_SUPPORTED") && !has("_INCOMPATIBLE_CUDA") &&
         !has("_PREREQUISITE_MISSING") && !has("_SUBLIBRARY_UNAVAILABLE");
}

fe::DataType_t frontend_type(DType dtype) {
  if (dtype == DType::f32) {
    return fe::DataType_t::FLOAT;
  }
  return dtype == DType::bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF;
}

// Either a handle or a description.
struct TargetGpu {
  cudnnHandle_t handle;
  std::shared_ptr<const fe::DeviceProperties> description;
  int architecture;
};

// A subclass, because the front end does not publish the statuses of its heuristics.
class CudnnGraph : public fe::graph::Graph {
 public:
  CudnnGraph(DType dtype, const TargetGpu& gpu) {
    set_io_data_type(frontend_type(dtype));
    set_intermediate_data_type(fe::DataType_t::FLOAT);
    set_compute_data_type(fe::DataType_t::FLOAT);
    set_device_properties(gpu.description);
    set_sm_version(gpu.architecture);  // or the front end opens a second CUDA runtime to ask
  }

  // An operand's id is its role plus 1.
  GraphTensor input(int role, const CudnnTensor& layout) {
    return describe(tensor(fe::graph::Tensor_attributes()), role, layout);
  }
  GraphTensor output(const GraphTensor& result, int role, const CudnnTensor& layout) {
    result->set_output(true);
    return describe(result, role, layout);
  }

  // Builds the first engine, in the heuristic's order, that has none of the barred notes. Returns
  // its index, or nothing.
  std::optional<int64_t> build_first(cudnnHandle_t handle, fe::HeurMode_t heuristic,
                                     const std::string& problem) {
    const auto supported = [&](fe::error_t status) {
      if (status.get_code() == fe::error_code_t::GRAPH_NOT_SUPPORTED ||
          says_unsupported(status.get_message())) {
        return false;
      }
      require_good(status, "planning " + problem);
      return true;
    };
    if (!supported(validate()) || !supported(build_operation_graph(handle))) {
      return {};
    }
    fe::error_t listed = create_execution_plans({heuristic});
    if (listed.get_code() == fe::error_code_t::HEURISTIC_QUERY_FAILED ? offers_nothing(heuristic)
                                                                      : !supported(listed)) {
      return {};
    }
    require_good(listed, "listing the engines for " + problem);
    for (int64_t index = 0; index < get_execution_plan_count(); ++index) {
      if (!is_barred(index) && supported(build_plan_at_index(index))) {
        return index;
      }
    }
    return {};
  }

  // FFT and Winograd engines are less exact than a direct sum, and spread a NaN beyond its window.
  std::vector<fe::NumericalNote_t> barred = {
      fe::NumericalNote_t::NONDETERMINISTIC, fe::NumericalNote_t::REDUCED_PRECISION_REDUCTION,
      fe::NumericalNote_t::DOWN_CONVERT_INPUTS, fe::NumericalNote_t::FFT,
      fe::NumericalNote_t::WINOGRAD};

 private:
  // An engine that calls cuBLASLt hides its algorithm, which could have the split-K fault.
  bool is_barred(int64_t index) const {
    const std::vector<fe::NumericalNote_t>& notes = plans.numeric_notes.at(index);
    return std::ranges::find_first_of(notes, barred) != notes.end() ||
           std::ranges::count(plans.behavior_notes.at(index),
                              fe::BehaviorNote_t::CUBLASLT_DEPENDENCY) > 0;
  }

  static GraphTensor describe(const GraphTensor& tensor, int role, const CudnnTensor& layout) {
    tensor->set_uid(role + 1).set_data_type(frontend_type(layout.dtype));
    tensor->set_dim({layout.shape.begin(), layout.shape.end()});
    tensor->set_stride({layout.strides.begin(), layout.strides.end()});
    return tensor;
  }

  // create_execution_plans() reports an empty list and a failed query alike.
  bool offers_nothing(fe::HeurMode_t heuristic) {
    fe::EngineConfigList engines;
    const cudnnStatus_t status =
        fe::get_heuristics_list(std::vector{heuristic}, *operation_graph, fe::allowAllConfig,
                                engines, true, -1, device_properties)
            .at(0);
    return engines.empty() &&
           (status == CUDNN_STATUS_SUCCESS || says_unsupported(fe::to_string(status)));
  }
};

void add_to_graph(CudnnGraph& graph, const ConvProblem& problem) {
  using enum ConvProblem::Role;
  const auto layout = [&](ConvProblem::Role role) {
    const Shape& shape = problem.shapes[role];
    const int64_t row = shape[1] * shape[3];
    return CudnnTensor{problem.dtype, shape, {shape[2] * row, 1, row, shape[1]}};
  };
  const auto in = [&](ConvProblem::Role role) { return graph.input(role, layout(role)); };
  // cuDNN takes the number of groups from the shapes.
  const auto window = [&](auto attributes) {
    const auto& [rows, columns] = problem.conv.window;
    return attributes.set_padding({rows.padding, columns.padding})
        .set_stride({rows.stride, columns.stride})
        .set_dilation({rows.dilation, columns.dilation});
  };
  GraphTensor result;
  if (problem.result == features) {
    result = graph.conv_fprop(in(image), in(filter), window(fe::graph::Conv_fprop_attributes()));
  } else if (problem.result == image) {
    result = graph.conv_dgrad(in(features), in(filter), window(fe::graph::Conv_dgrad_attributes()));
  } else {
    result = graph.conv_wgrad(in(features), in(image), window(fe::graph::Conv_wgrad_attributes()));
  }
  graph.output(result, problem.result, layout(problem.result));
  if (problem.dtype == DType::f32 && !problem.tf32) {
    // No other note marks the engines that round to TF32.
    graph.barred.push_back(fe::NumericalNote_t::TENSOR_CORE);
  }
}

// The scale and the masks, which both passes share.
template <class Attributes>
Attributes score_attributes(CudnnGraph& graph, const AttentionProblem& problem) {
  using enum AttentionProblem::Role;
  Attributes attributes;
  attributes.set_attn_scale(problem.scale);
  if (problem.bias_shape.empty()) {
    return problem.queries == problem.keys
               ? attributes.set_causal_mask(problem.causal)
               : attributes.set_causal_mask_bottom_right(problem.causal);
  }
  // set_bias() takes one term, and the shift must be added after the bias has been rounded in.
  const std::array terms = {graph.input(bias, problem.tensor(bias).value()),
                            graph.input(shift, problem.tensor(shift).value())};
  return attributes.set_score_mod(
      [terms, problem](const std::shared_ptr<fe::graph::Graph>& inner, GraphTensor scores) {
        for (const GraphTensor& term : terms) {
          scores = fe::graph::attn::score_modifiers::bias(inner, scores, term);
        }
        if (problem.causal) {
          scores = fe::graph::attn::score_modifiers::sliding_window_mask(
              inner, scores, fe::DiagonalAlignment_t::TOP_LEFT, {}, 0, problem.queries,
              problem.keys, nullptr, nullptr);
        }
        return scores;
      });
}

void add_to_graph(CudnnGraph& graph, const AttentionProblem& problem) {
  using enum AttentionProblem::Role;
  const auto in = [&](AttentionProblem::Role role) {
    return graph.input(role, problem.tensor(role).value());
  };
  const auto out = [&](const GraphTensor& result, AttentionProblem::Role role) {
    return graph.output(result, role, problem.tensor(role).value());
  };
  const auto scalar = [](float value) {
    return std::make_shared<fe::graph::Tensor_attributes>(value);
  };
  const float share_kept = 1 - problem.dropout;
  if (!problem.backward) {
    auto attributes = score_attributes<fe::graph::SDPA_attributes>(graph, problem);
    // The front end takes these two results as tensors that exist already.
    attributes.set_generate_stats(false).set_logit_max(in(largest)).set_score_sum_exp(in(sum));
    if (problem.dropout > 0) {
      attributes.set_dropout(in(kept), scalar(1 / share_kept));
    }
    out(graph.sdpa(in(q), in(k), in(v), attributes)[0], y);
    return;
  }
  auto attributes = score_attributes<fe::graph::SDPA_backward_attributes>(graph, problem);
  // Without this, dq is summed by atomics, and no numerical note says so. Only the size of the
  // workspace shows it, which tests/cudnn_plans asserts.
  attributes.set_deterministic_algorithm(true);
  if (problem.dropout > 0) {
    attributes.set_dropout(in(kept), scalar(1 / share_kept), scalar(share_kept));
  }
  const std::array gradients =
      graph.sdpa_backward(in(q), in(k), in(v), in(y), in(dy), in(log_sum), attributes);
  out(gradients[0], dq);
  out(gradients[1], dk);
  out(gradients[2], dv);
}

// What cudnn-frontend would accept but must not plan.
bool is_ruled_out(const AttentionProblem& problem, size_t cudnn_version) {
  // For older versions it uploads lengths from a temporary, which a captured graph would outlive.
  constexpr size_t oldest_version = 91600;
  // It refuses this for its own bias, but does not look into a score modifier.
  const bool bias_after_prefix =
      problem.causal && problem.queries != problem.keys && !problem.bias_shape.empty();
  return cudnn_version < oldest_version || bias_after_prefix;
}

class GraphPlan : public CudnnPlan {
 public:
  GraphPlan(std::unique_ptr<CudnnGraph> graph, int64_t index)
      : graph_(std::move(graph)), index_(index) {
    require_good(graph_->get_plan_name_at_index(index_, engine_), "naming an engine");
    require_good(graph_->get_workspace_size_plan_at_index(index_, workspace_bytes_),
                 "sizing a workspace");
  }

  std::string engine() const override { return engine_; }
  int64_t workspace_bytes() const override { return workspace_bytes_; }

  void execute(cudnnContext* handle, std::span<void* const> operands,
               void* workspace) const override {
    std::unordered_map<int64_t, void*> by_id;
    for (int64_t role = 0; role < std::ssize(operands); ++role) {
      if (operands[role] != nullptr) {
        by_id[role + 1] = operands[role];
      }
    }
    require_good(graph_->execute_plan_at_index(handle, by_id, workspace, index_),
                 "running " + engine_);
  }

 private:
  std::unique_ptr<CudnnGraph> graph_;
  int64_t index_;
  std::string engine_;
  int64_t workspace_bytes_ = 0;
};

std::shared_ptr<const CudnnPlan> plan_for_gpu(const CudnnProblem& any, const TargetGpu& gpu) {
  const size_t version = open_cudnn();
  if (const auto* attention = std::get_if<AttentionProblem>(&any);
      attention != nullptr && is_ruled_out(*attention, version)) {
    return nullptr;
  }
  const auto plan = [&](const auto& problem) -> std::shared_ptr<const CudnnPlan> {
    // One query at a time: asked for both, the front end would hide a failure of the first.
    for (const fe::HeurMode_t heuristic : {fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}) {
      auto graph = std::make_unique<CudnnGraph>(problem.dtype, gpu);
      add_to_graph(*graph, problem);
      if (const auto index = graph->build_first(gpu.handle, heuristic, problem.text())) {
        return std::make_shared<const GraphPlan>(std::move(graph), *index);
      }
    }
    return nullptr;
  };
  return std::visit(plan, any);
}

}  // namespace

std::shared_ptr<const CudnnPlan> build_cudnn_plan(const CudnnProblem& problem,
                                                  cudnnContext* handle) {
  int gpu = 0;
  int major = 0;
  int minor = 0;
  CUDA_CALL(cudaGetDevice, &gpu);
  CUDA_CALL(cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor, gpu);
  CUDA_CALL(cudaDeviceGetAttribute, &minor, cudaDevAttrComputeCapabilityMinor, gpu);
  return plan_for_gpu(problem, {handle, nullptr, 10 * major + minor});
}

std::shared_ptr<const CudnnPlan> build_cudnn_plan(const CudnnProblem& problem,
                                                  const std::string& description,
                                                  int architecture) {
  open_cudnn();
  const auto properties = std::make_shared<fe::DeviceProperties>();
  require_good(properties->deserialize({description.begin(), description.end()}),
               "reading a GPU's description");
  return plan_for_gpu(problem, {nullptr, properties, architecture});
}

std::string describe_for_cudnn(int gpu) {
  open_cudnn();
  fe::DeviceProperties properties;
  std::vector<uint8_t> json;
  require_good(properties.set_device_id(gpu).build(), "describing the GPU");
  require_good(properties.serialize(json), "describing the GPU");
  return {json.begin(), std::ranges::find(json, 0)};
}

}  // namespace lockstep::cuda
