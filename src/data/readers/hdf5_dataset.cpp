#include "data/readers/hdf5_dataset.hpp"

#include <lzf.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "data/file_pool.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/numerics.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;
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

void check_all_chunks_exist(hid_t dataset, const Shape& shape, const Shape& chunk,
                            const std::string& place) {
  double needed = 1;
  for (size_t axis = 0; axis < chunk.size(); ++axis) {
    needed *= static_cast<double>(ceil_div(shape[axis], std::max<int64_t>(chunk[axis], 1)));
  }
  hsize_t written = 0;
  check(H5Dget_num_chunks(dataset, Handle(H5Dget_space(dataset)), &written));
  if (static_cast<double>(written) < needed) {
    refuse("{} has the shape {}, but only {} of its {:.0f} chunks were ever written", place,
           shape_text(shape), written, needed);
  }
}

void check_was_written(hid_t dataset, const Shape& shape, const std::string& place) {
  if (std::ranges::count(shape, 0) == 0 && H5Dget_storage_size(dataset) == 0) {
    refuse("{} has the shape {}, but was never written", place, shape_text(shape));
  }
}

// The library looks for a raw file in the working folder. Writers mostly mean the folder of the
// HDF5 file, which serves too unless the library is to read the values.
std::string find_raw_file(const fs::path& name, const std::string& holder, bool library_reads,
                          const std::string& place) {
  if (const Names folders = prefix_folders("HDF5_EXTFILE_PREFIX", holder); !folders.empty()) {
    return folders[0] / name;
  }
  const fs::path beside = fs::path(holder).parent_path() / name;
  std::error_code unreadable;
  if (!fs::exists(beside, unreadable) || fs::equivalent(beside, name, unreadable)) {
    return name;
  }
  if (library_reads || fs::exists(name, unreadable)) {
    refuse(
        "{} keeps its values in {}, which could be in the working folder or beside it; set "
        "HDF5_EXTFILE_PREFIX to the folder, or to '${{ORIGIN}}' for the latter",
        place, name.string());
  }
  return beside;
}

// The values of a dataset with external storage, which lie in ranges of raw files.
StoragePointer external_storage(hid_t dataset, hid_t creation, bool library_reads,
                                const std::string& place, Names& files) {
  auto needed = static_cast<hsize_t>(H5Dget_storage_size(dataset));
  std::vector<StorageRange> ranges;
  for (int index = 0; index < H5Pget_external_count(creation) && needed > 0; ++index) {
    char name[4096] = {};
    off_t offset = 0;
    hsize_t bytes = 0;
    check(H5Pget_external(creation, index, sizeof(name) - 1, name, &offset, &bytes));
    bytes = std::min(bytes, needed);
    needed -= bytes;
    const std::string path = find_raw_file(name, holding_file(dataset), library_reads, place);
    if (std::error_code unreadable; !fs::exists(path, unreadable)) {
      refuse("{} keeps its values in {}, which is missing; restore it", place, path);
    }
    const StoragePointer raw = open_pooled_file(path);
    if (offset < 0 || offset > raw->size() || bytes > static_cast<hsize_t>(raw->size() - offset)) {
      refuse("{} is truncated: {} needs {} bytes of it from byte {}, but it has {}", path, place,
             bytes, offset, raw->size());
    }
    ranges.push_back({raw, offset, static_cast<int64_t>(bytes)});
    files.push_back(path);
  }
  return concatenate(std::move(ranges));
}

// The library takes 0.5 MiB for each open file. Guarded by hdf5::Lock, and never destroyed, because
// closing a handle needs that lock.
HandlePool<Handle>& dataset_pool() {
  static auto* pool = new HandlePool<Handle>(32);
  return *pool;
}

// Chunked or compact; or any other dataset that a virtual one maps.
class StoredDataset final : public LibraryDataset {
 public:
  StoredDataset(Handle dataset, hid_t creation, DatasetPath path, Names& files)
      : path_(std::move(path)), stamps_{FileStamp(path_.file)} {
    shape = hdf5::shape_of(dataset);
    slabs.assign(shape.size(), 4096);
    const size_t known_files = files.size();
    if (H5Pget_layout(creation) == H5D_CHUNKED) {
      std::vector<hsize_t> chunk(shape.size());
      check(H5Pget_chunk(creation, static_cast<int>(chunk.size()), chunk.data()));
      slabs.assign(chunk.begin(), chunk.end());
      check_filters(creation, path_.place());
      check_all_chunks_exist(dataset, shape, slabs, path_.place());
    } else if (H5Pget_external_count(creation) > 0) {
      external_storage(dataset, creation, true, path_.place(), files);
    } else {
      check_was_written(dataset, shape, path_.place());
    }
    const bool rows_are_whole = H5Pget_layout(creation) != H5D_CHUNKED ||
                                std::equal(slabs.begin() + 1, slabs.end(), shape.begin() + 1);
    if (!shape.empty() && rows_are_whole && H5Pget_nfilters(creation) == 0) {
      slabs[0] = 1;
    }
    if (const std::string holder = holding_file(dataset); holder != path_.file) {
      stamps_.emplace_back(holder);
    }
    for (size_t at = known_files; at < files.size(); ++at) {
      stamps_.emplace_back(files[at]);
    }
    dataset_pool().insert(this, std::move(dataset));
  }

