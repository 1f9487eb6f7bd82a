// Reads the structure of an ONNX file. onnx_tensors.cpp reads and writes its values.

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <climits>

#include "formats/onnx_content.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep {
namespace {

namespace protobuf = google::protobuf;
using Wire = protobuf::internal::WireFormatLite;

constexpr int64_t max_onnx_fields = int64_t{1} << 23;
constexpr int max_onnx_depth = 32;

// Two bytes of a file can make protobuf allocate hundreds, so the fields are counted first.
class FieldCounter {
 public:
  FieldCounter(std::string_view bytes, const std::string& origin)
      : input_(reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int>(bytes.size())),
        origin_(origin) {}

  // Returns whether the message is well formed.
  bool count(const protobuf::Descriptor& message, int depth) {
    if (depth > max_onnx_depth) {
      refuse("{} nests more than {} levels deep", origin_, max_onnx_depth);
    }
    while (const uint32_t tag = input_.ReadTag()) {
      add(1);
      const auto* field = message.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
      const Wire::WireType type = Wire::GetTagWireType(tag);
      const bool is_valid =
          field != nullptr && type == Wire::WIRETYPE_LENGTH_DELIMITED
              ? count_inside(*field, depth)
              : type != Wire::WIRETYPE_START_GROUP && Wire::SkipField(&input_, tag);
      if (!is_valid) {
        return false;
      }
    }
    return input_.ConsumedEntireMessage();
  }

 private:
  bool count_inside(const protobuf::FieldDescriptor& field, int depth) {
    int length = 0;
    if (!input_.ReadVarintSizeAsInt(&length)) {
      return false;
    }
    if (field.message_type() == nullptr) {
      const bool widens = field.cpp_type() != protobuf::FieldDescriptor::CPPTYPE_STRING &&
                          field.cpp_type() != protobuf::FieldDescriptor::CPPTYPE_FLOAT;
      add(widens ? length / 16 : 0);
      return input_.Skip(length);
    }
    const auto limit = input_.PushLimit(length);
    const bool is_valid = count(*field.message_type(), depth + 1);
    input_.PopLimit(limit);
    return is_valid;
  }

  void add(int64_t fields) {
    fields_ += fields;
    if (fields_ > max_onnx_fields) {
      refuse("{} has more than {} fields, which is the limit", origin_,
             count_text(max_onnx_fields));
    }
  }

