#pragma once

#include <memory>
#include <optional>

#include "data/readers/named_arrays.hpp"

// The data of a captured model (SampleKind::fields). Its files are read in one of two ways:
//
//   By name     Each field is the array of its name, as stored. binding.cpp finds the arrays,
//               field_source.cpp joins the files, field_matching.cpp compares shapes and types with
//               the model's, field_scan.cpp computes the fingerprint, field_transforms.cpp scales
//               and augments, and field_dataset.cpp makes the grains.
//   As arrays   A model of x and y also takes whatever the built-in models take, with their
//               scaling. array_adapter.cpp converts those grains to the model's types.
//
// binding.cpp chooses between the two. A run keeps its first choice for all later data.

namespace lockstep::data {

std::unique_ptr<Dataset> open_fields(const DataRequest& request);

// Opens the array of each field's name as FileContents::extra_inputs. That stays empty for a file
// which is to be read as arrays.
FileContents bind_fields(const Location& location, const ArrayEntries& entries,
                         const DataRequest& request, const OpenArray& open);

// detect_format.cpp: nullopt unless the location is an HDF5, netCDF or .npz file.
std::optional<FileContents> open_named_arrays(const Location& location, const DataRequest& request);

}  // namespace lockstep::data
