// Classic netCDF (CDF-1, CDF-2 and CDF-5): a big-endian header that lists dimensions, attributes
// and variables, and then the values. netCDF-4 is HDF5.

#include <algorithm>
#include <set>

#include "data/readers/cf_conventions.hpp"
#include "data/readers/named_arrays.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/decode.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t max_netcdf_header_bytes = 16 << 20;
constexpr int64_t max_netcdf_list = 1 << 16;
constexpr int64_t netcdf_char = 2;

struct NetcdfVariable {
  std::string name;
  ArrayHeader header;  // a record variable has the first extent 0 until the records are counted
  bool is_text = false;
  bool is_record = false;  // its first axis is the unlimited one, along which variables interleave
  int64_t offset = 0;
  CfAttributes attributes;
};

int64_t padded_to_4(int64_t bytes) {
  return (bytes + 3) / 4 * 4;
}

// The methods follow the grammar in netCDF's "File Format Specifications".
class NetcdfHeader {
 public:
  NetcdfHeader(const Storage& storage, const std::string& path)
      : storage_(storage), path_(path), version_(take(4)[3]) {
    records = integer(count_bytes());
    for (int64_t left = list_length(0x0A); left > 0; --left) {
      std::string dimension = name();
      dimensions_.emplace_back(std::move(dimension), count());
    }
    attribute_list();
    for (int64_t left = list_length(0x0B); left > 0; --left) {
      variables.push_back(variable());
    }
  }

  int64_t records = 0;  // -1 where the writer could not go back to count them
  std::vector<NetcdfVariable> variables;

 private:
  void require(bool holds) const {
    if (!holds) {
      refuse("{} is damaged: its netCDF header is invalid before byte {}", path_, at_);
    }
  }

  // Every item is padded to four bytes.
  std::string take(int64_t bytes) {
    if (bytes > storage_.size() - at_) {
      refuse("{} is truncated within its netCDF header", path_);
    }
    if (at_ + bytes > max_netcdf_header_bytes) {
      refuse("{} has a netCDF header beyond the limit of {}", path_,
             bytes_text(max_netcdf_header_bytes));
    }
    return storage_.text(std::exchange(at_, at_ + padded_to_4(bytes)), bytes);
  }

  // All ones give -1.
  int64_t integer(int64_t bytes) {
    uint64_t value = 0;
    for (const char byte : take(bytes)) {
      value = value << 8 | static_cast<unsigned char>(byte);
    }
    return bytes == 4 && value == UINT32_MAX ? -1 : static_cast<int64_t>(value);
  }

  int64_t count_bytes() const { return version_ == 5 ? 8 : 4; }

  int64_t count() {
    const int64_t value = integer(count_bytes());
    require(value >= 0 && value <= max_samples);
    return value;
  }

  std::string name() { return take(count()); }

  int64_t list_length(int64_t tag) {
    const int64_t found = integer(4);
    const int64_t length = count();
    require(found == tag ? length <= max_netcdf_list : found == 0 && length == 0);
    return length;
  }

  DType dtype_of(int64_t type) const {
    using enum DType;
    constexpr DType by_type[] = {i8, u8, i16, i32, f32, f64, u8, u16, u32, i64, u64};
    require(type >= 1 && type <= std::ssize(by_type));
    return by_type[type - 1];
  }

  // Keeps only those that are read later.
  CfAttributes attribute_list() {
    CfAttributes attributes;
    for (int64_t left = list_length(0x0C); left > 0; --left) {
      const std::string key = name();
      const int64_t type = integer(4);
      const DType dtype = dtype_of(type);
      std::string bytes = take(count() * byte_size(dtype));
      if (key != "coordinates" && std::ranges::count(cf_attribute_names, key) == 0) {
        continue;
      }
      CfAttribute& attribute = attributes[key] = {.dtype = dtype};
      if (type == netcdf_char) {
        attribute.text = bytes.substr(0, bytes.find('\0'));
        continue;
      }
      const std::span<std::byte> values = std::as_writable_bytes(std::span(bytes));
      swap_bytes(values, byte_size(dtype));
      attribute.numbers.resize(bytes.size() / byte_size(dtype));
      decode(dtype, values.data(), std::span(attribute.numbers));
    }
    return attributes;
  }

