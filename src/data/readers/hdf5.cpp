// Samples in HDF5 files, MATLAB's version 7.3 among them.

#include <lzf.h>

#include <algorithm>
#include <map>

#include "data/readers/readers.hpp"
#include "data/tables/tables.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/hdf5.hpp"
#include "lockstep/formats/schema_json.hpp"

namespace lockstep::data {
namespace {

using hdf5::check;
using hdf5::Handle;

// h5py's "lzf" is plain liblzf. Its third parameter, where present, is the size of a chunk.
size_t decompress_lzf(unsigned /*flags*/, size_t parameter_count, const unsigned* parameters,
                      size_t stored_bytes, size_t* buffer_bytes, void** buffer) {
  constexpr size_t greatest_ratio = 90;
  size_t capacity = std::min<size_t>(stored_bytes * greatest_ratio, UINT32_MAX);
  if (parameter_count >= 3 && parameters[2] != 0) {
    capacity = std::min<size_t>(capacity, parameters[2]);
  }
  void* chunk = capacity == 0 ? nullptr : H5allocate_memory(capacity, false);
  const size_t size = chunk == nullptr ? 0 : lzf_decompress(*buffer, stored_bytes, chunk, capacity);
  if (size > 0) {
    std::swap(chunk, *buffer);
    *buffer_bytes = capacity;
  }
  H5free_memory(chunk);
  return size;
}

constexpr H5Z_class2_t lzf_filter = {H5Z_CLASS_T_VERS, 32000,         0, 1, "lzf", nullptr,
                                     nullptr,          decompress_lzf};

void check_filters(hid_t creation, const std::string& place) {
  const std::map<int, std::string> usual_names = {
      {307, "bzip2"}, {32001, "blosc"}, {32004, "lz4"},   {32008, "bitshuffle"},
      {32013, "zfp"}, {32015, "zstd"},  {32026, "blosc2"}};
  for (int index = 0; index < H5Pget_nfilters(creation); ++index) {
    char stored_name[64] = {};
    const auto id =
        static_cast<int>(check(H5Pget_filter2(creation, index, nullptr, nullptr, nullptr,
                                              sizeof(stored_name) - 1, stored_name, nullptr)));
    if (H5Zfilter_avail(id) <= 0) {
      refuse(
          "{} is compressed with HDF5 filter {} ({}), which is not installed; point "
          "HDF5_PLUGIN_PATH at its plugin, or save the data with gzip, lzf or no compression",
          place, id, excerpt(usual_names.contains(id) ? usual_names.at(id) : stored_name));
    }
  }
}

ArrayHeader header_of(hid_t dataset, const std::string& place) {
  Handle type(H5Dget_type(dataset));
  // h5py writes booleans as an enumeration.
  const bool is_enumeration = H5Tget_class(type) == H5T_ENUM;
  const bool is_boolean = is_enumeration && H5Tget_nmembers(type) == 2;
  if (is_enumeration) {
    type = Handle(H5Tget_super(type));
  }
  const auto bytes = static_cast<int64_t>(H5Tget_size(type));
  char kind = '?';
  if (H5Tget_class(type) == H5T_INTEGER && H5Tget_precision(type) == 8 * H5Tget_size(type)) {
    kind = H5Tget_sign(type) == H5T_SGN_NONE ? 'u' : 'i';
  } else if (H5Tget_class(type) == H5T_FLOAT && (bytes != 2 || H5Tget_ebias(type) == 15)) {
    kind = 'f';
  }
  return {.place = place,
          .dtype = numpy_dtype(is_boolean && bytes == 1 ? 'b' : kind, bytes, place),
          .shape = hdf5::shape_of(dataset),
          .big_endian = H5Tget_order(type) == H5T_ORDER_BE};
}

// An array that only the library can read: chunked, compact, virtual or external.
class LibraryArray final : public Array {
 public:
  LibraryArray(ArrayHeader stated, Handle dataset, hid_t creation)
      : Array(std::move(stated)), dataset_(std::move(dataset)), type_(H5Dget_type(dataset_)) {
    if (H5Pget_layout(creation) == H5D_CHUNKED) {
      std::vector<hsize_t> chunk(header.shape.size());
      check(H5Pget_chunk(creation, static_cast<int>(chunk.size()), chunk.data()));
      chunk_.assign(chunk.begin(), chunk.end());
      is_filtered_ = H5Pget_nfilters(creation) > 0;
      check_filters(creation, header.place);
      check_all_chunks_exist();
    }
  }

  void read(int axis, int64_t first, int64_t count, std::byte* out) const override {
    hdf5::reading(header.place,
                  [&] { hdf5::read_slice(dataset_, type_, axis, first, count, out); });
  }

  int64_t slab(int axis) const override {
    if (chunk_.empty()) {
      return axis == 0 ? 1 : 4096;
    }
    const bool holds_whole_rows =
        std::equal(chunk_.begin() + 1, chunk_.end(), header.shape.begin() + 1);
    return axis == 0 && holds_whole_rows && !is_filtered_ ? 1 : chunk_[axis];
  }

 private:
  // The library would fill the gaps of a half-written file with zeros.
  void check_all_chunks_exist() const {
#if H5_VERSION_GE(1, 10, 5)
    int64_t needed = 1;
    for (size_t axis = 0; axis < chunk_.size(); ++axis) {
      needed *= ceil_div(header.shape[axis], std::max<int64_t>(chunk_[axis], 1));
    }
    hsize_t written = 0;
    check(H5Dget_num_chunks(dataset_, Handle(H5Dget_space(dataset_)), &written));
    if (static_cast<int64_t>(written) < needed) {
      refuse("{} has the shape {}, but only {} of its {} were ever written", header.place,
             shape_text(logical_shape()), written, counted(needed, "chunk"));
    }
#endif
  }

