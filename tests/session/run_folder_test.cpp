// What a session does with the files that it finds in its folder.

#include <boost/test/unit_test.hpp>
#include <filesystem>

#include "lockstep/session/session.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;

namespace {

struct FolderOfARun {
  World world;
  Scratch scratch;
  RunFolder folder{scratch.path("run")};
  Recipe recipe = {.model = {.name = "mlp", .hidden = {3}},
                   .data = {.path = write_table("train.csv", 12)},
                   .batch = 4,
                   .grain = 2};
  SessionOptions options = {.folder = folder.path(),
                            .hardware = {.device = DeviceChoice::cpu, .layout = {.threads = 1}},
                            .loop = {.validate_every = 1, .checkpoint_steps = 1}};

  std::string write_table(const std::string& name, int rows) const {
    std::string text = "a,b,label\n";
    for (int row = 0; row < rows; ++row) {
      text += fmt::format("{}.5,0.{},{}\n", row % 2, row * 7 % 10, row % 2);
    }
    return write_file(scratch.path(name), text);
  }

  // Returns the warnings.
  std::vector<std::string> train_to(int64_t steps) {
    recipe.steps = steps;
    Session session(world, recipe, options);
    session.train();
    return session.warnings();
  }

  std::string in_run(const std::string& name) const { return folder.path() + "/" + name; }

  void check_steps(const std::vector<int64_t>& expected) const {
    BOOST_TEST(folder.checkpoint_steps() == expected, boost::test_tools::per_element());
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(run_folders, FolderOfARun)

BOOST_AUTO_TEST_CASE(keep_holds_until_it_is_given_again) {
  options.loop.keep = 5;
  train_to(6);
  options.loop.keep = -1;
  train_to(7);
  check_steps({3, 4, 5, 6, 7});
  options.loop.keep = 0;
  train_to(7);
  options.loop.keep = -1;
  train_to(8);
  check_steps({3, 4, 5, 6, 7, 8});
  options.loop.keep = 1;
  train_to(9);
  check_steps({9});
}

BOOST_AUTO_TEST_CASE(an_older_run_keeps_all_unless_it_was_pruning_to_the_default) {
  const auto keep_of = [](const std::vector<int64_t>& steps, const History& history) {
    RunRecord record = {.step = 8};
    record_keep(record, -1, steps, history);
    return record.keep;
  };
  const History best_at_2 = {.validations = {{.step = 2, .loss = 1}}};
  BOOST_CHECK_EQUAL(keep_of({4, 6, 8}, {}), 0);
  BOOST_CHECK_EQUAL(keep_of({2, 6, 8}, best_at_2), 0);
  BOOST_CHECK_EQUAL(keep_of({4, 5, 6, 8}, best_at_2), 0);
  BOOST_CHECK_EQUAL(keep_of({4, 6, 8}, best_at_2), 3);
}

BOOST_AUTO_TEST_CASE(a_new_run_keeps_every_file_that_it_finds) {
  std::filesystem::create_directories(in_run("checkpoints"));
  std::filesystem::create_directories(in_run("tensorboard"));
  const std::map<std::string, std::string> new_names = {
      {"metrics.jsonl", "metrics.jsonl.original2"},
      {"metrics.jsonl.original", ""},
      {"recipe.ini", "recipe.ini.original"},
      {"recipe.ini.partial", ""},
      {"metrics.jsonl.partial", ""},
      {"best.h5.partial", ""},
      {"checkpoints/step-00000001.h5.partial", ""},
      {".lock_notes", ""},
      {"tensorboard/rewritten", ""},
      {"tensorboard/events.out.tfevents.000001.lockstep",
       "tensorboard.original/events.out.tfevents.000001.lockstep"}};
  for (const auto& [name, new_name] : new_names) {
    write_file(in_run(name), "my " + name);
  }
  options.validation_data = recipe.data.path;
  BOOST_CHECK_EQUAL(train_to(2).size(), 2);
  BOOST_CHECK(train_to(3).empty());
  for (const auto& [name, new_name] : new_names) {
    BOOST_CHECK_EQUAL(read_file(in_run(new_name.empty() ? name : new_name)), "my " + name);
  }
}

BOOST_AUTO_TEST_CASE(a_resume_keeps_what_was_edited) {
  train_to(2);
  std::map<std::string, std::string> edited;
  for (const char* name : {"recipe.ini", "metrics.jsonl", "best.h5"}) {
    edited[name] = read_file(in_run(name)) + "# looks good so far\n";
    write_file(in_run(name), edited[name]);
  }
  write_file(in_run("checkpoints/step-00000000.h5"), "mine");
  train_to(6);
  for (const auto& [name, text] : edited) {
    BOOST_CHECK_EQUAL(read_file(in_run(name + ".original")), text);
  }
  check_steps({0, 4, 5, 6});
}

BOOST_AUTO_TEST_CASE(the_best_for_earlier_validation_data_is_kept_once) {
  options.validation_data = write_table("val.csv", 6);
  train_to(3);
  const std::string best = read_file(folder.best_path());
  const int64_t step = read_checkpoint(folder.best_path()).record.step;
  write_table("val.csv", 5);
  const std::vector<std::string> warnings = train_to(3);
  CHECK_CONTAINS(warnings.at(0), "val.csv");
  train_to(9);
  const std::string kept = in_run(fmt::format("best-step-{:08}.h5", step));
  BOOST_CHECK(read_file(kept) == best);
  BOOST_CHECK(!std::filesystem::exists(kept + "2"));
  BOOST_CHECK_GT(read_checkpoint(folder.best_path()).record.step, 3);
}

BOOST_AUTO_TEST_CASE(data_under_the_name_of_a_record_is_refused) {
  std::filesystem::create_directory(folder.path());
  recipe.data.path = write_table("run/metrics.jsonl", 12);
  CHECK_CONTAINS(error_of([&] { train_to(1); }), "would overwrite its own data");
}

BOOST_AUTO_TEST_CASE(no_step_after_a_write_to_the_data_is_saved) {
  options.validation_data = write_table("val.csv", 6);
  train_to(1);
  recipe.steps = 4;
  for (const auto& [name, rows] : {std::pair("train.csv", 12), std::pair("val.csv", 6)}) {
    Session session(world, recipe, options);
    session.step();
    write_table(name, rows + 1);
    CHECK_CONTAINS(error_of([&] { session.save(); }, ExitCode::failure), name);
    write_table(name, rows);
    BOOST_CHECK_THROW(session.train(), DataTouched);
    check_steps({1});
  }
  BOOST_CHECK(train_to(4).empty());
}

BOOST_AUTO_TEST_SUITE_END()
