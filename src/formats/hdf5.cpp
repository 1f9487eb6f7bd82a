#include "lockstep/formats/hdf5.hpp"

#include <algorithm>

namespace lockstep::hdf5 {
namespace {

// Lustre and NFS may refuse flock. This variable works in every HDF5 version and overrides
// H5Pset_file_locking. It is set before main(), as setenv is not thread-safe.
[[maybe_unused]] const int file_locking_off = setenv("HDF5_USE_FILE_LOCKING", "FALSE", 1);

std::recursive_mutex library_mutex;

// The innermost entry of the error stack has the cause; the others only repeat the call chain.
std::string last_reason() {
  std::string reason = "unknown error";
  const auto take_first = [](unsigned depth, const H5E_error2_t* entry, void* out) -> herr_t {
    if (depth == 0 && entry->desc != nullptr) {
      *static_cast<std::string*>(out) = entry->desc;
    }
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, take_first, &reason);
  // A failed system call comes wrapped in addresses and the time of day.
  constexpr std::string_view marker = "error message = '";
  if (const size_t at = reason.find(marker); at != std::string::npos) {
    reason.erase(0, at + marker.size());
    reason = reason.substr(0, reason.find('\''));
  }
  return reason;
}

Handle untimed_properties(hid_t property_class) {
  Handle properties(H5Pcreate(property_class));
  check(H5Pset_obj_track_times(properties, false));
  return properties;
}

Handle space_of(const Shape& shape) {
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  return Handle(shape.empty()
                    ? H5Screate(H5S_SCALAR)
                    : H5Screate_simple(static_cast<int>(shape.size()), extents.data(), nullptr));
}

// HDF5 1.10 has no 16-bit floats of its own. h5py defines float16 in the same way.
hid_t make_16_bit_float(int exponent_bits) {
  const int fraction_bits = 15 - exponent_bits;
  const hid_t type = check(H5Tcopy(H5T_NATIVE_FLOAT));
  check(H5Tset_fields(type, 15, fraction_bits, exponent_bits, 0, fraction_bits));
  check(H5Tset_size(type, 2));
  check(H5Tset_ebias(type, (1 << (exponent_bits - 1)) - 1));
  return type;
}

// The dataspaces of a hyperslab: in the file, and in memory.
std::pair<Handle, Handle> select_slice(hid_t dataset, int axis, int64_t first, int64_t count) {
  Shape shape = shape_of(dataset);
  shape.at(axis) = count;
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  std::vector<hsize_t> start(shape.size());
  start[axis] = first;
  Handle space(H5Dget_space(dataset));
  check(H5Sselect_hyperslab(space, H5S_SELECT_SET, start.data(), nullptr, extents.data(), nullptr));
  return {std::move(space), space_of(shape)};
}

// One byte longer than the text, as no string type can be empty.
Handle text_type(size_t length) {
  Handle type(H5Tcopy(H5T_C_S1));
  check(H5Tset_size(type, length + 1));
  check(H5Tset_cset(type, H5T_CSET_UTF8));
  return type;
}

size_t text_width(hid_t type) {
  if (H5Tget_class(type) != H5T_STRING || H5Tis_variable_str(type) != 0) {
    throw Failure("a fixed-length string was expected");
  }
  return H5Tget_size(type);
}

// Every string of a dataset, end to end.
std::string read_characters(hid_t dataset, hid_t type) {
  const Handle space(H5Dget_space(dataset));
  const auto count = static_cast<size_t>(check(H5Sget_simple_extent_npoints(space)));
  const size_t width = text_width(type);
  if (width == 0 || count > H5Dget_storage_size(dataset) / width) {
    throw Failure("a string is longer than the space that holds it");
  }
  std::string characters(count * width, '\0');
  check(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, characters.data()));
  return characters;
}

std::string without_terminator(std::string text) {
  if (text.ends_with('\0')) {
    text.pop_back();
  }
  return text;
}

void write_scalar_attribute(hid_t object, const std::string& name, hid_t type, const void* value) {
  const Handle attribute(
      H5Acreate2(object, name.c_str(), type, space_of({}), H5P_DEFAULT, H5P_DEFAULT));
  check(H5Awrite(attribute, type, value));
}

Handle open_scalar_attribute(hid_t object, const std::string& name) {
  Handle attribute(H5Aopen(object, name.c_str(), H5P_DEFAULT));
  if (H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute))) != 1) {
    throw Failure(fmt::format("the attribute '{}' is not a single value", name));
  }
  return attribute;
}

