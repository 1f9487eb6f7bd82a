// ONNX calls parameters, buffers and constants alike initializers. lockstep_onnx.export() says
// which is which; PyTorch's default exporter says part of it; in other files their use decides.

#include "import/onnx/initializer_roles.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::importing {
namespace {

using Names = std::set<std::string>;
using Labels = std::map<std::string, std::string>;

constexpr const char* export_advice =
    "To train the module as it is, export it with lockstep_onnx.export(); see docs/onnx.md";

Labels metadata_under(const OnnxGraph& graph, const std::string& prefix) {
  Labels labels;
  for (const auto& [key, value] : graph.metadata) {
    if (key.starts_with(prefix)) {
      labels[key.substr(prefix.size())] = value;
    }
  }
  return labels;
}

// From lines such as "p_fc_weight: PARAMETER target='fc.weight'".
Labels signature_of(const OnnxGraph& graph) {
  Labels labels;
  const auto found = graph.metadata.find("pkg.torch.export.ExportedProgram.graph_signature");
  for (const std::string& line : split(found == graph.metadata.end() ? "" : found->second, '\n')) {
    const std::vector<std::string> pieces = split(line, '\'');
    if (pieces.size() < 2) {
      continue;
    }
    if (pieces[0].ends_with("PARAMETER target=")) {
      labels[pieces[1]] = "parameter";
    } else if (pieces[0].ends_with("BUFFER target=") || pieces[0].ends_with("TENSOR target=")) {
      labels[pieces[1]] = line.ends_with("persistent=True") && pieces[0].ends_with("BUFFER target=")
                              ? "buffer"
                              : "constant";
    }
  }
  return labels;
}

// The values that depend on the data, or on an initializer that is labelled a parameter.
Names varying_values(const OnnxGraph& graph, const Labels& labels) {
  Names varying;
  for (const OnnxValue& input : graph.inputs) {
    varying.insert(input.name);
  }
  const auto varies = [&](const std::string& name) {
    return varying.contains(name) || (labels.contains(name) && labels.at(name) == "parameter");
  };
  for (const OnnxNode& node : graph.nodes) {
    const bool reads_shape = node.op == "Shape" || node.op == "Size";
    const size_t read = reads_shape ? 0 : node.op == "CastLike" ? 1 : node.inputs.size();
    if (std::ranges::any_of(std::span(node.inputs).first(std::min(read, node.inputs.size())),
                            varies)) {
      varying.insert(node.outputs.begin(), node.outputs.end());
      varying.erase("");
    }
  }
  return varying;
}

// The values that the gradient of the first output reaches. A sine of constants may stop it, so
// that the unlabelled frequencies of a position embedding are not taken for parameters.
Names reached_by_gradient(const OnnxGraph& graph, const Labels& labels,
                          bool stops_at_sines = true) {
  const Names varying = varying_values(graph, labels);
  Names reached = {graph.outputs[0].name};
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto converter = converters().find(node->op);
    const bool is_sine = stops_at_sines && (node->op == "Sin" || node->op == "Cos");
    const auto passes_gradient = [&](const std::string& output) {
      return reached.contains(output) && (!is_sine || varying.contains(output));
    };
    if (std::ranges::any_of(node->outputs, passes_gradient) && !stops_gradient(*node)) {
      const int count =
          converter == converters().end() ? all_inputs : converter->second.gradient_inputs;
      reached.insert(node->inputs.begin(),
                     node->inputs.begin() + std::min<int64_t>(count, std::ssize(node->inputs)));
      reached.erase("");
    }
  }
  return reached;
}

class RoleFinder {
 public:
  RoleFinder(const OnnxFile& file, const std::string& origin) : file_(file), origin_(origin) {}

  Roles find() {
    find_statistics();
    for (const auto& [name, tensor] : graph_.initializers) {
      if (!roles_.statistics.contains(name)) {
        assign_role(tensor, stated_.empty() ? likely_role(tensor) : label(stated_, name));
      }
    }
    for (const auto& [second, first] : metadata_under(graph_, "lockstep.alias:")) {
      if (!graph_.initializers.contains(first) || graph_.initializers.contains(second) ||
          second != valid_utf8(second)) {
        refuse("{} is damaged: its tensor {} is tied to none", origin_, valid_utf8(second));
      }
      roles_.aliases[second] = first;
    }
    if (!unreached_.empty()) {
      warn("no gradient reaches {}, which will not change", some_of(unreached_));
    }
    if (stated_.empty() && !is_accepted(graph_)) {
      find_export_faults();
      find_doubtful_roles();
    }
    return roles_;
  }