  protobuf::io::CodedInputStream input_;
  const std::string& origin_;
  int64_t fields_ = 0;
};

void require_protobuf_size(int64_t bytes, const std::string& origin) {
  if (bytes >= INT_MAX) {
    refuse("{} has {}, but an ONNX file holds less than 2 GiB; export it with external weights",
           origin, bytes_text(bytes));
  }
}

std::shared_ptr<OnnxContent> parsed_content(std::string_view bytes, const std::string& origin) {
  require_protobuf_size(std::ssize(bytes), origin);
  if (bytes.starts_with("PK\x03\x04")) {
    refuse("{} is a zip archive, as torch.save writes, and no ONNX model; see docs/onnx.md",
           origin);
  }
  if (is_git_lfs_pointer(bytes)) {
    refuse("{} is only a Git LFS pointer; fetch the model with git lfs pull", origin);
  }
#if GOOGLE_PROTOBUF_VERSION < 4022000
  // It would print a line of its own for each damaged name. Later versions lack this call.
  [[maybe_unused]] static const auto old_handler = protobuf::SetLogHandler(nullptr);
#endif
  auto content = std::make_shared<OnnxContent>();
  content->origin = origin;
  if (!FieldCounter(bytes, origin).count(*onnx::ModelProto::descriptor(), 0) ||
      !content->model.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      content->model.graph().output().empty() || content->model.opset_import().empty()) {
    refuse("{} is no ONNX model, or is damaged or cut short; export or copy it again", origin);
  }
  return content;
}

// Since ONNX 1.16 nodes and graphs have metadata, which older libraries keep as unknown fields.
template <class Message>
std::map<std::string, std::string> metadata_of(const Message& message, int number) {
  std::map<std::string, std::string> metadata;
  if constexpr (requires { message.metadata_props(); }) {
    for (const auto& entry : message.metadata_props()) {
      metadata[entry.key()] = entry.value();
    }
  }
  for (int i = 0; i < message.unknown_fields().field_count(); ++i) {
    const protobuf::UnknownField& field = message.unknown_fields().field(i);
    onnx::StringStringEntryProto entry;
    if (field.number() == number && field.type() == protobuf::UnknownField::TYPE_LENGTH_DELIMITED &&
        entry.ParseFromString(std::string(field.length_delimited()))) {
      metadata[entry.key()] = entry.value();
    }
  }
  return metadata;
}

bool is_standard_domain(const std::string& domain) {
  return domain.empty() || domain == "ai.onnx";
}

OnnxValue declared_value(const onnx::ValueInfoProto& info) {
  OnnxValue value = {info.name(), info.type().tensor_type().elem_type()};
  for (const auto& extent : info.type().tensor_type().shape().dim()) {
    value.shape.push_back(extent.has_dim_value() ? std::max<int64_t>(extent.dim_value(), -1) : -1);
  }
  return value;
}

OnnxAttribute read_attribute(const OnnxContent& content, const onnx::AttributeProto& attribute) {
  const auto list = [](DType dtype, const auto& numbers) {
    return OnnxAttribute{{dtype, {numbers.size()}, {numbers.begin(), numbers.end()}}};
  };
  switch (attribute.type()) {
    case onnx::AttributeProto::FLOAT:
      return {{DType::f32, {}, {attribute.f()}}};
    case onnx::AttributeProto::INT:
      return {{DType::i64, {}, {static_cast<double>(attribute.i())}}};
    case onnx::AttributeProto::FLOATS:
      return list(DType::f32, attribute.floats());
    case onnx::AttributeProto::INTS:
      return list(DType::i64, attribute.ints());
    case onnx::AttributeProto::TENSOR:
      return {onnx_dtype(attribute.t().data_type()) ? onnx_array(content, attribute.t())
                                                    : OnnxArray()};
    default:
      return {.text = attribute.s()};
  }
}

OnnxNode read_node(const OnnxContent& content, const onnx::NodeProto& proto) {
  constexpr int metadata_field = 9;
  OnnxNode node = {proto.name().empty() && !proto.output().empty() ? proto.output(0) : proto.name(),
                   is_standard_domain(proto.domain()) ? proto.op_type()
                                                      : proto.domain() + "::" + proto.op_type(),
                   {proto.input().begin(), proto.input().end()},
                   {proto.output().begin(), proto.output().end()}};
  node.name = valid_utf8(node.name);
  for (const onnx::AttributeProto& attribute : proto.attribute()) {
    node.attributes[attribute.name()] = read_attribute(content, attribute);
  }
  node.source = valid_utf8(metadata_of(proto, metadata_field)["namespace"]);
  return node;
}

void check_onnx_names(const OnnxGraph& graph, const std::string& origin) {
  std::set<std::string_view> defined;
  const auto define = [&](const std::string& name) {
    if (name.empty() || name != valid_utf8(name) || name.find('\0') != std::string::npos) {
      refuse("{} is damaged: the name of a tensor is empty, or is no text", origin);
    }
    if (!defined.insert(name).second) {
      refuse("{} is damaged: it defines {} twice", origin, name);
    }
  };
  const auto use = [&](const std::string& name) {
    if (!defined.contains(name)) {
      refuse("{} is damaged: it uses '{}' before anything defines it", origin, valid_utf8(name));
    }
  };
  for (const auto& [name, initializer] : graph.initializers) {
    define(name);
  }
  for (const OnnxValue& input : graph.inputs) {
    define(input.name);
  }
  for (const OnnxNode& node : graph.nodes) {
    for (const std::string& name : node.inputs) {
      name.empty() ? void() : use(name);
    }
    for (const std::string& name : node.outputs) {
      name.empty() ? void() : define(name);
    }
  }
  for (const OnnxValue& output : graph.outputs) {
    use(output.name);
  }
}

// For inference, PyTorch's TorchScript exporter merges parameters that merely have equal values, as
// all fresh norm layers do. It leaves an Identity node under each lost name, which undoes that.
void unmerge_parameters(OnnxContent& content) {
  onnx::GraphProto& graph = *content.model.mutable_graph();
  int64_t bytes_left = onnx_max_constant_elements * 64;
  const auto restores_copy = [&](const onnx::NodeProto& node) {
    if (node.op_type() != "Identity" || node.input_size() != 1 || node.output_size() != 1 ||
        !node.name().starts_with("Identity_") || !content.initializers.contains(node.input(0))) {
      return false;
    }
    const onnx::TensorProto& merged = *content.initializers.at(node.input(0));
    bytes_left -= static_cast<int64_t>(merged.ByteSizeLong());
    if (bytes_left < 0) {
      refuse("{} merges more than 1 GiB of equal weights; export it for training", content.origin);
    }
    onnx::TensorProto& copy = *graph.add_initializer();
    copy = merged;
    copy.set_name(node.output(0));
    content.initializers[copy.name()] = &copy;
    return true;
  };
  auto& nodes = *graph.mutable_node();
  nodes.erase(std::remove_if(nodes.begin(), nodes.end(), restores_copy), nodes.end());
}

}  // namespace

