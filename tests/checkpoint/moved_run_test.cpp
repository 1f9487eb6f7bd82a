#include "lockstep/checkpoint/moved_run.hpp"

#include <boost/test/unit_test.hpp>
#include <filesystem>

#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;

namespace {

using Prefer = MovedInputs::Prefer;

// The folder "old" holds a run and its inputs, and "new" is a copy of it.
struct CopiedProject {
  Scratch scratch;
  RunRecord stored = record_in("old");

  CopiedProject() {
    for (const std::string project : {"old/", "new/"}) {
      std::filesystem::create_directories(scratch.path(project + "data"));
      for (const char* name : {"data/a1.h5", "data/x.npy", "data/y.npy", "net.onnx", "bpe.json"}) {
        write_file(scratch.path(project + name), "");
      }
    }
    write_file(scratch.path("outside.h5"), "");
  }

  RunRecord record_in(const std::string& project) const {
    const std::string at = scratch.path(project);
    RunRecord record;
    record.recipe.data.path = fmt::format("{0}/data/a*.h5:/set/x,{0}/data/x.npy+{0}/data/y.npy,{1}",
                                          at, scratch.path("outside.h5"));
    record.recipe.model.name = at + "/net.onnx";
    record.recipe.model.text.tokenizer = at + "/bpe.json";
    record.validation_data = at + "/data/";
    record.relative_paths = paths_relative_to(at + "/runs/a/", record);
    return record;
  }

  void check_finds(const std::string& project, const std::string& folder, Prefer prefer) const {
    const MovedInputs moved(stored, scratch.path(folder));
    const RunRecord expected = record_in(project);
    BOOST_CHECK_EQUAL(recipe_text(moved.recipe(stored.recipe, prefer)),
                      recipe_text(expected.recipe));
    BOOST_CHECK_EQUAL(moved.path(stored.validation_data, prefer), expected.validation_data);
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(moved_runs, CopiedProject)

BOOST_AUTO_TEST_CASE(a_copy_reads_its_own_inputs_unless_the_user_names_the_old_ones) {
  check_finds("new", "new/runs/a", Prefer::new_place);
  check_finds("old", "new/runs/a", Prefer::old_place);
  std::filesystem::remove_all(scratch.path("old"));
  check_finds("new", "new/runs/a", Prefer::old_place);
}

BOOST_AUTO_TEST_CASE(a_run_that_moved_alone_reads_the_old_inputs) {
  check_finds("old", "elsewhere/runs/a", Prefer::new_place);
}

BOOST_AUTO_TEST_CASE(a_run_of_format_2_is_followed_once_its_data_is_gone) {
  stored.relative_paths.clear();
  check_finds("old", "new/runs/a", Prefer::new_place);
  std::filesystem::remove_all(scratch.path("old"));
  check_finds("new", "new/runs/a", Prefer::new_place);
}

BOOST_AUTO_TEST_SUITE_END()
