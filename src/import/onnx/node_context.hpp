#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "import/proxy.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep::importing {

// A converter's access to its node's inputs and attributes. Every accessor validates the file.
class NodeContext : public Tracer {
 public:
  using Tracer::Tracer;

  static bool has(const OnnxNode& of, size_t i) {
    return i < of.inputs.size() && !of.inputs[i].empty();
  }
  bool has(size_t i) const { return has(*node, i); }
  const Proxy& input(size_t i) const { return input_of(*node, i); }
  const Proxy& input_of(const OnnxNode& other, size_t i) const;
  Proxy input_or(size_t i, double fallback) const { return has(i) ? input(i) : scalar(fallback); }
  std::vector<Proxy> inputs() const;
  bool wants(size_t output) const;

  // Attributes. Integers are clamped to +-2^31, so that products of two cannot overflow.
  bool has_attribute(const std::string& name) const { return node->attributes.contains(name); }
  double get_float(const std::string& name, double fallback) const;
  int64_t get_int(const std::string& name, int64_t fallback) const;
  Ints get_ints(const std::string& name, const Ints& fallback = {}) const;
  std::string get_choice(const std::string& name, const std::vector<std::string>& supported) const;

  // Constant inputs.
  Ints ints(const Proxy& x);
  int64_t int_item(size_t i) { return ints(reshape(input(i), {1}))[0]; }
  double item(const Proxy& x);
  // From the attribute "axes" of older opsets, or else from this input. They may be negative.
  Ints named_axes(size_t i) { return has(i) ? ints(input(i)) : get_ints("axes"); }

  // Shapes in a file with a fixed batch size refer to that size, while tensors have the grain's.
  Shape shape_in_file(const Proxy& x) const;
  Shape shape_in_grain(Shape shape, const Proxy& like) const;

  bool training() const { return net != nullptr && net->training(); }

  Net* net = nullptr;  // without one, the graph is as for prediction
  int64_t rows = 1;
  int64_t fixed_rows = 0;               // the file's, if it fixes them
  std::set<std::string> statistics;     // running means that training moves
  std::set<std::string> fixed_in_file;  // tensors that the file freezes, as opposed to --freeze
  std::set<std::string> needed;
  std::map<std::string, Proxy> tensors;
  const OnnxNode* skipped = nullptr;  // a final softmax or sigmoid, which the loss applies itself

  // What a loss node without a reduction gave.
  struct Losses {
    Proxy values;
    Proxy counts;  // 0 at the ignore_index, and 1 elsewhere
    bool has_class_weights = false;
  };
  std::vector<Losses> losses;

  const OnnxNode* node = nullptr;
  std::vector<Proxy> more_outputs;  // those after the first
};

struct Converter {
  int gradient_inputs = 0;  // how many inputs, from the first on, get a gradient
  Proxy (*convert)(NodeContext&) = nullptr;
};
inline constexpr int all_inputs = 1 << 30;

// By ONNX op. Each *_ops.cpp file contributes one of the lists below.
using Converters = std::map<std::string, Converter>;
const Converters& converters();
Converters elementwise_converters();
Converters reduction_converters();
Converters shape_converters();
Converters indexing_converters();
Converters conv_converters();
Converters matmul_converters();
Converters layer_converters();
Proxy resize(NodeContext& ctx);
Proxy attention(NodeContext& ctx);

// ---- Shared by converters

bool stops_gradient(const OnnxNode& node);
// Sorted and checked.
Axes axes_of(const Proxy& x, const Ints& named);
// {C} as {C, 1, ...}, to broadcast along the channels of x.
Proxy per_channel(NodeContext& ctx, const Proxy& values, const Proxy& x);
// Over the axes from `first_axis` on.
Proxy layer_norm(NodeContext& ctx, const Proxy& x, int first_axis, double epsilon,
                 const Proxy& weight, const Proxy& bias);
Proxy softmax(NodeContext& ctx, const Proxy& x, int axis, bool logarithm);
// As torch.gather.
Proxy take_elements(NodeContext& ctx, const Proxy& x, int axis, const Proxy& indices);
// A bias this low masks a key.
inline constexpr double masked_score = -1e9;
// The mask of a Dropout node in training.
DropoutMask dropout_mask(NodeContext& ctx, const OnnxNode& node);
// q {N, heads, T, D}, and k and v {N, heads / group, S, D}. `dropout` is for the weights. Nothing
// if the fused kernel cannot do it.
std::optional<Proxy> fused_attention(NodeContext& ctx, const Proxy& q, const Proxy& k,
                                     const Proxy& v, double scale, const Proxy& bias,
                                     const DropoutMask& dropout = {});

// The same result from a faster kernel, if the node ends a known formula (fusion_patterns.cpp).
std::optional<Proxy> fuse_pattern(NodeContext& ctx, const Proxy& result);

// ---- The whole graph (convert_graph.cpp)

// These values, and all that they depend on.
std::set<std::string> needed_for(const OnnxGraph& graph, const std::vector<std::string>& outputs);

// Refuses an unsupported opset, or lists all unsupported ops that `outputs` need.
void require_support(const OnnxGraph& graph, const std::vector<std::string>& outputs,
                     const std::string& origin);

// Converts what `outputs` need. `ctx.tensors` holds the inputs; `initializer` gives the rest.
std::vector<Proxy> convert(NodeContext& ctx, const OnnxGraph& graph, const std::string& origin,
                           const std::vector<std::string>& outputs,
                           const std::function<Proxy(const std::string&)>& initializer);

Proxy constant_of(const OnnxFile& file, const std::string& name);

// "block.fc1" for "block.fc1.weight".
std::string module_of(const std::string& tensor);

}  // namespace lockstep::importing
