#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "lockstep/data/dataset.hpp"

namespace lockstep {

struct PackResult {
  int64_t samples = 0;
  int64_t bytes = 0;    // of the file
  std::string summary;  // of what was read
  std::string fingerprint;
};

// Called before the file is created and after each few MiB. If it throws, the file is removed.
using PackProgress = std::function<void(int64_t done, int64_t samples)>;

// Streams the request's samples, unscaled and in their order, into contiguous /x and /y of an HDF5
// file, which appears only when it is complete. For prediction there is only /x.
PackResult pack_dataset(const DataRequest& request, const std::string& path, int threads,
                        const PackProgress& progress);

}  // namespace lockstep