 private:
  static std::string label(const Labels& labels, const std::string& name) {
    return labels.contains(name) ? labels.at(name) : "";
  }

  bool has_floats(const std::string& name) const {
    const auto found = graph_.initializers.find(name);
    return found != graph_.initializers.end() && found->second.dtype() == DType::f32 &&
           element_count(found->second.shape) > 0;
  }

  void find_statistics() {
    std::map<std::string, std::string>
        uses;  // for a statistic, the norm's tensors and its position
    for (const OnnxNode& node : graph_.nodes) {
      if (node.op == "Shape" || node.op == "CastLike") {
        continue;
      }
      const bool is_norm = node.op == "BatchNormalization" && node.inputs.size() == 5 &&
                           has_floats(node.inputs[3]) && has_floats(node.inputs[4]) &&
                           (stated_.empty() || label(stated_, node.inputs[3]) == "statistic");
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const std::string use =
            is_norm && i >= 3 ? fmt::format("{} {} {}", i, node.inputs[3], node.inputs[4]) : "";
        if (!use.empty()) {
          roles_.statistics.insert(node.inputs[i]);
        } else if (label(stated_, node.inputs[i]) == "statistic") {
          refuse(
              "in {} node {} ({}) reads the running statistic {}, which only batch norm may do in "
              "training. Normalise with nn.BatchNorm's own forward(), or put the layer in eval "
              "mode to keep its statistics fixed",
              origin_, node.name, valid_utf8(node.op), node.inputs[i]);
        }
        const std::string& first_use = uses.try_emplace(node.inputs[i], use).first->second;
        if (first_use != use && stated_.empty()) {
          refuse(
              "in {} the running statistic {} has other uses too, because the exporter merged "
              "equal tensors. {}",
              origin_, node.inputs[i], export_advice);
        }
      }
    }
  }

  // An optimising exporter turns a weight into a nameless constant when it transposes it.
  bool is_nameless_weight(const std::string& name) const {
    return !lost_.empty() && layer_weights_.contains(name);
  }

  std::string likely_role(const OnnxValue& tensor) {
    const std::string& name = tensor.name;
    if (!signature_.empty()) {
      return signature_.contains(name)  ? signature_.at(name)
             : is_nameless_weight(name) ? "parameter"
                                        : "";
    }
    // The TorchScript exporter has an initializer only for what the state_dict holds.
    const bool is_state = graph_.producer == "pytorch";
    const auto is_finite = [](float value) { return std::isfinite(value); };
    if (has_floats(name) && reached_.contains(name) && (is_state || !tensor.shape.empty()) &&
        (!tensor.has_values || std::ranges::all_of(file_.floats(name), is_finite))) {
      return "parameter";
    }
    return is_state ? "buffer" : "";
  }

  void assign_role(const OnnxValue& tensor, const std::string& role) {
    const std::string& name = tensor.name;
    const bool is_large = element_count(tensor.shape) > onnx_max_constant_elements;
    if (has_floats(name) && role == "parameter") {
      (reached_.contains(name) ? roles_.parameters : roles_.frozen).insert(name);
      if (!reached_.contains(name)) {
        unreached_.insert(name);
      }
    } else if (has_floats(name) && (role == "frozen" || is_large)) {
      roles_.frozen.insert(name);
    } else if (!role.empty() && role != "constant") {
      roles_.buffers.insert(name);
    }
  }

  template <class... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) {
    roles_.warnings.push_back(fmt::format(format, std::forward<Args>(args)...));
  }

  void add_fault(const std::string& fault) {
    roles_.faults.push_back(fmt::format("{}. {}. {}", fault, export_advice, accept_advice));
  }

  void find_export_faults() {
    Names renamed;
    for (const std::string& name : roles_.parameters) {
      if (name.starts_with("onnx::") || (!signature_.empty() && !signature_.contains(name))) {
        renamed.insert(name);
      }
    }
    const bool lost_norm =
        std::ranges::any_of(lost_,
                            [](const auto& name) { return name.ends_with("running_mean"); }) ||
        std::ranges::any_of(renamed,
                            [](const auto& name) { return name.starts_with("onnx::Conv"); });
    // The optimiser leaves no Constant node. Without it, only tied and unused tensors are missing.
    const bool is_optimised = std::ranges::count(graph_.nodes, "Constant", &OnnxNode::op) == 0;
    if (lost_norm) {
      add_fault("the exporter folded batch norm into the convolutions");
    } else if (!lost_.empty() && is_optimised) {
      add_fault(fmt::format(
          "the file lacks {} of the module; unless they are tied or unused, the exporter folded "
          "them away or merged equal ones",
          some_of(lost_)));
    } else if (!renamed.empty()) {
      add_fault(
          fmt::format("the exporter replaced weights by {}, which unties tied weights and "
                      "loses their names",
                      some_of(renamed)));
    }
    const auto shows_training = [](const OnnxNode& node) {
      const auto mode = node.attributes.find("training_mode");
      return node.op == "Dropout" ||
             (mode != node.attributes.end() && mode->second.array.values == std::vector{1.0});
    };
    if (graph_.producer == "pytorch" && std::ranges::none_of(graph_.nodes, shows_training)) {
      warn("the file has no dropout. If the module has, an export for inference dropped it. {}",
           export_advice);
    }
  }

  // Without a signature, only its name or its place in a layer shows that a tensor is a parameter.
  void find_doubtful_roles() {
    if (!signature_.empty()) {
      return;
    }
    const Names in_layers = layer_tensors();
    for (const std::string& name : roles_.parameters) {
      if (!name.ends_with("weight") && !name.ends_with("bias") && !in_layers.contains(name)) {
        roles_.doubtful.insert(name);
      }
    }
    Names angles;
    for (const std::string& name : reached_by_gradient(graph_, {}, false)) {
      if (roles_.buffers.contains(name) && has_floats(name) && !reached_.contains(name)) {
        angles.insert(name);
      }
    }
    if (!angles.empty()) {
      add_fault(
          fmt::format("the file does not say whether the frequencies {} are parameters, and "
                      "they would stay fixed",
                      some_of(angles)));
    }
  }

  // The weights, the tensors of norms and embeddings, and what is added to a layer's result.
  Names layer_tensors() const {
    Names tensors = layer_weights_;
    Names products;
    for (const OnnxNode& node : graph_.nodes) {
      const auto is_product = [&](const std::string& name) { return products.contains(name); };
      if (node.op.ends_with("Normalization") || node.op == "Gather" ||
          (node.op == "Add" && std::ranges::any_of(node.inputs, is_product))) {
        tensors.insert(node.inputs.begin(), node.inputs.end());
      } else if (node.op == "MatMul" || node.op == "Gemm" || node.op.starts_with("Conv")) {
        products.insert(node.outputs.begin(), node.outputs.end());
      }
    }
    return tensors;
  }

  Names lost_tensors() const {
    Names lost;
    for (const auto& [name, role] : signature_) {
      if ((role == "parameter" || name.ends_with(".running_mean")) &&
          !graph_.initializers.contains(name)) {
        lost.insert(name);
      }
    }
    return lost;
  }

  Names layer_weights() const {
    Names weights;
    for (const OnnxNode& node : graph_.nodes) {
      if (node.op.starts_with("Conv") || node.op == "Gemm" || node.op == "MatMul" ||
          node.op == "PRelu") {
        weights.insert(node.inputs.begin() + (node.inputs.empty() ? 0 : 1), node.inputs.end());
      }
    }
    return weights;
  }

  const OnnxFile& file_;
  const std::string& origin_;
  const OnnxGraph& graph_ = file_.graph();
  const Labels stated_ = metadata_under(graph_, "lockstep.role:");
  const Labels signature_ = signature_of(graph_);
  const Names reached_ = reached_by_gradient(graph_, stated_.empty() ? signature_ : stated_);
  const Names lost_ = lost_tensors();
  const Names layer_weights_ = layer_weights();
  Names unreached_;
  Roles roles_;
};

}  // namespace

std::set<std::string> Roles::stored() const {
  std::set<std::string> all = parameters;
  all.insert(frozen.begin(), frozen.end());
  all.insert(statistics.begin(), statistics.end());
  return all;
}

std::string some_of(const std::set<std::string>& names) {
  constexpr size_t shown = 4;
  std::vector<std::string> first(names.begin(), names.end());
  first.resize(std::min(first.size(), shown));
  const std::string rest =
      names.size() > shown ? fmt::format(" and {} more", names.size() - shown) : "";
  return valid_utf8(join(first, ", ")) + rest;
}

bool is_accepted(const OnnxGraph& graph) {
  return graph.metadata.contains("lockstep.accepted");
}

Roles roles_in(const OnnxFile& file, const std::string& origin) {
  return RoleFinder(file, origin).find();
}

}  // namespace lockstep::importing
