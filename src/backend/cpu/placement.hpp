#pragma once

#include <string>
#include <vector>

// Which workers share a grain, and on which NUMA node they run.

namespace lockstep::cpu {

// The workers from `leader` to leader + size - 1.
struct Team {
  int leader = 0;
  int size = 1;

  bool operator==(const Team&) const = default;
};

// Gives each node a run of workers, in proportion to its cores.
class Placement {
 public:
  // Tests give their own `root` folder, with sys/ below it.
  Placement(int workers, const std::vector<int>& cores, const std::string& root = "");

  // All workers in `count` teams of about equal size. None crosses the edge of a node, unless there
  // are fewer teams than nodes.
  std::vector<Team> teams(int count) const;

  int first_worker_on_node_of(int worker) const;
  // Those of the worker's node; none if it may run anywhere.
  std::vector<int> cores_of(int worker) const;

 private:
  int workers_;
  std::vector<std::vector<int>> node_cores_;
  std::vector<int> node_ends_;  // one past each node's last worker
};

// While it lives, keeps the calling thread on the worker's node.
class NodeBinding {
 public:
  NodeBinding(const Placement& placement, int worker);
  ~NodeBinding();
  NodeBinding(const NodeBinding&) = delete;
  NodeBinding& operator=(const NodeBinding&) = delete;

 private:
  std::vector<int> before_;
};

}  // namespace lockstep::cpu
