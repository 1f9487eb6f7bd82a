#include "import/aten/file.hpp"

#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "import/proxy.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::aten {
namespace {

using nlohmann::json;

constexpr int64_t file_format = 1;
constexpr int64_t max_grain = 1 << 20;

int64_t integer_in(const json& value, int64_t low, int64_t high) {
  const bool overflows = value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX;
  if (!value.is_number_integer() || overflows || value < low || value > high) {
    refuse("it has {} for an integer from {} to {}", excerpt(value.dump()), low, high);
  }
  return value;
}

const json& list_of(const json& value) {
  if (!value.is_array()) {
    refuse("it has {} for a list", excerpt(value.dump()));
  }
  return value;
}

// Empty if the key is absent.
const json& optional_list(const json& object, const char* key) {
  static const json none = json::array();
  return object.contains(key) ? list_of(object[key]) : none;
}

DType named_dtype(const std::string& name) {
  for (int code = 0; code <= static_cast<int>(DType::f64); ++code) {
    if (dtype_name(static_cast<DType>(code)) == name) {
      return static_cast<DType>(code);
    }
  }
  refuse("it has a value of type {}", excerpt(name));
}

DType computed_as(DType dtype) {
  switch (dtype) {
    case DType::i8:
    case DType::i16:
    case DType::u16:
      return DType::i32;
    case DType::u32:
    case DType::u64:
      return DType::i64;
    default:
      return is_float(dtype) ? DType::f32 : dtype;
  }
}

Shape parse_shape(const json& list) {
  Shape shape;
  for (const json& extent : list_of(list)) {
    shape.push_back(integer_in(extent, 0, INT32_MAX));
  }
  importing::check_shape(shape);
  return shape;
}

Size parse_size(const json& value) {
  constexpr int64_t limit = int64_t{1} << 40;
  if (!value.is_object()) {
    return {0, integer_in(value, INT64_MIN, INT64_MAX)};
  }
  const json& terms = value.at("rows");
  return {integer_in(terms.at(0), -limit, limit), integer_in(terms.at(1), -limit, limit)};
}

class DescriptionParser {
 public:
  Description parse(const json& root) {
    all_.torch_version = valid_utf8(root.at("torch").get<std::string>());
    all_.grain = integer_in(root.at("grain"), 1, max_grain);
    all_.sums_losses = root.value("reduction", "mean") == "sum";
    all_.summed_metrics = optional_list(root, "summed_metrics").get<std::set<std::string>>();
    all_.couples_samples = root.value("couples_samples", "");
    for (const json& field : list_of(root.at("fields"))) {
      all_.fields.push_back(parse_field(field, fields_));
    }
    for (const json& output : optional_list(root, "batch_outputs")) {
      all_.batch_outputs.push_back(parse_field(output, batch_outputs_));
    }
    for (const json& tensor : list_of(root.at("tensors"))) {
      all_.tensors.push_back(parse_tensor(tensor));
    }
    for (const json& graph : list_of(root.at("graphs"))) {
      parse_graph(graph, all_.graphs.emplace_back());
    }
    return std::move(all_);
  }

 private:
  using Indices = std::map<std::string, size_t>;

  static std::string new_name(const json& entry, Indices& indices) {
    std::string name = entry.at("name");
    if (name.empty() || !indices.emplace(name, indices.size()).second) {
      refuse("the name {} is empty, or there twice", excerpt(name));
    }
    return name;
  }

  static size_t index_of(const std::string& name, const Indices& indices) {
    if (!indices.contains(name)) {
      refuse("a graph names {}, which the file does not list", excerpt(name));
    }
    return indices.at(name);
  }

  static FieldEntry parse_field(const json& field, Indices& indices) {
    const std::string name = new_name(field, indices);
    const DType dtype = named_dtype(field.at("dtype"));
    const Shape shape = parse_shape(field.at("shape"));
    return {name, dtype, computed_as(dtype), shape};
  }

  TensorEntry parse_tensor(const json& tensor) {
    constexpr std::string_view roles[] = {"parameter", "frozen", "buffer", "counter", "constant"};
    TensorEntry entry;
    entry.name = new_name(tensor, tensors_);
    const auto* role = std::ranges::find(roles, tensor.at("role").get<std::string>());
    if (role == std::end(roles)) {
      refuse("the tensor {} has an unknown role", excerpt(entry.name));
    }
    entry.role = static_cast<TensorEntry::Role>(role - roles);
    entry.dtype = computed_as(named_dtype(tensor.at("dtype")));
    entry.shape = parse_shape(tensor.at("shape"));
    entry.checksum = static_cast<uint32_t>(integer_in(tensor.at("crc32"), 0, UINT32_MAX));
    entry.aliases = optional_list(tensor, "aliases").get<std::vector<std::string>>();
    return entry;
  }