  ~StoredDataset() override {
    const hdf5::Lock lock;
    dataset_pool().erase(this);
  }

  void read(hid_t type, hid_t in_memory, hid_t in_file, void* out) const override {
    hdf5::reading(path_.place(),
                  [&] { check(H5Dread(handle(), type, in_memory, in_file, H5P_DEFAULT, out)); });
    use_default_float_environment();  // HDF5 may have loaded a filter's plugin
  }

 private:
  hid_t handle() const {
    if (const Handle* open = dataset_pool().find(this)) {
      return *open;
    }
    std::ranges::for_each(stamps_, &FileStamp::check_unchanged);
    return dataset_pool().insert(this, open_hdf5_dataset(hdf5::open_file(path_.file), path_.name));
  }

  DatasetPath path_;
  std::vector<FileStamp> stamps_;
};

class LibraryArray final : public Array {
 public:
  LibraryArray(ArrayHeader stated, DatasetPointer dataset)
      : Array(std::move(stated)), dataset_(std::move(dataset)) {}

  void read(int axis, int64_t first, int64_t count, std::byte* out) const override {
    Shape slice = header.shape;
    slice[axis] = count;
    const std::vector<hsize_t> extents(slice.begin(), slice.end());
    std::vector<hsize_t> start(slice.size());
    start[axis] = first;
    hdf5::reading(header.place, [&] {
      const Handle in_file = simple_space(header.shape);
      check(H5Sselect_hyperslab(in_file, H5S_SELECT_SET, start.data(), nullptr, extents.data(),
                                nullptr));
      dataset_->read(hdf5::native_type(header.dtype), simple_space(slice), in_file, out);
    });
  }

  // A small array, such as a shard's labels, is cached whole, so that its file is opened once.
  int64_t slab(int axis) const override {
    return bytes() <= 16 << 10 ? header.shape[axis] : dataset_->slabs[axis];
  }

 private:
  DatasetPointer dataset_;
};

}  // namespace

void register_lzf_filter() {
  [[maybe_unused]] static const int64_t registered = check(H5Zregister(&lzf_filter));
}

Handle open_hdf5_dataset(hid_t file, const std::string& name) {
  // With the chunk cache off, HDF5 reads one row of an uncompressed chunk, not the whole chunk.
  const Handle access(H5Pcreate(H5P_DATASET_ACCESS));
  check(H5Pset_chunk_cache(access, 0, 0, 1));
  return Handle(H5Dopen2(file, name.c_str(), access));
}

std::string holding_file(hid_t object) {
  std::string path(check(H5Fget_name(object, nullptr, 0)), '\0');
  check(H5Fget_name(object, path.data(), path.size() + 1));
  return path;
}

Handle simple_space(const Shape& shape) {
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  return Handle(H5Screate_simple(static_cast<int>(shape.size()), extents.data(), nullptr));
}

DatasetPointer library_dataset(Handle dataset, const DatasetPath& path, Names& files, int depth) {
  files.push_back(holding_file(dataset));
  const Handle creation(H5Dget_create_plist(dataset));
  if (H5Pget_layout(creation) == H5D_VIRTUAL) {
    return virtual_dataset(dataset, creation, path.place(), files, depth);
  }
  return std::make_shared<StoredDataset>(std::move(dataset), creation, path, files);
}

ArrayPointer hdf5_array(Handle dataset, const DatasetPath& path, ArrayHeader header,
                        const StoragePointer& storage, Names& files) {
  const Handle creation(H5Dget_create_plist(dataset));
  if (H5Pget_layout(creation) != H5D_CONTIGUOUS) {
    header.big_endian = false;  // the library converts
    return std::make_shared<LibraryArray>(std::move(header),
                                          library_dataset(std::move(dataset), path, files, 0));
  }
  // Contiguous values are read directly from the file, which avoids HDF5's global lock.
  const std::string holder = holding_file(dataset);
  files.push_back(holder);
  if (H5Pget_external_count(creation) > 0) {
    return raw_array(std::move(header),
                     external_storage(dataset, creation, false, path.place(), files), 0);
  }
  check_was_written(dataset, header.shape, header.place);
  return raw_array(std::move(header), holder == path.file ? storage : open_pooled_file(holder),
                   static_cast<int64_t>(H5Dget_offset(dataset)));
}

}  // namespace lockstep::data
