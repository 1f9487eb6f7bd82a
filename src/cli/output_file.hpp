#pragma once

#include <string>
#include <vector>

#include "lockstep/checkpoint/checkpoint.hpp"

namespace lockstep {

enum class OutputKind { predictions, weights, packed_data };

Setting overwrite_setting(bool& overwrite);

// Refuses an output that is not named, whose folder is missing, or that would overwrite an input or
// a run's own file. `run` is the run that the command reads, if any; its inputs count too. Without
// `overwrite`, only an earlier output of the same kind may be replaced.
void check_output(const std::string& out, OutputKind kind, bool overwrite,
                  std::vector<std::string> inputs, const RunRecord* run = nullptr);

// Lets check_output() recognise the finished file, until it is edited.
void mark_output(const std::string& out, OutputKind kind);

}  // namespace lockstep