  NetcdfVariable variable() {
    NetcdfVariable found = {.name = name()};
    found.header = {.place = path_ + ":" + found.name, .big_endian = true};
    const int64_t axes = count();
    require(axes <= 1024);
    for (int64_t axis = 0; axis < axes; ++axis) {
      const int64_t index = count();
      require(index < std::ssize(dimensions_));
      const auto& [dimension, extent] = dimensions_[index];
      require((extent > 0 || axis == 0) && dimension.size() <= 256);
      found.is_record = found.is_record || extent == 0;
      found.header.shape.push_back(extent);
      found.header.dimensions.push_back(dimension);
    }
    found.attributes = attribute_list();
    const int64_t type = integer(4);
    found.header.dtype = dtype_of(type);
    found.is_text = type == netcdf_char;
    take(count_bytes());  // its size, which overflows for a large variable
    found.offset = integer(version_ == 1 ? 4 : 8);
    require(found.offset >= at_);
    return found;
  }

  const Storage& storage_;
  const std::string& path_;
  int64_t at_ = 0;
  char version_;
  std::vector<std::pair<std::string, int64_t>> dimensions_;
};

// A record variable's bytes in one record.
int64_t bytes_per_record(const NetcdfVariable& variable, const Storage& storage) {
  int64_t bytes = byte_size(variable.header.dtype);
  for (const int64_t extent : std::span(variable.header.shape).subspan(1)) {
    if (extent > storage.size() / bytes) {
      refuse("{} is truncated: one record is larger than the file", variable.header.place);
    }
    bytes *= extent;
  }
  return bytes;
}

ArrayPointer open_variable(const NetcdfHeader& file, const NetcdfVariable& variable,
                           const StoragePointer& storage) {
  ArrayHeader header = variable.header;
  if (variable.is_text) {
    header.dtype = numpy_dtype('S', 1, header.place);  // refuses it
  }
  if (!variable.is_record) {
    return raw_array(header, storage, variable.offset);
  }
  int64_t stride = 0;
  int64_t start = variable.offset;
  for (const NetcdfVariable& other : file.variables) {
    if (other.is_record) {
      stride += padded_to_4(bytes_per_record(other, *storage));
      start = std::min(start, other.offset);
    }
  }
  const int64_t own = bytes_per_record(variable, *storage);
  // The records of a sole variable are not padded.
  stride = stride == padded_to_4(own) ? own : stride;
  const int64_t present = ceil_div(std::max<int64_t>(storage->size() - start, 0), stride);
  if (file.records > present) {
    refuse("{} is truncated: the file has {} of its {}", header.place, count_text(present),
           counted(file.records, "record"));
  }
  header.shape[0] = file.records == -1 ? present : file.records;
  return raw_array(header, storage, variable.offset, stride - own);
}

}  // namespace

bool is_classic_netcdf(const Storage& storage) {
  const std::string start = storage.text(0, 4);
  return start == "CDF\x01" || start == "CDF\x02" || start == "CDF\x05";
}

FileContents read_classic_netcdf(const StoragePointer& storage, const Location& location,
                                 const DataRequest& request) {
  const NetcdfHeader file(*storage, location.path);
  std::set<std::string> coordinates;
  for (const NetcdfVariable& variable : file.variables) {
    if (variable.header.dimensions == Names{variable.name}) {
      coordinates.insert(variable.name);
    }
    if (variable.attributes.contains("coordinates")) {
      const Names listed = split(variable.attributes.at("coordinates").text, ' ');
      coordinates.insert(listed.begin(), listed.end());
    }
  }
  ArrayEntries entries;
  for (const NetcdfVariable& variable : file.variables) {
    entries.push_back({variable.name, coordinates.contains(variable.name)});
  }
  Names notes;
  FileContents contents =
      choose_arrays(location, entries, request, [&](const std::string& name, Role role) {
        const auto& variable = *std::ranges::find(file.variables, name, &NetcdfVariable::name);
        return apply_cf_conventions(open_variable(file, variable, storage), variable.attributes,
                                    true, role, request, notes);
      });
  contents.format = "netCDF";
  contents.needs_old_rules = is_migrated(request.schema);
  contents.notes.insert(contents.notes.end(), notes.begin(), notes.end());
  return contents;
}

}  // namespace lockstep::data
