#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/readers/readers.hpp"
#include "lockstep/formats/hdf5.hpp"

namespace lockstep::data {

bool is_text(const Storage& storage);
FileContents read_csv(StoragePointer storage, const std::string& path, const DataRequest& request);

// The DataFrame that pandas' to_hdf() wrote to this open file; nullopt for any other file. `key`
// names it, or is empty. The caller holds the HDF5 lock.
std::optional<FileContents> read_pandas_frame(hid_t file, const std::string& path,
                                              const std::string& key, const DataRequest& request);

// Gives all tables of a set the same features: those of the request's schema, or else those that
// their columns call for. Other files stay as they are.
void encode_tables(std::vector<FileContents>& files, const DataRequest& request);

}  // namespace lockstep::data
