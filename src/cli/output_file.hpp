#pragma once

#include <string>
#include <vector>

#include "lockstep/checkpoint/checkpoint.hpp"

namespace lockstep {

enum class OutputKind { predictions, weights, packed_data, page };

Setting overwrite_setting(bool& overwrite);

// The input files of a run, where they were and where they have moved with it. `path` names the
// run's folder or one of its checkpoints.
std::vector<std::string> inputs_of_run(const RunRecord& run, const std::string& path);

// Refuses an output that is not named, whose folder is missing, or that would overwrite one of
// `inputs` or a run's own file. Without `overwrite`, only an earlier output of the same kind may be
// replaced.
void check_output(const std::string& out, OutputKind kind, bool overwrite,
                  const std::vector<std::string>& inputs);

// Lets check_output() recognise the finished file, until it is edited.
void mark_output(const std::string& out, OutputKind kind);

}  // namespace lockstep