  Reference parse_reference(const json& value, const AtenGraph& graph) const {
    using Kind = Reference::Kind;
    if (value.contains("field")) {
      const std::string name = value["field"];
      return batch_outputs_.contains(name) ? Reference{Kind::batch_output, batch_outputs_.at(name)}
                                           : Reference{Kind::field, index_of(name, fields_)};
    }
    if (value.contains("tensor")) {
      return {Kind::tensor, index_of(value["tensor"], tensors_)};
    }
    if (value.contains("seed") && graph.mode.ends_with("train")) {
      return {Kind::seed};
    }
    const size_t node = integer_in(value.at("node").at(0), 0, std::ssize(graph.nodes) - 1);
    const auto& results = graph.nodes[node].results;
    const size_t output = integer_in(value.at("node").at(1), 0, std::ssize(results) - 1);
    if (!results[output]) {
      refuse("a graph reads a result that node {} does not have", node);
    }
    return {Kind::node, node, output};
  }

  Argument parse_argument(const json& value, const AtenGraph& graph) const {
    Argument argument;
    if (value.is_array()) {
      auto& list = argument.value.emplace<std::vector<Argument>>();
      for (const json& item : value) {
        list.push_back(parse_argument(item, graph));
      }
    } else if (value.is_boolean()) {
      argument.value = value.get<bool>();
    } else if (value.is_string()) {
      argument.value = value.get<std::string>();
    } else if (value.is_number_float()) {
      argument.value = value.get<double>();
    } else if (value.is_number() || value.contains("rows")) {
      argument.value = parse_size(value);
    } else if (value.contains("float")) {
      const json& word = value["float"];
      argument.value = double{word == "inf" ? INFINITY : word == "-inf" ? -INFINITY : NAN};
    } else if (!value.is_null()) {
      argument.value = parse_reference(value, graph);
    }
    return argument;
  }

  AtenNode parse_node(const json& source, const AtenGraph& graph) const {
    AtenNode node;
    node.op = source.at("op");
    node.module = source.value("module", "");
    for (const json& argument : list_of(source.at("args"))) {
      node.arguments.push_back(parse_argument(argument, graph));
    }
    for (const json& type : list_of(source.at("out"))) {
      std::optional<ResultType>& result = node.results.emplace_back();
      if (!type.is_null()) {
        result.emplace().dtype = computed_as(named_dtype(type.at("dtype")));
        for (const json& extent : list_of(type.at("shape"))) {
          result->shape.push_back(parse_size(extent));
        }
      }
    }
    return node;
  }

  void parse_graph(const json& source, AtenGraph& graph) const {
    graph.mode = source.at("mode");
    graph.min_rows = integer_in(source.at("rows").at(0), 1, max_grain);
    graph.max_rows = integer_in(source.at("rows").at(1), graph.min_rows, max_grain);
    for (const json& node : list_of(source.at("nodes"))) {
      graph.nodes.push_back(parse_node(node, graph));
    }
    const auto read = [&](const char* key, NamedValues& values) {
      std::set<std::string> names;
      for (const json& pair : optional_list(source, key)) {
        const Reference value = parse_reference(pair.at(1), graph);
        if (!names.insert(values.emplace_back(pair.at(0), value).first).second) {
          refuse("a graph's {} have a name twice", key);
        }
      }
    };
    read("loss", graph.loss);
    read("metrics", graph.metrics);
    read("gradients", graph.gradients);
    read("writes", graph.writes);
    read("watched", graph.watched);
    read("outputs", graph.outputs);
    for (const NamedValues* by_tensor : {&graph.gradients, &graph.writes}) {
      for (const auto& [name, value] : *by_tensor) {
        index_of(name, tensors_);
      }
    }
    if (graph.mode != "predict" && graph.loss.size() != 1) {
      refuse("a graph has no loss");
    }
  }

  Description all_;
  Indices fields_;
  Indices batch_outputs_;
  Indices tensors_;
};

}  // namespace

const AtenGraph* Description::find_graph(const std::string& mode, int64_t rows) const {
  const auto found = std::ranges::find_if(graphs, [&](const AtenGraph& graph) {
    return graph.mode == mode && graph.min_rows <= rows && rows <= graph.max_rows;
  });
  return found == graphs.end() ? nullptr : &*found;
}

std::string description_text(const std::map<std::string, std::string>& metadata,
                             const std::string& origin) {
  if (!metadata.contains("lockstep") || !metadata.contains("lockstep_crc32")) {
    refuse("{} holds no graph; write it with lockstep.export(model, batch, path)", origin);
  }
  const std::string& text = metadata.at("lockstep");
  const auto checksum = crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size());
  if (std::to_string(checksum) != metadata.at("lockstep_crc32")) {
    refuse("{} is damaged: its graphs do not match their checksum; copy or export it again",
           origin);
  }
  return text;
}

Description parse_description(const std::string& text, const std::string& origin) {
  const auto limit_depth = [](int depth, json::parse_event_t, const json&) {
    if (depth > 12) {
      refuse("it is nested too deeply");
    }
    return true;
  };
  int64_t format = file_format;
  try {
    const json root = json::parse(text, limit_depth);
    format = integer_in(root.at("format"), 1, INT32_MAX);
    if (format == file_format) {
      return DescriptionParser().parse(root);
    }
  } catch (const json::exception& error) {
    refuse("{} is damaged: {}; export it again", origin, valid_utf8(error.what()));
  } catch (const Error& error) {
    refuse("{} is damaged: {}; export it again", origin, error.what());
  }
  refuse("{} has format {}, but this lockstep reads format {}; use a later one", origin, format,
         file_format);
}

}  // namespace lockstep::aten
