#include <boost/test/unit_test.hpp>
#include <filesystem>

#include "lockstep/report/logs.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;

namespace {

// The event file of a released run of 12 steps, in a folder of its own.
struct ReleasedEvents {
  Scratch scratch;
  std::string folder = scratch.path("tensorboard");
  std::string first_file = folder + "/events.out.tfevents.000001.lockstep";
  std::string released =
      read_file("tests/fixtures/format-2/tensorboard/events.out.tfevents.000001.lockstep");

  std::string left_after_resuming(const std::string& bytes, int64_t step) const {
    std::filesystem::create_directories(folder);
    write_file(first_file, bytes);
    open_tensorboard_log(folder, {.start_step = step, .keeps_validation = true}, "recipe");
    return read_file(first_file);
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(event_files, ReleasedEvents)

BOOST_AUTO_TEST_CASE(a_resume_keeps_a_released_file_up_to_its_step) {
  BOOST_CHECK(left_after_resuming(released, 12) == released);
  size_t last_size = 0;
  for (int64_t step = 0; step <= 12; ++step) {
    const std::string left = left_after_resuming(released, step);
    BOOST_CHECK(released.starts_with(left));
    BOOST_CHECK_GT(left.size(), last_size);
    last_size = left.size();
  }
}

BOOST_AUTO_TEST_CASE(a_resume_drops_a_truncated_record) {
  BOOST_CHECK(left_after_resuming(released + released.substr(0, 20), 12) == released);
}

BOOST_AUTO_TEST_SUITE_END()
