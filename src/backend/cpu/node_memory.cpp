#include "lockstep/backend/cpu/cpu.hpp"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

// A group is bound by the limits of all groups above it. Going up also finds a container's own
// group, which is mounted as the top one whatever its path.
int64_t min_limit(const std::filesystem::path& mount, std::filesystem::path group,
                  const char* file) {
  int64_t least = INT64_MAX;
  for (;; group = group.parent_path()) {
    // A group without a limit holds "max", or a huge number.
    if (int64_t limit = 0;
        std::ifstream(mount / group.relative_path() / file) >> limit && limit > 0) {
      least = std::min(least, limit);
    }
    if (!group.has_relative_path()) {
      return least;
    }
  }
}

// Each line is "ID:CONTROLLERS:PATH". Version 2 of control groups lists no controllers.
int64_t control_group_limit(const std::string& root) {
  const std::filesystem::path mount = root + "/sys/fs/cgroup";
  int64_t least = INT64_MAX;
  std::ifstream file(root + "/proc/self/cgroup");
  std::string id;
  std::string names;
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, names, ':') &&
         std::getline(file, group)) {
    if (names.empty()) {
      least = std::min(least, min_limit(mount, group, "memory.max"));
    } else if (std::ranges::count(split(names, ','), "memory") > 0) {
      least = std::min(least, min_limit(mount / names, group, "memory.limit_in_bytes"));
    }
  }
  return least;
}

}  // namespace

std::string NodeMemory::text() const {
  return (is_limited ? "this job may use " : "this node has ") + bytes_text(bytes);
}

NodeMemory node_memory(const std::string& root) {
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const int64_t limit = control_group_limit(root);
  return {std::min(installed, limit), limit < installed};
}

}  // namespace lockstep
