#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "import/onnx/terms.hpp"

namespace lockstep {
class Net;
}

namespace lockstep::importing {

// What the translation of one node sees. Everything that it reads from the file is checked.
class Call : public Algebra {
 public:
  using Algebra::Algebra;

  static bool has(const OnnxNode& of, size_t i) {
    return i < of.inputs.size() && !of.inputs[i].empty();
  }
  bool has(size_t i) const { return has(*node, i); }
  const Term& input(size_t i) const { return input_of(*node, i); }
  const Term& input_of(const OnnxNode& other, size_t i) const;
  Term input_or(size_t i, double fallback) const { return has(i) ? input(i) : number(fallback); }
  std::vector<Term> inputs() const;
  bool wants(size_t output) const;

  // Attributes. Whole numbers are cut off at 2^31, so that products of two cannot overflow.
  bool has_attribute(const std::string& name) const { return node->attributes.contains(name); }
  double real(const std::string& name, double fallback) const;
  int64_t whole(const std::string& name, int64_t fallback) const;
  Numbers list(const std::string& name, const Numbers& fallback = {}) const;
  std::string choice(const std::string& name, const std::vector<std::string>& supported) const;

  // Constant inputs.
  Numbers numbers(const Term& x);
  double scalar(const Term& x);
  // From the attribute "axes" of older opsets, or else from this input; as they are named.
  Numbers named_axes(size_t i);

  // A file with a fixed batch size sees that size, where its values really have the grain's.
  Shape shape_in_file(const Term& x) const;
  Shape shape_in_grain(Shape shape, const Term& like) const;

  bool training() const;

  Net* net = nullptr;  // without one, the graph is as for prediction
  int64_t rows = 1;
  int64_t fixed_rows = 0;               // the file's, if it fixes them
  std::set<std::string> statistics;     // running means that training moves
  std::set<std::string> fixed_in_file;  // tensors that the file itself keeps from training
  std::set<std::string> needed;
  std::map<std::string, Term> terms;

  const OnnxNode* node = nullptr;
  std::vector<Term> more_outputs;  // those after the first
};

struct Rule {
  // The gradient flows into so many inputs, counted from the first.
  int gradient_inputs = 0;
  Term (*translate)(Call&) = nullptr;
};
inline constexpr int all_inputs = 1 << 30;

struct Rules {
  std::map<std::string, Rule> by_op;

  void add(const char* op, int gradient_inputs, Term (*translate)(Call&));
};

// Each file adds its own.
const Rules& rules();
void add_arithmetic_rules(Rules& rules);
void add_reduction_rules(Rules& rules);
void add_shape_rules(Rules& rules);
void add_indexing_rules(Rules& rules);
void add_window_rules(Rules& rules);
void add_resize_rules(Rules& rules);
void add_product_rules(Rules& rules);
void add_attention_rules(Rules& rules);
void add_layer_rules(Rules& rules);

// ---- What rules share

bool stops_gradient(const OnnxNode& node);
// 0, 1, ...
Term counting(Call& call, int64_t count);
// Sorted and checked.
Axes axes_of(const Term& x, const Numbers& named);
// {C} as {C, 1, ...}, to broadcast along the channels of x.
Term per_channel(Call& call, const Term& values, const Term& x);
// Over the axes from `first_axis` on.
Term layer_norm(Call& call, const Term& x, int first_axis, double epsilon, const Term& weight,
                const Term& bias);
Term softmax(Call& call, const Term& x, int axis, bool logarithm);
// The element of x at each place, along one axis.
Term take_elements(Call& call, const Term& x, int axis, const Term& places);
// A bias this low takes a key out of the softmax.
inline constexpr double hidden_score = -1e9;
// q {N, heads, T, D}, and k and v {N, heads, S, D}. Nothing if the fused kernel cannot do it.
std::optional<Term> fused_attention(Call& call, const Term& q, const Term& k, const Term& v,
                                    double scale, const Term& bias);

// The same result from a faster kernel, if the node ends a known formula (onnx_patterns.cpp).
std::optional<Term> recognised(Call& call, const Term& result);

// ---- The whole graph (onnx_translate.cpp)

// These values, and all that they are made from.
std::set<std::string> needed_for(const OnnxGraph& graph, const std::vector<std::string>& outputs);

// Refuses an opset or needed ops that we lack, with all of them.
void require_support(const OnnxGraph& graph, const std::vector<std::string>& outputs,
                     const std::string& origin);

// Translates what `outputs` need. `call.terms` holds the inputs; `initializer` gives the rest.
std::vector<Term> translate(Call& call, const OnnxGraph& graph, const std::string& origin,
                            const std::vector<std::string>& outputs,
                            const std::function<Term(const std::string&)>& initializer);

Term constant_of(const OnnxFile& file, const std::string& name);

// Removes the nodes that neither these values nor the sums need, as those of recognised formulas.
void drop_idle_nodes(Graph& graph, const std::vector<ValueId>& results);

// "block.fc1" for "block.fc1.weight".
std::string module_of(const std::string& tensor);

}  // namespace lockstep::importing