// The callback of both link and attribute iteration, whose info types vary with the version.
constexpr auto collect_name = [](hid_t, const char* name, const auto*, void* names) -> herr_t {
  static_cast<std::vector<std::string>*>(names)->emplace_back(name);
  return 0;
};

}  // namespace

Lock::Lock() : guard_(library_mutex) {
  // After a failed write, the library's own clean-up at exit crashes.
  [[maybe_unused]] static const herr_t no_clean_up = H5dont_atexit();
  // A thread-safe build keeps this switch per thread.
  [[maybe_unused]] thread_local const herr_t quiet = H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
}

int64_t check(int64_t status) {
  if (status < 0) {
    throw Failure(last_reason());
  }
  return status;
}

Handle& Handle::operator=(Handle&& other) noexcept {
  std::swap(id_, other.id_);
  return *this;
}

Handle::~Handle() {
  if (id_ >= 0) {
    const Lock lock;
    H5Idec_ref(id_);
  }
}

void Handle::close() {
  if (id_ >= 0) {
    const Lock lock;
    check(H5Idec_ref(std::exchange(id_, -1)));
  }
}

Handle open_file(const std::string& path) {
  return Handle(H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT));
}

Handle create_file(const std::string& path, hid_t access, int64_t user_block) {
  const Handle creation = untimed_properties(H5P_FILE_CREATE);
  check(H5Pset_userblock(creation, user_block));
  const Handle versioned(access == H5P_DEFAULT ? H5Pcreate(H5P_FILE_ACCESS) : H5Pcopy(access));
  check(H5Pset_libver_bounds(versioned, H5F_LIBVER_V110, H5F_LIBVER_V110));
  return Handle(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, creation, versioned));
}

Handle create_group(hid_t parent, const std::string& name) {
  const Handle creation = untimed_properties(H5P_GROUP_CREATE);
  return Handle(H5Gcreate2(parent, name.c_str(), H5P_DEFAULT, creation, H5P_DEFAULT));
}

Handle create_dataset(hid_t parent, const std::string& name, hid_t type, const Shape& shape) {
  const Handle creation = untimed_properties(H5P_DATASET_CREATE);
  check(H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER));
  check(H5Pset_alloc_time(creation, H5D_ALLOC_TIME_EARLY));
  return Handle(
      H5Dcreate2(parent, name.c_str(), type, space_of(shape), H5P_DEFAULT, creation, H5P_DEFAULT));
}

hid_t native_type(DType type) {
  static const hid_t float16 = make_16_bit_float(5);
  static const hid_t bfloat16 = make_16_bit_float(8);
  // In the order of DType.
  const hid_t types[] = {H5T_NATIVE_UINT8,  H5T_NATIVE_UINT8, H5T_NATIVE_UINT16, H5T_NATIVE_UINT32,
                         H5T_NATIVE_UINT64, H5T_NATIVE_INT8,  H5T_NATIVE_INT16,  H5T_NATIVE_INT32,
                         H5T_NATIVE_INT64,  float16,          bfloat16,          H5T_NATIVE_FLOAT,
                         H5T_NATIVE_DOUBLE};
  return types[static_cast<int>(type)];
}