  Handle dataset_;
  Handle type_;
  Shape chunk_;
  bool is_filtered_ = false;
};

ArrayPointer open_array(hid_t file, const std::string& name, const std::string& path,
                        bool reversed) {
  // With the chunk cache off, HDF5 reads one row of an uncompressed chunk, not the whole chunk.
  const Handle access(H5Pcreate(H5P_DATASET_ACCESS));
  check(H5Pset_chunk_cache(access, 0, 0, 1));
  Handle dataset(H5Dopen2(file, name.c_str(), access));
  ArrayHeader header = header_of(dataset, path + ":/" + name);
  header.reversed = reversed;
  const Handle creation(H5Dget_create_plist(dataset));
  if (H5Pget_layout(creation) != H5D_CONTIGUOUS || H5Pget_external_count(creation) > 0) {
    return std::make_shared<LibraryArray>(header, std::move(dataset), creation);
  }
  // Contiguous values are read directly from the file, which avoids HDF5's global lock.
  const bool is_empty = std::ranges::count(header.shape, 0) > 0;
  if (!is_empty && H5Dget_storage_size(dataset) == 0) {
    refuse("{} has the shape {}, but was never written", header.place, shape_text(header.shape));
  }
  // The dataset may be an external link into another file.
  std::string holder(check(H5Fget_name(dataset, nullptr, 0)), '\0');
  check(H5Fget_name(dataset, holder.data(), holder.size() + 1));
  return raw_array(header, std::make_shared<InputFile>(holder),
                   static_cast<int64_t>(H5Dget_offset(dataset)));
}

FileContents read_contents(const std::string& path, const ArrayChoice& choice,
                           const DataRequest& request) {
  [[maybe_unused]] static const int64_t registered = check(H5Zregister(&lzf_filter));
  const Handle file = hdf5::open_file(path);
  if (std::optional<FileContents> frame = read_pandas_frame(file, path, choice.x_name, request)) {
    return std::move(*frame);
  }
  const bool is_matlab = InputFile(path).text(0, 6) == "MATLAB";
  // A packed file has fixed names and axes, whatever options the original needed.
  const bool is_packed = check(H5Aexists(file, "lockstep_packed")) > 0;
  Names names = hdf5::dataset_paths(file);
  std::erase_if(names, [&](const std::string& name) { return is_matlab && name.starts_with('#'); });

  FileContents contents = choose_arrays(
      path, names, is_packed ? ArrayChoice{.wants_targets = choice.wants_targets} : choice,
      [&](const auto& name) { return open_array(file, name, path, is_matlab); });
  contents.format = is_matlab ? "MATLAB 7.3" : "HDF5";
  contents.axes = is_matlab ? Axes::samples_first_or_last : Axes::samples_first;
  if (is_packed) {
    contents.format = "packed HDF5";
    contents.axes = Axes::model_order;
    contents.is_offset_applied = hdf5::number_attribute(file, "label_offset_applied") != 0;
    const auto texts = [&](const char* name) {
      const bool exists = std::ranges::count(names, name) > 0;
      return exists ? hdf5::read_text_list(Handle(H5Dopen2(file, name, H5P_DEFAULT))) : Names();
    };
    contents.class_names = texts("class_names");
    contents.input_name = contents.target_name = "";
    if (std::ranges::count(names, "schema") == 0) {
      for (const std::string& name : texts("feature_names")) {
        contents.columns.push_back({.name = name});
      }
      return contents;
    }
    const Schema schema =
        parse_schema(hdf5::read_text(Handle(H5Dopen2(file, "schema", H5P_DEFAULT))), path);
    if (const Field* samples = find_field(schema, samples_field)) {
      contents.columns = samples->columns;
      contents.divisor = samples->divisor;
    }
    if (const Field* targets = find_field(schema, targets_field)) {
      contents.target_columns = targets->columns;
      contents.target_divisor = targets->shape.empty() ? 0 : targets->divisor;
      contents.label_offset = targets->label_offset;
    }
  }
  return contents;
}

}  // namespace

// The signature follows a user block of 0, 512, 1024, ... bytes.
bool is_hdf5(const Storage& storage) {
  for (int64_t offset = 0; offset < storage.size(); offset = std::max<int64_t>(512, 2 * offset)) {
    if (storage.text(offset, 8) == "\x89HDF\r\n\x1A\n") {
      return true;
    }
  }
  return false;
}

FileContents read_hdf5(const std::string& path, const ArrayChoice& choice,
                       const DataRequest& request) {
  const hdf5::Lock lock;
  try {
    return read_contents(path, choice, request);
  } catch (const hdf5::Failure& failure) {
    if (std::string_view(failure.what()).starts_with("truncated")) {
      refuse("{} is truncated: it is shorter than its HDF5 header says; copy it again", path);
    }
    refuse(
        "cannot read {} with HDF5 {}.{}: {}. The file is damaged, still open for writing, or from "
        "a newer HDF5; in that case save it without libver='latest'",
        path, H5_VERS_MAJOR, H5_VERS_MINOR, failure.what());
  }
}

}  // namespace lockstep::data
