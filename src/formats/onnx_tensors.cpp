// The values in an ONNX file and beside it: reading them, and writing the file again.

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstring>
#include <filesystem>
#include <optional>

#include "formats/onnx_content.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep {
namespace {

using onnx::TensorProto;

[[noreturn]] void refuse_tensor(const OnnxContent& content, const TensorProto& tensor,
                                const std::string& fault) {
  refuse("tensor '{}' in {} {}", valid_utf8(tensor.name()), content.origin, fault);
}

bool is_external(const TensorProto& tensor) {
  return tensor.data_location() == TensorProto::EXTERNAL;
}

// A file may be a link, as in a download cache, if its target is beside the model or its target.
std::string external_path(const OnnxContent& content, const TensorProto& tensor,
                          const std::string& location) {
  namespace fs = std::filesystem;
  const fs::path name = fs::path(location).lexically_normal();
  const fs::path folder = fs::absolute(content.origin).parent_path();
  const std::string elsewhere =
      fmt::format("has its values in '{}', but weights are read only from files beside the model",
                  valid_utf8(location));
  if (!content.is_on_disk || name.empty() || name.has_parent_path() || name == ".." ||
      location.find('\0') != std::string::npos) {
    refuse_tensor(content, tensor, elsewhere);
  }
  std::error_code error;
  const fs::path target = fs::canonical(folder / name, error).parent_path();
  if (error) {
    refuse_tensor(content, tensor,
                  fmt::format("has its values in {}, which is missing; copy it with the model",
                              valid_utf8((folder / name).string())));
  }
  if (target != fs::canonical(folder, error) &&
      target != fs::canonical(content.origin, error).parent_path()) {
    refuse_tensor(content, tensor, elsewhere);
  }
  return folder / name;
}

// Without a `length` of its own, a tensor reaches to the end of its file.
std::string external_bytes(const OnnxContent& content, const TensorProto& tensor,
                           int64_t max_bytes) {
  std::map<std::string, std::string> fields;
  for (const auto& entry : tensor.external_data()) {
    fields[entry.key()] = entry.value();
  }
  const auto number = [&](const std::string& key, int64_t value) {
    const std::string& text = fields[key];
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (!text.empty() && (error != std::errc() || end != text.data() + text.size() || value < 0)) {
      refuse_tensor(content, tensor, fmt::format("is damaged: its {} is no count of bytes", key));
    }
    return value;
  };
  const std::string path = external_path(content, tensor, fields["location"]);
  const InputFile file(path);
  const int64_t offset = number("offset", 0);
  const int64_t length = number("length", std::min(file.size() - offset, max_bytes));
  if (offset > file.size() || length > file.size() - offset || length > max_bytes) {
    refuse_tensor(content, tensor,
                  fmt::format("does not fit in {}, which is cut short or another model's", path));
  }
  return file.text(offset, length);
}

// `listed` is the field that holds the values of a tensor without raw bytes.
template <class Stored, class T>
std::vector<T> decode_as(const OnnxContent& content, const TensorProto& tensor,
                         const auto& listed) {
  const int64_t count = element_count(onnx_shape(content, tensor));
  const auto wanted = static_cast<int64_t>(count * sizeof(Stored));
  const std::string outside = is_external(tensor) ? external_bytes(content, tensor, wanted) : "";
  const std::string& raw = is_external(tensor) ? outside : tensor.raw_data();
  if (raw.empty() ? listed.size() != count : std::ssize(raw) != wanted) {
    refuse_tensor(content, tensor, fmt::format("is damaged: it should have {} values", count));
  }
  std::vector<T> values(listed.begin(), listed.end());
  values.resize(count);
  for (int64_t i = 0; !raw.empty() && i < count; ++i) {
    Stored value = 0;
    std::memcpy(&value, raw.data() + i * sizeof(Stored), sizeof(Stored));
    values[i] = static_cast<T>(value);
  }
  return values;
}

template <class T>
std::vector<T> decode_tensor(const OnnxContent& content, const TensorProto& tensor) {
  switch (tensor.data_type()) {
    case TensorProto::FLOAT:
      return decode_as<float, T>(content, tensor, tensor.float_data());
    case TensorProto::DOUBLE:
      return decode_as<double, T>(content, tensor, tensor.double_data());
    case TensorProto::INT64:
      return decode_as<int64_t, T>(content, tensor, tensor.int64_data());
    case TensorProto::INT32:
      return decode_as<int32_t, T>(content, tensor, tensor.int32_data());
    case TensorProto::UINT8:
    case TensorProto::BOOL:
      return decode_as<uint8_t, T>(content, tensor, tensor.int32_data());
    default:
      refuse_tensor(content, tensor,
                    fmt::format("has the unsupported type {}; export it as float32, or as int64 if "
                                "it holds whole numbers",
                                onnx_type_name(tensor.data_type())));
  }
}

void clear_values(TensorProto& tensor) {
  tensor.clear_raw_data();
  tensor.clear_float_data();
  tensor.clear_double_data();
  tensor.clear_int64_data();
  tensor.clear_external_data();
  tensor.clear_data_location();
}

void embed_external(const OnnxContent& content, TensorProto& tensor, int64_t& bytes_left) {
  if (is_external(tensor)) {
    const int64_t max_bytes = 8 * element_count(onnx_shape(content, tensor));
    std::string bytes = external_bytes(content, tensor, max_bytes);
    bytes_left -= std::ssize(bytes);
    if (bytes_left < 0) {
      refuse("{} has more than 1 GiB of constants, which is the limit", content.origin);
    }
    clear_values(tensor);
    tensor.set_raw_data(std::move(bytes));
  }
}

// The bytes of a tensor of the run, in the type that the file has for it.
std::string bytes_as(const TensorProto& tensor, const TensorView& view) {
  if (tensor.data_type() != TensorProto::DOUBLE) {
    return {reinterpret_cast<const char*>(view.bytes.data()), view.bytes.size()};
  }
  const auto* floats = reinterpret_cast<const float*>(view.bytes.data());
  const std::vector<double> wide(floats, floats + element_count(view.shape));
  return {reinterpret_cast<const char*>(wide.data()), wide.size() * sizeof(double)};
}

// Other programs obey a node's training mode, where we follow the command.
void end_training_mode(onnx::NodeProto& node, const std::set<std::string>& trained,
                       const std::set<std::string>& used) {
  if (node.op_type() == "Dropout" && node.input_size() == 3) {
    node.mutable_input()->RemoveLast();
  }
  if (node.op_type() != "BatchNormalization" || node.input_size() < 5 ||
      !trained.contains(node.input(3))) {
    return;
  }
  while (node.output_size() > 1 && !used.contains(node.output(node.output_size() - 1))) {
    node.mutable_output()->RemoveLast();
  }
  for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
    if (attribute.name() == "training_mode" && node.output_size() == 1) {
      attribute.set_i(0);
    }
  }
}

}  // namespace

