#pragma once

#include <map>
#include <string>

#include "lockstep/checkpoint/checkpoint.hpp"

// Finds the inputs of a run that was moved or copied together with them. A path may have the syntax
// of --data.

namespace lockstep {

// For RunRecord::relative_paths.
std::map<std::string, std::string> paths_relative_to(const std::string& folder,
                                                     const RunRecord& record);

class MovedInputs {
 public:
  // `folder` is where the run of `stored` is now.
  MovedInputs(const RunRecord& stored, const std::string& folder);

  // Where a file exists in both places: a copy of a run reads its own copy of the data, but a path
  // that the user gives means what it says.
  enum class Prefer { new_place, old_place };

  std::string path(const std::string& text, Prefer prefer) const;
  Recipe recipe(Recipe recipe, Prefer prefer) const;

 private:
  std::map<std::string, std::string> new_places_;  // by old path; only those that exist
};

}  // namespace lockstep
