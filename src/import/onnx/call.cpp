#include "import/onnx/call.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep::importing {
namespace {

Numbers cut_off(const std::vector<double>& values) {
  Numbers numbers(values.size());
  std::ranges::transform(values, numbers.begin(), [](double value) {
    return static_cast<int64_t>(std::fmin(std::fmax(value, -0x1p31), 0x1p31));
  });
  return numbers;
}

}  // namespace

const Term& Call::input_of(const OnnxNode& other, size_t i) const {
  if (!has(other, i)) {
    refuse("it lacks input {}", i + 1);
  }
  const Term& x = terms.at(other.inputs[i]);
  if (!x.given()) {
    refuse("its input {} is a sequence, which only SequenceAt takes", i + 1);
  }
  return x;
}

std::vector<Term> Call::inputs() const {
  std::vector<Term> all = {input(0)};
  for (size_t i = 1; i < node->inputs.size(); ++i) {
    all.push_back(input(i));
  }
  return all;
}

bool Call::wants(size_t output) const {
  return output < node->outputs.size() && needed.contains(node->outputs[output]);
}

double Call::real(const std::string& name, double fallback) const {
  if (!has_attribute(name)) {
    return fallback;
  }
  const std::vector<double>& given = node->attributes.at(name).array.values;
  if (given.size() != 1) {
    refuse("its attribute {} should be one number", name);
  }
  return given[0];
}

int64_t Call::whole(const std::string& name, int64_t fallback) const {
  return cut_off({real(name, static_cast<double>(fallback))})[0];
}

Numbers Call::list(const std::string& name, const Numbers& fallback) const {
  return has_attribute(name) ? cut_off(node->attributes.at(name).array.values) : fallback;
}

// The first is the default.
std::string Call::choice(const std::string& name, const std::vector<std::string>& supported) const {
  std::string text = has_attribute(name) ? node->attributes.at(name).text : supported[0];
  if (std::ranges::count(supported, text) == 0) {
    refuse("its {} '{}' is not supported, only {}", name, valid_utf8(text), join(supported, ", "));
  }
  return text;
}

Numbers Call::numbers(const Term& x) {
  return cut_off(values(x));
}

double Call::scalar(const Term& x) {
  if (x.size() != 1) {
    refuse("it needs one number where it has {}", shape_text(x.shape));
  }
  return values(x)[0];
}

Numbers Call::named_axes(size_t i) {
  return has(i) ? numbers(input(i)) : list("axes");
}

Shape Call::shape_in_file(const Term& x) const {
  Shape shape = x.shape;
  if (fixed_rows > 0 && x.lineage.samples) {
    shape[0] = shape[0] / rows * fixed_rows;
    check_shape(shape);
  }
  return shape;
}

Shape Call::shape_in_grain(Shape shape, const Term& like) const {
  if (fixed_rows > 0 && like.lineage.samples && !shape.empty() && shape[0] % fixed_rows == 0) {
    shape[0] = shape[0] / fixed_rows * rows;
  }
  return shape;
}

bool Call::training() const {
  return net != nullptr && net->training();
}

void Rules::add(const char* op, int gradient_inputs, Term (*translate)(Call&)) {
  by_op[op] = {gradient_inputs, translate};
}

const Rules& rules() {
  static const Rules all = [] {
    Rules table;
    for (const auto add : {add_arithmetic_rules, add_reduction_rules, add_shape_rules,
                           add_indexing_rules, add_window_rules, add_resize_rules,
                           add_product_rules, add_attention_rules, add_layer_rules}) {
      add(table);
    }
    return table;
  }();
  return all;
}

Axes axes_of(const Term& x, const Numbers& named) {
  Axes axes(named.size());
  std::ranges::transform(named, axes.begin(), [&](int64_t axis) { return x.axis(axis); });
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) {
    refuse("it names an axis twice");
  }
  return axes;
}

Term per_channel(Call& call, const Term& values, const Term& x) {
  const int64_t channels = x.extent(1);
  Shape column(x.rank() - 1, 1);
  column[0] = channels;
  return values.rank() == 0 ? values : call.reshape(values, column);
}

std::string module_of(const std::string& tensor) {
  const size_t dot = tensor.rfind('.');
  return dot == 0 ? tensor : tensor.substr(0, dot);
}

}  // namespace lockstep::importing
