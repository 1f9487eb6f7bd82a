// Nodes in front of a graph's inputs: adding them to a file, and taking them out again.

#include <algorithm>

#include "formats/onnx_content.hpp"

namespace lockstep {
namespace {

void rename_uses(onnx::GraphProto& graph, const std::string& from, const std::string& to) {
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    std::replace(node.mutable_input()->begin(), node.mutable_input()->end(), from, to);
  }
}

template <class Messages, class Predicate>
void erase_messages(Messages& messages, const Predicate& predicate) {
  messages.erase(std::remove_if(messages.begin(), messages.end(), predicate), messages.end());
}

// A tensor is called "value". Any other attribute holds integers.
void write_attribute(onnx::AttributeProto& proto, const std::string& name, const OnnxArray& array) {
  proto.set_name(name);
  if (name != "value") {
    proto.set_type(array.shape.empty() ? onnx::AttributeProto::INT : onnx::AttributeProto::INTS);
    for (const double value : array.values) {
      const auto integer = static_cast<int64_t>(value);
      array.shape.empty() ? proto.set_i(integer) : proto.add_ints(integer);
    }
    return;
  }
  proto.set_type(onnx::AttributeProto::TENSOR);
  onnx::TensorProto& tensor = *proto.mutable_t();
  tensor.mutable_dims()->Add(array.shape.begin(), array.shape.end());
  tensor.set_data_type(array.dtype == DType::f32   ? onnx::TensorProto::FLOAT
                       : array.dtype == DType::i64 ? onnx::TensorProto::INT64
                                                   : onnx::TensorProto::BOOL);
  for (const double value : array.values) {
    if (array.dtype == DType::f32) {
      tensor.add_float_data(static_cast<float>(value));
    } else if (array.dtype == DType::i64) {
      tensor.add_int64_data(static_cast<int64_t>(value));
    } else {
      tensor.add_int32_data(static_cast<int32_t>(value));
    }
  }
}

void write_node(onnx::NodeProto& proto, const OnnxNode& node) {
  proto.set_name(node.name);
  proto.set_op_type(node.op);
  proto.mutable_input()->Add(node.inputs.begin(), node.inputs.end());
  proto.mutable_output()->Add(node.outputs.begin(), node.outputs.end());
  for (const auto& [name, attribute] : node.attributes) {
    write_attribute(*proto.add_attribute(), name, attribute.array);
  }
}

// The batch axis keeps its symbol.
void redeclare(onnx::ValueInfoProto& info, const OnnxValue& value) {
  onnx::TypeProto::Tensor& type = *info.mutable_type()->mutable_tensor_type();
  type.set_elem_type(static_cast<int32_t>(value.type_code));
  auto& extents = *type.mutable_shape()->mutable_dim();
  extents.DeleteSubrange(1, extents.size() - 1);
  for (size_t axis = 1; axis < value.shape.size(); ++axis) {
    onnx::TensorShapeProto::Dimension& extent = *extents.Add();
    if (value.shape[axis] >= 0) {
      extent.set_dim_value(value.shape[axis]);
    }
  }
}

void add_preprocessing(onnx::GraphProto& graph, const OnnxPreprocessing& steps) {
  const std::string& name = steps.input.name;
  const auto has_name = [&](const onnx::ValueInfoProto& info) { return info.name() == name; };
  auto& inputs = *graph.mutable_input();
  onnx::ValueInfoProto& input = *std::find_if(inputs.begin(), inputs.end(), has_name);
  if (steps.nodes[0].name.starts_with(onnx_stored_prefix)) {
    erase_messages(*graph.mutable_value_info(), has_name);
    onnx::ValueInfoProto& declared = *graph.add_value_info() = input;
    declared.set_name(onnx_stored_prefix + name);
    redeclare(input, steps.input);
  }
  rename_uses(graph, name, steps.nodes.back().outputs[0]);
  for (const OnnxNode& node : steps.nodes) {
    write_node(*graph.add_node(), node);
  }
  auto& nodes = *graph.mutable_node();
  std::rotate(nodes.pointer_begin(), nodes.pointer_end() - std::ssize(steps.nodes),
              nodes.pointer_end());
}

}  // namespace

void apply_onnx_additions(onnx::ModelProto& model, const OnnxAdditions& additions) {
  for (const OnnxPreprocessing& steps : additions.inputs) {
    add_preprocessing(*model.mutable_graph(), steps);
  }
  erase_messages(*model.mutable_metadata_props(),
                 [&](const auto& entry) { return additions.metadata.contains(entry.key()); });
  for (const auto& [key, value] : additions.metadata) {
    onnx::StringStringEntryProto& entry = *model.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
}

void remove_onnx_stored_steps(onnx::GraphProto& graph) {
  const auto is_marked = [](const auto& x) { return x.name().starts_with(onnx_stored_prefix); };
  std::map<std::string, const onnx::ValueInfoProto*> declared;
  for (const onnx::ValueInfoProto& info : graph.value_info()) {
    if (is_marked(info)) {
      declared[info.name()] = &info;
    }
  }
  if (declared.empty()) {
    return;
  }
  std::map<std::string, std::string> input_names;
  for (onnx::ValueInfoProto& input : *graph.mutable_input()) {
    if (const auto found = declared.find(onnx_stored_prefix + input.name());
        found != declared.end()) {
      *input.mutable_type() = found->second->type();
      input_names[found->first] = input.name();
    }
  }
  erase_messages(*graph.mutable_node(), is_marked);
  erase_messages(*graph.mutable_value_info(), is_marked);
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    for (std::string& name : *node.mutable_input()) {
      name = input_names.contains(name) ? input_names[name] : name;
    }
  }
}

}  // namespace lockstep
