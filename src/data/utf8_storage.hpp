#pragma once

#include <string>

#include "data/array.hpp"

namespace lockstep::data {

// The text of a file as valid UTF-8, perhaps after a byte-order mark. `encoding` is the value of
// --encoding. Refuses text that is not valid in it or has NUL, naming the line and that option.
StoragePointer as_utf8(StoragePointer text, const std::string& path, const std::string& encoding);

}  // namespace lockstep::data
