#pragma once

#include <functional>
#include <string>
#include <vector>

#include "data/readers/readers.hpp"

// The conventional names of arrays, files and classes.

namespace lockstep::data {

// Picks the inputs and targets among the arrays of an HDF5 or .npz file, and opens them.
FileContents choose_arrays(const std::string& path, const std::vector<std::string>& names,
                           const ArrayChoice& choice,
                           const std::function<ArrayPointer(const std::string&)>& open);

// The names that the targets may have, for samples named "train-images" or "X_test.npy".
std::vector<std::string> target_names_for(const std::string& name);

// Sorts bytewise, as torchvision does; but "2" before "10" where all names are whole numbers.
void sort_class_names(std::vector<std::string>& names);

// "a, b, c", cut short where there are many.
std::string name_list(const std::vector<std::string>& names);

}  // namespace lockstep::data
