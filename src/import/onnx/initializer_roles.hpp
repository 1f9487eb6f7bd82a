#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "lockstep/formats/onnx.hpp"

namespace lockstep::importing {

// What the initializers of a file are. Those in none of the first three sets are constants. A file
// gives the same roles once the values of the stored tensors are taken out of it.
struct Roles {
  std::set<std::string> parameters;
  std::set<std::string> frozen;      // parameters that are not trained
  std::set<std::string> statistics;  // running means and variances that training moves
  std::set<std::string> buffers;     // constants that the module's state_dict has
  std::map<std::string, std::string> aliases;
  std::vector<std::string> warnings;

  // Of a file that does not state the roles, unless it is marked as accepted:
  std::vector<std::string> faults;  // signs that the exporter changed the module
  std::set<std::string> doubtful;   // parameters that could as well be buffers

  // Those that a run's state holds.
  std::set<std::string> stored() const;
};

// Whether lockstep_onnx.accept() marked the file as the model to train.
bool is_accepted(const OnnxGraph& graph);
inline const std::string accept_advice =
    "To train the file as it is, call lockstep_onnx.accept() on it";

// Such as "a, b, c, d and 3 more".
std::string some_of(const std::set<std::string>& names);

Roles roles_in(const OnnxFile& file, const std::string& origin);

}  // namespace lockstep::importing
