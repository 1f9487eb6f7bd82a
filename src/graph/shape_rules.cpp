#include "graph/shape_rules.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

using Values = std::vector<Value>;

// Gives the outputs of each op from the shapes of its inputs.
struct ShapeRules {
  std::vector<Shape> in;
  std::vector<DType> types;
  std::string node;

  void require(bool holds, const char* need) const {
    if (!holds) {
      std::vector<std::string> shapes(in.size());
      std::transform(in.begin(), in.end(), shapes.begin(), shape_text);
      refuse("{} needs {}, but got {}", node, need, join(shapes, " and "));
    }
  }

  Shape slid(const Window& window, int64_t channels) const {
    require(in[0].size() == 4, "feature maps (samples x channels x height x width)");
    Shape shape = {in[0][0], channels, window.rows.outputs(in[0][2]),
                   window.columns.outputs(in[0][3])};
    require(shape[2] > 0 && shape[3] > 0, "feature maps as large as its window");
    return shape;
  }

  Values operator()(const MatMul& op) const {
    require(in[0].size() >= 2 && in[0].size() == in[1].size() &&
                std::equal(in[0].begin(), in[0].end() - 2, in[1].begin()),
            "two matrices, or equal stacks of them");
    const size_t first = in[0].size() - 2;
    const int a_inner = op.transpose_a ? 0 : 1;
    const int b_inner = op.transpose_b ? 1 : 0;
    require(in[0][first + a_inner] == in[1][first + b_inner], "equal inner sizes");
    Shape shape = in[0];
    shape[first] = in[0][first + 1 - a_inner];
    shape[first + 1] = in[1][first + 1 - b_inner];
    return {{shape}};
  }

  Values operator()(const Conv& op) const {
    const Shape& weights = in[1];
    require(weights.size() == 4 && weights[2] == op.window.rows.size &&
                weights[3] == op.window.columns.size,
            "weights of its window's size");
    const Shape shape = slid(op.window, weights[0]);
    require(in[0][1] == weights[1] * op.groups && weights[0] % op.groups == 0,
            "as many channels as its weights have");
    return {{shape}};
  }

  Values operator()(const ConvInputGrad& op) const {
    const Values forward = ShapeRules{{op.input, in[1]}, types, node}(op.conv);
    require(forward[0].shape == in[0], "a result that its convolution takes back to its input");
    return {{op.input}};
  }

  Values operator()(const ConvWeightGrad& op) const {
    const Window& window = op.conv.window;
    return {{{in[1][1], in[0][1] / op.conv.groups, window.rows.size, window.columns.size}}};
  }

  Values operator()(const MaxPool& op) const {
    for (const WindowDim& slide : {op.window.rows, op.window.columns}) {
      require(2 * slide.padding <= slide.size && (slide.dilation == 1 || slide.padding == 0),
              "a window that never lies wholly in the padding");
    }
    const Shape shape = slid(op.window, in[0].size() > 1 ? in[0][1] : 0);
    return {{shape}, {shape, DType::i32}};
  }

  Values operator()(const MaxPoolGrad& op) const { return {{op.input}}; }

  Values operator()(const BatchNorm& /*op*/) const {
    require(in[0].size() == 2 || in[0].size() == 4, "a matrix or feature maps");
    const Shape channels = {in[0][1]};
    require(in[1] == channels && in[2] == channels, "one gain and one bias for each channel");
    return {{in[0]}, {channels}, {channels}};
  }

  Values operator()(const BatchNormGrad& /*op*/) const { return {{in[1]}, {in[2]}, {in[3]}}; }

  Values operator()(const LayerNorm& /*op*/) const {
    require(!in[0].empty() && in[1] == Shape{in[0].back()} && in[2] == in[1],
            "one gain and one bias for each place of the last axis");
    const Shape rows = {element_count(in[0]) / in[0].back()};
    return {{in[0]}, {rows}, {rows}};
  }

  Values operator()(const LayerNormGrad& /*op*/) const { return {{in[1]}, {in[2]}, {in[2]}}; }

  Values operator()(const Softmax& /*op*/) const {
    require(!in[0].empty(), "at least one axis");
    return {{in[0]}};
  }

  Values operator()(const SoftmaxGrad& /*op*/) const { return {{in[0]}}; }

  Values operator()(const Attention& op) const {
    const int64_t parts = op.packed ? 3 : 1;
    require(in[0].size() == 3 && op.heads > 0 && in[0][2] % (parts * op.heads) == 0,
            "sequences whose width its heads divide");
    const Shape queries = {in[0][0], in[0][1], in[0][2] / parts};
    const Shape& keys = op.packed ? queries : in[1];
    require(keys.size() == 3 && keys[0] == queries[0] && keys[2] == queries[2] &&
                (op.packed || in[2] == keys) && (!op.causal || keys[1] >= queries[1]),
            "keys and values that fit its queries");
    const Shape scores = {queries[0], op.heads, queries[1], keys[1]};
    require(std::ssize(in) == op.sources() || std::ranges::equal(in.back(), scores,
                                                                 [](int64_t own, int64_t full) {
                                                                   return own == 1 || own == full;
                                                                 }),
            "a bias that broadcasts to its scores");
    return {{queries}, {{queries[0], op.heads, queries[1], 2}}};
  }

  Values operator()(const AttentionGrad& op) const {
    return op.attention.packed ? Values{{in[3]}} : Values{{in[3]}, {in[4]}, {in[5]}};
  }