OnnxFile OnnxFile::read(const std::string& path) {
  const InputFile file(path);
  require_protobuf_size(file.size(), path);
  const std::shared_ptr<OnnxContent> content = parsed_content(file.text(0, file.size()), path);
  content->is_on_disk = true;
  return OnnxFile(content);
}

OnnxFile OnnxFile::parse(std::string_view bytes, const std::string& origin) {
  return OnnxFile(parsed_content(bytes, origin));
}

OnnxFile::OnnxFile(std::shared_ptr<OnnxContent> content) {
  constexpr int graph_metadata_field = 16;
  remove_onnx_stored_steps(*content->model.mutable_graph());
  const onnx::GraphProto& proto = content->model.graph();
  for (const auto& opset : content->model.opset_import()) {
    graph_.opset = is_standard_domain(opset.domain()) ? opset.version() : graph_.opset;
  }
  graph_.producer = content->model.producer_name();
  graph_.metadata = metadata_of(proto, graph_metadata_field);
  graph_.metadata.merge(metadata_of(content->model, 0));

  for (const onnx::TensorProto& tensor : proto.initializer()) {
    if (!content->initializers.emplace(tensor.name(), &tensor).second) {
      refuse("{} is damaged: it defines {} twice", content->origin, valid_utf8(tensor.name()));
    }
  }
  if (graph_.producer == "pytorch") {
    unmerge_parameters(*content);
  }
  for (const auto& [name, tensor] : content->initializers) {
    graph_.initializers[name] = {name, tensor->data_type(), onnx_shape(*content, *tensor),
                                 onnx_has_values(*tensor)};
  }
  for (const onnx::ValueInfoProto& input : proto.input()) {
    if (!graph_.initializers.contains(input.name())) {
      graph_.inputs.push_back(declared_value(input));
    }
  }
  for (const onnx::ValueInfoProto& output : proto.output()) {
    graph_.outputs.push_back(declared_value(output));
  }
  for (const onnx::NodeProto& node : proto.node()) {
    graph_.nodes.push_back(read_node(*content, node));
  }
  check_onnx_names(graph_, content->origin);
  content_ = std::move(content);
}

}  // namespace lockstep
