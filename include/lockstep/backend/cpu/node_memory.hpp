#pragma once

#include <cstdint>
#include <string>

namespace lockstep {

struct NodeMemory {
  int64_t bytes = 0;
  bool is_limited = false;  // by a control group, as under Slurm or in a container

  // "this node has 23.5 GiB", or "this job may use 4.0 GiB".
  std::string text() const;
};

// What the processes of this job may use together on this node. Tests give their own `root` folder,
// with proc/ and sys/ below it.
NodeMemory node_memory(const std::string& root = "");

}  // namespace lockstep
