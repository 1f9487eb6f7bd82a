#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/readers/cf_conventions.hpp"
#include "data/readers/named_arrays.hpp"
#include "lockstep/formats/hdf5.hpp"

// The parts of the HDF5 reader. Every function here needs an hdf5::Lock in scope.
//
// Where values are missing, the library returns fill values and no error: for an unwritten chunk,
// a short external file, or a virtual source that it cannot open. So each of these is checked here.

namespace lockstep::data {

// How a dataset is reached. The name may lead through links into another file.
struct DatasetPath {
  std::string file;
  std::string name;

  std::string place() const { return file + (name.starts_with('/') ? ":" : ":/") + name; }
};

// A dataset that only the library can read. It keeps its file open only while it is in recent use.
class LibraryDataset {
 public:
  LibraryDataset() = default;
  LibraryDataset(const LibraryDataset&) = delete;
  LibraryDataset& operator=(const LibraryDataset&) = delete;
  virtual ~LibraryDataset() = default;

  // As H5Dread.
  virtual void read(hid_t type, hid_t in_memory, hid_t in_file, void* out) const = 0;

  Shape shape;
  Shape slabs;  // Array::slab() of each axis
};

using DatasetPointer = std::shared_ptr<const LibraryDataset>;

// ---- hdf5_dataset.cpp

void register_lzf_filter();
hdf5::Handle open_hdf5_dataset(hid_t file, const std::string& name);
// The file that holds an object, which may be the target of an external link.
std::string holding_file(hid_t object);
hdf5::Handle simple_space(const Shape& shape);

// Both add the files that they read to `files`. `depth` counts the virtual datasets above this one.
DatasetPointer library_dataset(hdf5::Handle dataset, const DatasetPath& path, Names& files,
                               int depth);
// `storage` is the content of path.file.
ArrayPointer hdf5_array(hdf5::Handle dataset, const DatasetPath& path, ArrayHeader header,
                        const StoragePointer& storage, Names& files);

// ---- hdf5_virtual.cpp

DatasetPointer virtual_dataset(hid_t dataset, hid_t creation, const std::string& place,
                               Names& files, int depth);
// The folders in an environment variable such as HDF5_VDS_PREFIX. ${ORIGIN} is that of `file`.
Names prefix_folders(const char* variable, const std::string& file);

// ---- hdf5_metadata.cpp

// The datasets and broken links, sorted by name. netCDF-4's bare dimensions are left out.
ArrayEntries hdf5_entries(hid_t file);
ArrayHeader hdf5_header(hid_t dataset, const std::string& place);
CfAttributes hdf5_cf_attributes(hid_t dataset);

}  // namespace lockstep::data
