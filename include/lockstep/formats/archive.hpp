#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "lockstep/formats/atomic_file.hpp"
#include "lockstep/formats/lazy_tensor.hpp"

// An archive is a plain HDF5 file whose 512-byte user block holds a hash of all that follows.
// The hash is checked before HDF5 sees a byte, so damage never reaches the library. Tensors are
// written and read in pieces, so an archive may be larger than the memory.

namespace lockstep {

// By name, the file that holds a tensor under that same name: HDF5's external links.
using Links = std::map<std::string, std::string>;

struct ArchiveFields {
  std::map<std::string, int64_t> numbers;     // attributes of the root group
  std::map<std::string, std::string> labels;  // short fixed-length string attributes of the root
  std::map<std::string, std::string> texts;   // fixed-length string datasets, of any size
  Links links;                                // which read_archive() does not follow
};

struct Archive {
  ArchiveFields fields;
  // Named by their path, as "model/fc1.weight", and sorted. They keep the file open, so they can
  // still be read once it is removed.
  std::vector<LazyTensor> tensors;
};

// Atomic, and safe to call from any thread. The same content gives the same bytes.
void write_archive(const std::string& path, const ArchiveFields& fields,
                   std::vector<LazyTensor> tensors, const WriteProgress& progress = {});

// Looks only at the first bytes, so it is also true for a damaged archive.
bool is_archive(const std::string& path);

// Refuses a file that is missing, truncated, changed, or no archive, and says which.
Archive read_archive(const std::string& path);

}  // namespace lockstep
