#pragma once

#include <filesystem>
#include <string>

namespace lockstep {

// Unlike std::filesystem::exists, it is true for a link to nothing.
inline bool is_path_taken(const std::string& path) {
  std::error_code missing;
  return exists(std::filesystem::symlink_status(path, missing));
}

// `path`, or else the first of PATH2, PATH3 and so on that is not taken.
inline std::string unused_path(const std::string& path) {
  std::string unused = path;
  for (int copy = 2; is_path_taken(unused); ++copy) {
    unused = path + std::to_string(copy);
  }
  return unused;
}

}  // namespace lockstep
