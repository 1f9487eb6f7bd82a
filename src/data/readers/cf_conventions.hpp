#pragma once

#include <map>
#include <string>
#include <vector>

#include "data/readers/readers.hpp"

// The attributes by which netCDF's CF conventions pack values and mark gaps. Plain HDF5 files use
// them too.

namespace lockstep::data {

struct CfAttribute {
  DType dtype = DType::f64;  // of the numbers, as stored
  std::vector<double> numbers;
  std::string text;
};

using CfAttributes = std::map<std::string, CfAttribute>;

inline constexpr const char* cf_attribute_names[] = {"scale_factor",  "add_offset",  "_FillValue",
                                                     "missing_value", "valid_range", "valid_min",
                                                     "valid_max",     "_Unsigned"};

// The values that `stored` stands for. Reading a gap refuses it, except in the floats of a captured
// model, which get NaN. In a netCDF file, values that were never written are gaps even without an
// attribute. What was done is added to `notes`.
ArrayPointer apply_cf_conventions(ArrayPointer stored, const CfAttributes& attributes,
                                  bool is_netcdf, Role role, const DataRequest& request,
                                  Names& notes);

}  // namespace lockstep::data
