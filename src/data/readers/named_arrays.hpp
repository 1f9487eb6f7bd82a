#pragma once

#include <functional>
#include <string>
#include <vector>

#include "data/readers/readers.hpp"

// Files of named arrays (HDF5, netCDF and .npz): which array is which field.

namespace lockstep::data {

struct ArrayEntry {
  std::string name;            // with its groups: "train/x"
  bool is_coordinate = false;  // it labels an axis of other arrays, as netCDF's x and y often do
  std::string broken_link;     // where the name points, if nothing is there
};

using ArrayEntries = std::vector<ArrayEntry>;
using OpenArray = std::function<ArrayPointer(const std::string& name, Role role)>;

// Picks the samples, further inputs and targets, and opens them.
FileContents choose_arrays(const Location& location, const ArrayEntries& entries,
                           const DataRequest& request, const OpenArray& open);

// unused_arrays.cpp: refuses an array outside `used` that could change the result, and lists the
// others in the notes.
void report_unused_arrays(const std::string& path, const ArrayEntries& entries, const Names& used,
                          const DataRequest& request, FileContents& contents);

// names.cpp

// In lower case: "train/inputIds2" has the words train, input, ids and 2.
Names words_of(const std::string& name);
bool is_input_word(std::string_view word);   // x, images, data, ...
bool is_target_word(std::string_view word);  // y, labels, ...
bool is_split_word(std::string_view word);   // train, test, val, ...

}  // namespace lockstep::data