Shape shape_of(hid_t dataset) {
  const Handle space(H5Dget_space(dataset));
  std::vector<hsize_t> extents(check(H5Sget_simple_extent_ndims(space)));
  check(H5Sget_simple_extent_dims(space, extents.data(), nullptr));
  return {extents.begin(), extents.end()};
}

std::vector<std::string> link_paths(hid_t group) {
  std::vector<std::string> paths;
  check(H5Lvisit(group, H5_INDEX_NAME, H5_ITER_INC, collect_name, &paths));
  return paths;
}

std::vector<std::string> dataset_paths(hid_t group) {
  std::vector<std::string> paths = link_paths(group);
  std::erase_if(paths, [&](const std::string& path) {
    const hid_t dataset = H5Dopen2(group, path.c_str(), H5P_DEFAULT);
    return dataset < 0 || H5Dclose(dataset) < 0;
  });
  std::ranges::sort(paths);
  return paths;
}

std::vector<std::string> attribute_names(hid_t object) {
  std::vector<std::string> names;
  check(H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_INC, nullptr, collect_name, &names));
  return names;
}

void read_slice(hid_t dataset, hid_t type, int axis, int64_t first, int64_t count, void* out) {
  const auto [in_file, in_memory] = select_slice(dataset, axis, first, count);
  check(H5Dread(dataset, type, in_memory, in_file, H5P_DEFAULT, out));
}

void write_rows(hid_t dataset, hid_t type, int64_t first, int64_t count, const void* rows) {
  const auto [in_file, in_memory] = select_slice(dataset, 0, first, count);
  check(H5Dwrite(dataset, type, in_memory, in_file, H5P_DEFAULT, rows));
}

void write_dataset(hid_t parent, const std::string& name, hid_t type, const Shape& shape,
                   const void* values) {
  Handle dataset = create_dataset(parent, name, type, shape);
  if (element_count(shape) > 0) {
    check(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values));
  }
  dataset.close();
}

void write_text(hid_t parent, const std::string& name, const std::string& text) {
  write_dataset(parent, name, text_type(text.size()), {}, text.c_str());
}

std::string read_text(hid_t dataset) {
  return without_terminator(read_characters(dataset, Handle(H5Dget_type(dataset))));
}

void write_text_list(hid_t parent, const std::string& name, const std::vector<std::string>& texts) {
  if (texts.empty()) {
    return;
  }
  const size_t longest = std::ranges::max(texts, {}, &std::string::size).size();
  std::string characters;
  for (const std::string& text : texts) {
    characters.append(text).append(longest + 1 - text.size(), '\0');
  }
  write_dataset(parent, name, text_type(longest), {std::ssize(texts)}, characters.data());
}

std::vector<std::string> read_text_list(hid_t dataset) {
  const Handle type(H5Dget_type(dataset));
  const std::string characters = read_characters(dataset, type);
  const size_t width = text_width(type);
  std::vector<std::string> texts;
  for (size_t at = 0; at < characters.size(); at += width) {
    texts.emplace_back(&characters[at], strnlen(&characters[at], width));
  }
  return texts;
}

void write_attribute(hid_t object, const std::string& name, int64_t number) {
  write_scalar_attribute(object, name, H5T_NATIVE_INT64, &number);
}

void write_attribute(hid_t object, const std::string& name, const std::string& text) {
  write_scalar_attribute(object, name, text_type(text.size()), text.c_str());
}

int64_t number_attribute(hid_t object, const std::string& name) {
  int64_t number = 0;
  check(H5Aread(open_scalar_attribute(object, name), H5T_NATIVE_INT64, &number));
  return number;
}

std::string text_attribute(hid_t object, const std::string& name) {
  const Handle attribute = open_scalar_attribute(object, name);
  const Handle type(H5Aget_type(attribute));
  std::string text(text_width(type), '\0');
  check(H5Aread(attribute, type, text.data()));
  return without_terminator(std::move(text));
}

}  // namespace lockstep::hdf5
