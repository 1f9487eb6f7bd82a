#include "lockstep/formats/safetensors.hpp"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "lockstep/formats/decode.hpp"
#include "lockstep/formats/encoding.hpp"

// The file is a 64-bit header length, a JSON header, and the tensors' bytes, all little-endian.

namespace lockstep {
namespace {

using nlohmann::json;

constexpr int64_t length_bytes = 8;
constexpr int64_t max_header_bytes = 100'000'000;  // the format's own limit
constexpr const char* metadata_key = "__metadata__";

// In the order of DType.
constexpr std::string_view type_names[] = {"BOOL", "U8",  "U16", "U32",  "U64", "I8", "I16",
                                           "I32",  "I64", "F16", "BF16", "F32", "F64"};

using Entry = SafetensorsFile::Entry;

// The header's length, or 0 for another kind of file.
int64_t header_length(const InputFile& file) {
  const std::string start = file.text(0, length_bytes + 1);
  if (std::ssize(start) <= length_bytes || start.back() != '{') {
    return 0;
  }
  int64_t length = 0;
  std::memcpy(&length, start.data(), length_bytes);
  return length > 0 && length <= max_header_bytes ? length : 0;
}

std::vector<int64_t> size_list(const json& entry, const char* key, const std::string& place) {
  const auto list = entry.find(key);
  const auto is_size = [](const json& item) {
    return item.is_number_unsigned() && item.get<int64_t>() >= 0;
  };
  if (list == entry.end() || !list->is_array() || !std::ranges::all_of(*list, is_size)) {
    refuse("{} has no valid '{}'", place, key);
  }
  return list->get<std::vector<int64_t>>();
}

Entry parse_entry(const std::string& name, const json& fields, const std::string& path) {
  const std::string place = fmt::format("{}: tensor {}", path, excerpt(name));
  const auto dtype = fields.find("dtype");
  if (dtype == fields.end() || !dtype->is_string()) {
    refuse("{} has no valid 'dtype'", place);
  }
  const auto& type_name = dtype->get_ref<const std::string&>();
  const auto* known = std::ranges::find(type_names, type_name);
  if (known == std::end(type_names)) {
    refuse("{} has the type {}; save it as F32, F16 or BF16", place, excerpt(type_name));
  }
  const auto type = static_cast<DType>(known - type_names);
  const Shape shape = size_list(fields, "shape", place);
  const std::vector<int64_t> offsets = size_list(fields, "data_offsets", place);
  int64_t bytes = byte_size(type);
  bool overflows = false;
  for (const int64_t extent : shape) {
    overflows = __builtin_mul_overflow(bytes, extent, &bytes) || overflows;
  }
  if (overflows || offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
    refuse("{} has offsets that do not fit its shape", place);
  }
  return {type, shape, offsets[0], offsets[1]};
}

json read_json_header(const InputFile& file, const std::string& path) {
  const int64_t length = header_length(file);
  if (length == 0) {
    refuse("{} is not a safetensors file with a header of at most 100 MB", path);
  }
  if (length_bytes + length > file.size()) {
    refuse("{} is truncated: its header alone needs {}", path, counted(length, "byte"));
  }
  const auto limit_depth = [&](int depth, json::parse_event_t, const json&) {
    if (depth > 8) {
      refuse("{} has a header that is nested too deeply", path);
    }
    return true;
  };
  json header = json::parse(file.text(length_bytes, length), limit_depth, false);
  if (!header.is_object()) {
    refuse("{} is damaged: its header is not valid JSON", path);
  }
  return header;
}

// Refusing overlaps keeps the memory that is allocated in proportion to the file's size.
void check_offsets(const std::map<std::string, Entry>& entries, int64_t data_bytes,
                   const std::string& path) {
  std::vector<std::tuple<int64_t, int64_t, std::string>> ranges;
  ranges.reserve(entries.size());
  for (const auto& [name, entry] : entries) {
    ranges.emplace_back(entry.begin, entry.end, name);
  }
  std::ranges::sort(ranges);
  int64_t used = 0;
  for (const auto& [begin, end, name] : ranges) {
    if (end > data_bytes) {
      refuse("{} is truncated: tensor {} ends after the file does", path, excerpt(name));
    }
    if (begin < used) {
      refuse("{} is damaged: tensor {} overlaps another", path, excerpt(name));
    }
    used = end;
  }
}

std::map<std::string, std::string> text_entries(const json& stored) {
  std::map<std::string, std::string> metadata;
  for (auto item = stored.begin(); stored.is_object() && item != stored.end(); ++item) {
    if (item->is_string()) {
      metadata[item.key()] = item->get<std::string>();
    }
  }
  return metadata;
}

}  // namespace

bool is_safetensors(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && header_length(InputFile(path)) > 0;
}

SafetensorsFile::SafetensorsFile(const std::string& path)
    : path_(path), file_(path), data_start_(length_bytes + header_length(file_)) {
  json header = read_json_header(file_, path);
  metadata_ = text_entries(header[metadata_key]);
  header.erase(metadata_key);
  for (const auto& [name, fields] : header.get_ref<json::object_t&>()) {
    entries_[name] = parse_entry(name, fields, path);
  }
  check_offsets(entries_, file_.size() - data_start_, path);
}

const Entry& SafetensorsFile::entry(const std::string& name) const {
  if (!entries_.contains(name)) {
    refuse("{} lacks the tensor {}", path_, excerpt(name));
  }
  return entries_.at(name);
}

Tensor SafetensorsFile::read(const std::string& name, uint32_t* crc) const {
  const auto& [dtype, shape, begin, end] = entry(name);
  std::vector<std::byte> stored(end - begin);
  file_.read(data_start_ + begin, stored);
  if (crc != nullptr) {
    *crc = crc32_z(0, reinterpret_cast<const Bytef*>(stored.data()), stored.size());
  }
  Tensor tensor = Tensor::zeros(is_float(dtype) ? DType::f32 : DType::i64, shape);
  if (is_float(dtype)) {
    decode(dtype, stored.data(), tensor.as<float>());
  } else {
    decode(dtype, stored.data(), tensor.as<int64_t>());
  }
  return tensor;
}

std::vector<NamedTensor> read_safetensors(const std::string& path) {
  const SafetensorsFile file(path);
  std::vector<NamedTensor> tensors;
  for (const auto& [name, entry] : file.entries()) {
    Tensor tensor = file.read(name);
    tensors.push_back({name, std::move(tensor)});
  }
  return tensors;
}

std::map<std::string, std::string> read_safetensors_metadata(const std::string& path) {
  return text_entries(read_json_header(InputFile(path), path)[metadata_key]);
}

void write_safetensors(const std::string& path, const std::vector<TensorView>& tensors,
                       const std::map<std::string, std::string>& metadata) {
  // Wide types go first, so that a reader which maps the file finds every tensor aligned.
  std::vector<TensorView> ordered = tensors;
  std::ranges::sort(ordered, {}, [](const TensorView& tensor) {
    return std::pair(-byte_size(tensor.dtype), std::string_view(tensor.name));
  });
  json header = json::object();
  if (!metadata.empty()) {
    header[metadata_key] = metadata;
  }
  size_t offset = 0;
  for (const TensorView& tensor : ordered) {
    header[tensor.name] = {{"dtype", type_names[static_cast<int>(tensor.dtype)]},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
  }
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  const int64_t length = round_up(std::ssize(text), 8);
  text.resize(length, ' ');

  AtomicFile file(path);
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(text);
  for (const TensorView& tensor : ordered) {
    file.write(tensor.bytes);
  }
  file.commit();
}

}  // namespace lockstep
