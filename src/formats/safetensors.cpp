#include "lockstep/formats/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/input_file.hpp"

// The file is a 64-bit header length, a JSON header, and the tensors' bytes, all little-endian.

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little);

using nlohmann::json;

constexpr int64_t length_bytes = 8;
constexpr int64_t max_header_bytes = 100'000'000;  // the format's own limit
constexpr std::string_view metadata_key = "__metadata__";

template <class Stored, class Wanted, auto decode = nullptr>
void convert(std::span<const std::byte> stored, Tensor& tensor) {
  const std::byte* next = stored.data();
  for (Wanted& out : tensor.as<Wanted>()) {
    Stored value;
    std::memcpy(&value, next, sizeof(value));
    next += sizeof(value);
    if constexpr (std::is_null_pointer_v<decltype(decode)>) {
      out = static_cast<Wanted>(+value);
    } else {
      out = decode(value);
    }
  }
}

float bfloat_to_float(uint16_t bits) {
  return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16);
}

struct StoredType {
  std::string_view name;
  int64_t bytes;
  DType result;
  void (*convert)(std::span<const std::byte>, Tensor&);
};

constexpr StoredType stored_types[] = {
    {"F64", 8, DType::f32, convert<double, float>},
    {"F32", 4, DType::f32, convert<float, float>},
    {"F16", 2, DType::f32, convert<uint16_t, float, half_to_float>},
    {"BF16", 2, DType::f32, convert<uint16_t, float, bfloat_to_float>},
    {"I64", 8, DType::i64, convert<int64_t, int64_t>},
    {"I32", 4, DType::i64, convert<int32_t, int64_t>},
    {"I16", 2, DType::i64, convert<int16_t, int64_t>},
    {"I8", 1, DType::i64, convert<int8_t, int64_t>},
    {"U64", 8, DType::i64, convert<uint64_t, int64_t>},
    {"U32", 4, DType::i64, convert<uint32_t, int64_t>},
    {"U16", 2, DType::i64, convert<uint16_t, int64_t>},
    {"U8", 1, DType::i64, convert<uint8_t, int64_t>},
    {"BOOL", 1, DType::i64, convert<uint8_t, int64_t>},
};

struct Entry {
  std::string name;
  const StoredType* type = nullptr;
  Shape shape;
  int64_t begin = 0;  // within the bytes that follow the header
  int64_t end = 0;
};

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
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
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
  const StoredType* type = std::find_if(std::begin(stored_types), std::end(stored_types),
                                        [&](const auto& known) { return known.name == type_name; });
  if (type == std::end(stored_types)) {
    refuse("{} has the type {}; save it as F32, F16 or BF16", place, excerpt(type_name));
  }
  const Shape shape = size_list(fields, "shape", place);
  const std::vector<int64_t> offsets = size_list(fields, "data_offsets", place);
  int64_t bytes = type->bytes;
  bool overflows = false;
  for (const int64_t extent : shape) {
    overflows = __builtin_mul_overflow(bytes, extent, &bytes) || overflows;
  }
  if (overflows || offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
    refuse("{} has offsets that do not fit its shape", place);
  }
  return {name, type, shape, offsets[0], offsets[1]};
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

std::vector<Entry> parse_entries(const json& header, const std::string& path) {
  std::vector<Entry> entries;
  for (auto item = header.begin(); item != header.end(); ++item) {
    if (item.key() != metadata_key) {
      entries.push_back(parse_entry(item.key(), item.value(), path));
    }
  }
  return entries;
}

// Without overlaps, what is allocated stays in proportion to the file.
void check_offsets(std::vector<Entry> entries, int64_t data_bytes, const std::string& path) {
  std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    return std::pair(a.begin, a.end) < std::pair(b.begin, b.end);
  });
  int64_t used = 0;
  for (const Entry& entry : entries) {
    if (entry.end > data_bytes) {
      refuse("{} is truncated: tensor {} ends after the file does", path, excerpt(entry.name));
    }
    if (entry.begin < used) {
      refuse("{} is damaged: tensor {} overlaps another", path, excerpt(entry.name));
    }
    used = entry.end;
  }
}

}  // namespace

bool is_safetensors(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && header_length(InputFile(path)) > 0;
}

std::vector<NamedTensor> read_safetensors(const std::string& path) {
  const InputFile file(path);
  const std::vector<Entry> entries = parse_entries(read_json_header(file, path), path);
  const int64_t data_start = length_bytes + header_length(file);
  check_offsets(entries, file.size() - data_start, path);

  std::vector<NamedTensor> tensors;
  std::vector<std::byte> stored;
  for (const Entry& entry : entries) {
    stored.resize(entry.end - entry.begin);
    file.read(data_start + entry.begin, stored);
    tensors.push_back({entry.name, Tensor::zeros(entry.type->result, entry.shape)});
    entry.type->convert(stored, tensors.back().tensor);
  }
  return tensors;
}

std::map<std::string, std::string> read_safetensors_metadata(const std::string& path) {
  const json header = read_json_header(InputFile(path), path);
  const auto stored = header.find(std::string(metadata_key));
  std::map<std::string, std::string> metadata;
  if (stored == header.end() || !stored->is_object()) {
    return metadata;
  }
  for (auto item = stored->begin(); item != stored->end(); ++item) {
    if (item->is_string()) {
      metadata[item.key()] = item->get<std::string>();
    }
  }
  return metadata;
}

void write_safetensors(const std::string& path, const std::vector<TensorView>& tensors,
                       const std::map<std::string, std::string>& metadata) {
  // Wide types go first, so that a reader which maps the file finds every tensor aligned.
  std::vector<TensorView> ordered = tensors;
  std::sort(ordered.begin(), ordered.end(), [](const TensorView& a, const TensorView& b) {
    return byte_size(a.dtype) == byte_size(b.dtype) ? a.name < b.name
                                                    : byte_size(a.dtype) > byte_size(b.dtype);
  });
  // In the order of DType.
  constexpr const char* type_names[] = {"BOOL", "U8",  "U16", "U32",  "U64", "I8", "I16",
                                        "I32",  "I64", "F16", "BF16", "F32", "F64"};
  json header = json::object();
  if (!metadata.empty()) {
    header[std::string(metadata_key)] = metadata;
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
