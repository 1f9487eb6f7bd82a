#pragma once

#include <functional>
#include <string>
#include <vector>

#include "data/array.hpp"

// Each returns what `work` does, or what it did for a SharedWork. The result must follow from the
// recipe, `what` and the files.

namespace lockstep::data {

std::string text_once(const std::string& what, const std::vector<std::string>& paths,
                      const std::function<std::string()>& work);
StoragePointer file_once(const std::string& what, const std::vector<std::string>& paths,
                         const std::function<StoragePointer()>& work);

}  // namespace lockstep::data
