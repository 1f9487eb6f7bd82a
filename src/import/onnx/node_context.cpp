#include "import/onnx/node_context.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::importing {
namespace {

Ints clamped_ints(const std::vector<double>& values) {
  Ints numbers(values.size());
  std::ranges::transform(values, numbers.begin(), [](double value) {
    return static_cast<int64_t>(value > -0x1p31 ? std::min(value, 0x1p31) : -0x1p31);
  });
  return numbers;
}

}  // namespace

const Proxy& NodeContext::input_of(const OnnxNode& other, size_t i) const {
  if (!has(other, i)) {
    refuse("it lacks input {}", i + 1);
  }
  const Proxy& x = tensors.at(other.inputs[i]);
  if (!x.defined()) {
    refuse("its input {} is a sequence, which only SequenceAt takes", i + 1);
  }
  return x;
}

std::vector<Proxy> NodeContext::inputs() const {
  std::vector<Proxy> all = {input(0)};
  for (size_t i = 1; i < node->inputs.size(); ++i) {
    all.push_back(input(i));
  }
  return all;
}

bool NodeContext::wants(size_t output) const {
  return output < node->outputs.size() && needed.contains(node->outputs[output]);
}

double NodeContext::get_float(const std::string& name, double fallback) const {
  if (!has_attribute(name)) {
    return fallback;
  }
  const std::vector<double>& given = node->attributes.at(name).array.values;
  if (given.size() != 1) {
    refuse("its attribute {} should be one number", name);
  }
  return given[0];
}

int64_t NodeContext::get_int(const std::string& name, int64_t fallback) const {
  return clamped_ints({get_float(name, static_cast<double>(fallback))})[0];
}

Ints NodeContext::get_ints(const std::string& name, const Ints& fallback) const {
  return has_attribute(name) ? clamped_ints(node->attributes.at(name).array.values) : fallback;
}

// The first is the default.
std::string NodeContext::get_choice(const std::string& name,
                                    const std::vector<std::string>& supported) const {
  std::string text = has_attribute(name) ? node->attributes.at(name).text : supported[0];
  if (std::ranges::count(supported, text) == 0) {
    refuse("its {} '{}' is not supported, only {}", name, valid_utf8(text), join(supported, ", "));
  }
  return text;
}

Ints NodeContext::ints(const Proxy& x) {
  return clamped_ints(values(x));
}

double NodeContext::item(const Proxy& x) {
  if (x.size() != 1) {
    refuse("it needs one number where it has {}", shape_text(x.shape));
  }
  return values(x)[0];
}

Shape NodeContext::shape_in_file(const Proxy& x) const {
  Shape shape = x.shape;
  if (fixed_rows > 0 && x.depends_on.samples) {
    shape[0] = shape[0] / rows * fixed_rows;
    check_shape(shape);
  }
  return shape;
}

Shape NodeContext::shape_in_grain(Shape shape, const Proxy& like) const {
  if (fixed_rows > 0 && like.depends_on.samples && !shape.empty() && shape[0] % fixed_rows == 0) {
    shape[0] = shape[0] / fixed_rows * rows;
  }
  return shape;
}

const Converters& converters() {
  static const Converters all = [] {
    Converters table = {{"Resize", {1, resize}}, {"Attention", {4, attention}}};
    for (const auto list :
         {elementwise_converters, reduction_converters, shape_converters, indexing_converters,
          conv_converters, matmul_converters, layer_converters}) {
      table.merge(list());
    }
    return table;
  }();
  return all;
}

Axes axes_of(const Proxy& x, const Ints& named) {
  Axes axes = x.axes(named);
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) {
    refuse("it names an axis twice");
  }
  return axes;
}

Proxy per_channel(NodeContext& ctx, const Proxy& values, const Proxy& x) {
  const int64_t channels = x.extent(1);
  return values.rank() == 0 ? values
                            : ctx.reshape(values, with_extent(Shape(x.rank() - 1, 1), 0, channels));
}

std::string module_of(const std::string& tensor) {
  const size_t dot = tensor.rfind('.');
  return dot == 0 ? tensor : tensor.substr(0, dot);
}

}  // namespace lockstep::importing