std::optional<DType> onnx_dtype(int64_t type_code) {
  static const std::map<int64_t, DType> dtypes = {
      {TensorProto::FLOAT, DType::f32}, {TensorProto::DOUBLE, DType::f32},
      {TensorProto::INT64, DType::i64}, {TensorProto::INT32, DType::i32},
      {TensorProto::UINT8, DType::u8},  {TensorProto::BOOL, DType::boolean}};
  return dtypes.contains(type_code) ? std::optional(dtypes.at(type_code)) : std::nullopt;
}

std::string onnx_type_name(int64_t type_code) {
  const auto code = static_cast<int>(std::clamp<int64_t>(type_code, -1, INT_MAX));
  return TensorProto::DataType_IsValid(code)
             ? lower_case(TensorProto::DataType_Name(static_cast<TensorProto::DataType>(code)))
             : fmt::format("number {}", type_code);
}

Shape onnx_shape(const OnnxContent& content, const TensorProto& tensor) {
  double elements = 1;
  for (const int64_t extent : tensor.dims()) {
    if (extent < 0) {
      refuse_tensor(content, tensor, "is damaged: it has a negative extent");
    }
    elements *= static_cast<double>(std::max<int64_t>(extent, 1));
  }
  if (tensor.dims_size() > onnx_max_axes || elements > onnx_max_elements) {
    refuse_tensor(content, tensor,
                  fmt::format("is past the limit of {} axes and {} elements", onnx_max_axes,
                              count_text(onnx_max_elements)));
  }
  return {tensor.dims().begin(), tensor.dims().end()};
}

