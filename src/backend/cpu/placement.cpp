#include "backend/cpu/placement.hpp"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <iterator>

#include "lockstep/backend/cpu/cpu.hpp"

namespace lockstep::cpu {
namespace {

constexpr int max_cores = 8 * CPU_SETSIZE;
using CoreSet = cpu_set_t[max_cores / CPU_SETSIZE];

// A refusal costs only speed, so it is ignored.
void bind_to(const std::vector<int>& cores) {
  CoreSet set = {};
  for (const int core : cores) {
    CPU_SET_S(core, sizeof(set), set);
  }
  sched_setaffinity(0, sizeof(set), set);
}

// Each node's folder has an entry for each of its cores. Nodes with none of `cores` are left out.
std::vector<std::vector<int>> cores_by_node(const std::vector<int>& cores,
                                            const std::string& root) {
  std::vector<std::vector<int>> nodes;
  std::error_code no_numa;
  for (const auto& node :
       std::filesystem::directory_iterator(root + "/sys/devices/system/node", no_numa)) {
    std::vector<int> own;
    std::ranges::copy_if(cores, std::back_inserter(own), [&](int core) {
      return std::filesystem::exists(node.path() / ("cpu" + std::to_string(core)), no_numa);
    });
    if (!own.empty()) {
      nodes.push_back(std::move(own));
    }
  }
  std::ranges::sort(nodes);
  return nodes;
}

}  // namespace

Placement::Placement(int workers, const std::vector<int>& cores, const std::string& root)
    : workers_(workers) {
  // A rank with fewer workers than cores may share them with others, which would all choose alike.
  if (workers >= std::ssize(cores)) {
    node_cores_ = cores_by_node(cores, root);
  }
  int64_t all = 0;
  for (const std::vector<int>& own : node_cores_) {
    all += std::ssize(own);
  }
  int64_t passed = 0;
  for (const std::vector<int>& own : node_cores_) {
    passed += std::ssize(own);
    node_ends_.push_back(static_cast<int>(passed * workers / all));
  }
}

std::vector<Team> Placement::teams(int count) const {
  const std::vector<int> ends =
      count < std::ssize(node_ends_) || node_ends_.empty() ? std::vector{workers_} : node_ends_;
  std::vector<Team> teams;
  int first = 0;
  for (size_t node = 0; node < ends.size(); first = ends[node++]) {
    // Its share of the teams that are left, keeping one for each later node.
    const int workers = ends[node] - first;
    const int left = count - static_cast<int>(teams.size());
    const int most = left - static_cast<int>(ends.size() - node - 1);
    const int own = std::min<int>(most, ceil_div(left * workers, workers_ - first));
    for (int i = 0; i < own; ++i) {
      const int leader = first + i * workers / own;
      teams.push_back({leader, first + (i + 1) * workers / own - leader});
    }
  }
  return teams;
}

int Placement::first_worker_on_node_of(int worker) const {
  const auto end = std::ranges::upper_bound(node_ends_, worker);
  return end == node_ends_.begin() ? 0 : *std::prev(end);
}

std::vector<int> Placement::cores_of(int worker) const {
  if (node_cores_.size() < 2) {
    return {};
  }
  return node_cores_[std::ranges::upper_bound(node_ends_, worker) - node_ends_.begin()];
}

NodeBinding::NodeBinding(const Placement& placement, int worker) {
  if (const std::vector<int> cores = placement.cores_of(worker); !cores.empty()) {
    before_ = allowed_cores();
    bind_to(cores);
  }
}

NodeBinding::~NodeBinding() {
  if (!before_.empty()) {
    bind_to(before_);
  }
}

}  // namespace lockstep::cpu

std::vector<int> lockstep::allowed_cores() {
  cpu::CoreSet set = {};
  sched_getaffinity(0, sizeof(set), set);
  std::vector<int> cores;
  for (int core = 0; core < cpu::max_cores; ++core) {
    if (CPU_ISSET_S(core, sizeof(set), set)) {
      cores.push_back(core);
    }
  }
  return cores;
}

// Threads gain most from grains of their own. But of the splits that need equally many rounds, the
// one with the fewest teams leaves the fewest threads waiting in the last.
int64_t lockstep::cpu_teams(int64_t threads, int64_t grains) {
  return grains > threads ? ceil_div(grains, ceil_div(grains, threads))
                          : std::max<int64_t>(grains, 1);
}
