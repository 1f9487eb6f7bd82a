#include "lockstep/backend/cpu/cpu.hpp"

#include <boost/test/unit_test.hpp>
#include <filesystem>
#include <map>

#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

NodeMemory memory_with(const std::map<std::string, std::string>& files) {
  const test::Scratch root;
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root.path(name)).parent_path());
    test::write_file(root.path(name), text);
  }
  return node_memory(root.path(""));
}

}  // namespace

BOOST_AUTO_TEST_SUITE(memory_of_a_node)

BOOST_AUTO_TEST_CASE(the_least_limit_of_any_group_above_counts) {
  const NodeMemory memory = memory_with({{"proc/self/cgroup", "0::/job:1/step/task\n"},
                                         {"sys/fs/cgroup/job:1/memory.max", "1048576\n"},
                                         {"sys/fs/cgroup/job:1/step/memory.max", "2097152\n"},
                                         {"sys/fs/cgroup/job:1/step/task/memory.max", "max\n"}});
  BOOST_CHECK_EQUAL(memory.bytes, 1 << 20);
  CHECK_CONTAINS(memory.text(), "this job may use 1");
}

BOOST_AUTO_TEST_CASE(a_container_finds_its_version_1_group_at_the_top) {
  const NodeMemory memory =
      memory_with({{"proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/docker/abc\n0::/\n"},
                   {"sys/fs/cgroup/memory/memory.limit_in_bytes", "4194304\n"}});
  BOOST_CHECK_EQUAL(memory.bytes, 4 << 20);
}

BOOST_AUTO_TEST_CASE(without_a_limit_it_is_the_installed_memory) {
  const NodeMemory memory =
      memory_with({{"proc/self/cgroup", "4:memory:/\n"},
                   {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"}});
  BOOST_CHECK_EQUAL(memory.bytes, memory_with({}).bytes);
  CHECK_CONTAINS(memory.text(), "this node has");
}

BOOST_AUTO_TEST_SUITE_END()