bool onnx_has_values(const TensorProto& tensor) {
  return is_external(tensor) || !tensor.raw_data().empty() || !tensor.float_data().empty() ||
         !tensor.double_data().empty() || !tensor.int64_data().empty() ||
         !tensor.int32_data().empty();
}

OnnxArray onnx_array(const OnnxContent& content, const TensorProto& tensor) {
  const Shape shape = onnx_shape(content, tensor);
  if (element_count(shape) > onnx_max_constant_elements) {
    refuse_tensor(content, tensor,
                  fmt::format("is a constant of more than {} elements; make it a frozen parameter",
                              count_text(onnx_max_constant_elements)));
  }
  // decode_tensor() refuses a type that has no DType.
  return {onnx_dtype(tensor.data_type()).value_or(DType::f32), shape,
          decode_tensor<double>(content, tensor)};
}

OnnxArray OnnxFile::array(const std::string& name) const {
  return onnx_array(*content_, *content_->initializers.at(name));
}

std::vector<float> OnnxFile::floats(const std::string& name) const {
  return decode_tensor<float>(*content_, *content_->initializers.at(name));
}

std::string OnnxFile::bytes_without(const std::set<std::string>& names) const {
  onnx::ModelProto model = content_->model;
  int64_t bytes_left = int64_t{1} << 30;
  for (TensorProto& tensor : *model.mutable_graph()->mutable_initializer()) {
    names.contains(tensor.name()) ? clear_values(tensor)
                                  : embed_external(*content_, tensor, bytes_left);
  }
  for (onnx::NodeProto& node : *model.mutable_graph()->mutable_node()) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) {
        embed_external(*content_, *attribute.mutable_t(), bytes_left);
      }
    }
  }
  if (model.ByteSizeLong() >= INT_MAX) {
    refuse("{} has 2 GiB or more beside its weights, which is past the limit", content_->origin);
  }
  return model.SerializeAsString();
}

void OnnxFile::write(const std::string& path, const std::vector<TensorView>& tensors,
                     const OnnxAdditions& additions, int64_t max_bytes) const {
  onnx::ModelProto model = content_->model;
  std::map<std::string, const TensorView*> given;
  std::set<std::string> trained;
  auto bytes = static_cast<int64_t>(model.ByteSizeLong());
  for (const TensorView& tensor : tensors) {
    const auto found = graph_.initializers.find(tensor.name);
    if (found != graph_.initializers.end() && found->second.dtype() == tensor.dtype) {
      given[tensor.name] = &tensor;
      trained.insert(tensor.name);
      bytes += std::ssize(tensor.bytes) * (found->second.type_code == TensorProto::DOUBLE ? 2 : 1);
    }
  }

  std::optional<AtomicFile> data;
  if (bytes > max_bytes) {
    data.emplace(path + ".data");
  }
  int64_t offset = 0;
  for (TensorProto& tensor : *model.mutable_graph()->mutable_initializer()) {
    if (!given.contains(tensor.name())) {
      continue;
    }
    std::string values = bytes_as(tensor, *given[tensor.name()]);
    clear_values(tensor);
    if (!data) {
      tensor.set_raw_data(std::move(values));
      continue;
    }
    const auto note = [&](const char* key, const std::string& value) {
      onnx::StringStringEntryProto& entry = *tensor.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    };
    tensor.set_data_location(TensorProto::EXTERNAL);
    note("location", std::filesystem::path(path + ".data").filename());
    note("offset", std::to_string(offset));
    note("length", std::to_string(values.size()));
    data->write(values);
    offset += std::ssize(values);
  }

  std::set<std::string> used;
  for (const OnnxNode& node : graph_.nodes) {
    used.insert(node.inputs.begin(), node.inputs.end());
  }
  for (const OnnxValue& output : graph_.outputs) {
    used.insert(output.name);
  }
  for (onnx::NodeProto& node : *model.mutable_graph()->mutable_node()) {
    end_training_mode(node, trained, used);
  }
  apply_onnx_additions(model, additions);
  AtomicFile file(path);
  file.write(model.SerializeAsString());
  if (data) {
    data->commit();
  }
  file.commit();
}

}  // namespace lockstep