  Values operator()(const NearestCode& op) const {
    require(in[0].size() == 2 && in[1].size() == 2 && in[0][1] == in[1][1],
            "rows as long as its codes");
    require(!op.skips_own || in[1][0] > 1, "at least two codes");
    return {{{in[0][0], 2}}, {{in[0][0]}, DType::i32}, {{in[1][0]}}};
  }

  Values operator()(const NearestCodeGrad& /*op*/) const { return {{in[1]}, {in[2]}}; }

  Values operator()(const CrossEntropy& /*op*/) const {
    require(in[0].size() == 2 && in[1] == Shape{in[0][0]}, "a row of logits for each label");
    require(types[1] == DType::i32, "whole numbers as labels");
    return {{in[1]}, {in[1]}, {in[1]}, {in[1]}, {{in[0][0], 2}}};
  }

  Values operator()(const CrossEntropyGrad& /*op*/) const { return {{in[1]}}; }

  Values operator()(const Elementwise& op) const {
    const int arity = visit_function(op, [](auto function) { return function.arity; });
    require(std::ssize(in) == arity, "as many inputs as its function takes");
    require(std::ranges::count(types, DType::f32) == arity, "floats");
    Shape shape = op.shape;
    for (const Shape& input : in) {
      shape.insert(shape.begin(), input.size() - std::min(input.size(), shape.size()), 1);
      for (size_t back = 1; back <= input.size(); ++back) {
        int64_t& extent = shape[shape.size() - back];
        const int64_t other = input[input.size() - back];
        require(extent == other || extent == 1 || other == 1, "shapes that broadcast");
        extent = std::max(extent, other);
      }
    }
    return {{shape}};
  }

  Values operator()(const Sum& op) const {
    require(0 <= op.first_axis && op.first_axis < op.end_axis && op.end_axis <= std::ssize(in[0]),
            "axes that its input has");
    Shape shape = in[0];
    std::fill(shape.begin() + op.first_axis, shape.begin() + op.end_axis, 1);
    return {{shape}};
  }

  Values operator()(const Reshape& op) const {
    require(element_count(op.shape) == element_count(in[0]), "as many elements as its new shape");
    return {{op.shape, types[0]}};
  }

  void require_inside(const Strided& copy, const Shape& source) const {
    int64_t lowest = copy.offset;
    int64_t highest = copy.offset;
    for (size_t axis = 0; axis < copy.shape.size(); ++axis) {
      const int64_t reach = (copy.shape[axis] - 1) * copy.strides.at(axis);
      (reach < 0 ? lowest : highest) += reach;
    }
    require(lowest >= 0 && highest < element_count(source), "places that its input has");
  }

  Values operator()(const Strided& op) const {
    require_inside(op, in[0]);
    return {{op.shape, types[0]}};
  }

  Values operator()(const StridedGrad& op) const {
    require(in[0] == op.copy.shape, "the shape of its copy");
    require_inside(op.copy, op.input);
    return {{op.input, types[0]}};
  }

  Values operator()(const Concat& op) const {
    require(0 <= op.axis && op.axis < std::ssize(in[0]), "an axis that its inputs have");
    Shape shape = in[0];
    shape[op.axis] = 0;
    for (size_t i = 0; i < in.size(); ++i) {
      require(in[i].size() == shape.size() && types[i] == types[0], "inputs of one rank and type");
      Shape like_first = in[i];
      like_first[op.axis] = in[0][op.axis];
      require(like_first == in[0], "inputs that differ along one axis only");
      shape[op.axis] += in[i][op.axis];
    }
    return {{shape, types[0]}};
  }

  Values operator()(const Gather& /*op*/) const {
    require(!in[0].empty() && types[0] == DType::f32 && types[1] == DType::i32,
            "a table of floats, and whole numbers as indices");
    Shape shape = in[1];
    shape.insert(shape.end(), in[0].begin() + 1, in[0].end());
    return {{shape}};
  }

  Values operator()(const Convert& op) const {
    require(op.type != types[0], "an input of the other type");
    return {{in[0], op.type}};
  }

  Values operator()(const GatherGrad& op) const { return {{op.table}}; }
  Values operator()(const Literal& op) const { return {{op.tensor->shape, op.tensor->dtype}}; }
  Values operator()(const Scheduled& /*op*/) const { return {Value{}}; }
  Values operator()(const ActivationStats& /*op*/) const { return {{{4}}}; }
  Values operator()(const Relayout& /*op*/) const { return {{in[0], types[0]}}; }
  Values operator()(const DropoutMask& op) const { return {{op.shape}}; }
  Values operator()(const LossSeed& op) const { return {{op.shape}}; }
  Values operator()(const AddGradient& /*op*/) const { return {}; }
  Values operator()(const AddTotal& /*op*/) const { return {}; }
  Values operator()(const AddMoments& /*op*/) const { return {}; }
};

}  // namespace

std::vector<Value> results_of(const Graph& graph, const Node& node) {
  ShapeRules rules = {{}, {}, fmt::format("{} in layer {}", op_name(node.op), node.layer)};
  for (const ValueId id : node.inputs) {
    rules.in.push_back(graph.values.at(id).shape);
    rules.types.push_back(graph.values[id].type);
  }
  Values results = std::visit(rules, node.op);
  for (const Value& result : results) {
    rules.require(std::ranges::all_of(result.shape, [](int64_t extent) { return extent > 0; }),
                  "to give at least one element");
  }
  return results;
}

}  // namespace lockstep
