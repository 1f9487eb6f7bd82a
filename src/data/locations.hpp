#pragma once

#include <string>
#include <vector>

// The value of --data is a comma-separated list of PATH, PATH:ARRAY or PATH+TARGETS, where PATH may
// be a glob pattern. A name that exists as written is never split.

namespace lockstep::data {

struct Location {
  std::string path;
  std::string array;         // of the samples, in a file with several
  std::string targets_path;  // for a file with one array
};

// Parses the list and expands its patterns. Refuses a pattern that matches nothing.
std::vector<Location> locate(const std::string& text);

}  // namespace lockstep::data
