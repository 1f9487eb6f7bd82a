#include "lockstep/session/session.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <boost/test/unit_test.hpp>
#include <cstdio>
#include <filesystem>

#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

Recipe session_recipe() {
  Recipe recipe = {.model = {.name = "mlp", .hidden = {9}, .dropout = 0.2},
                   .optimizer = {.kind = OptimizerKind::adam},
                   .batch = 8,
                   .grain = 2,
                   .steps = 6};
  recipe.data.path = "synthetic";
  recipe.data.synthetic_samples = 20;
  recipe.data.synthetic_shape = {5};
  return recipe;
}

SessionOptions on_cpu(const std::string& folder = "", int64_t threads = 1) {
  return {.folder = folder,
          .hardware = {.device = DeviceChoice::cpu, .layout = {.threads = threads}}};
}

struct EventCounts : Observer {
  int steps = 0;
  int validations = 0;
  int warnings = 0;
  void stepped(const StepReport& /*report*/) override { ++steps; }
  void validated(const Evaluation& /*evaluation*/) override { ++validations; }
  void warn(const std::string& /*text*/) override { ++warnings; }
};

// Sends standard output and standard error to a file while it lives.
class RedirectedOutput {
 public:
  explicit RedirectedOutput(const std::string& path) {
    const int file = open(path.c_str(), O_WRONLY | O_CREAT, 0600);
    redirect(file, file);
    close(file);
  }
  ~RedirectedOutput() {
    redirect(out_, err_);
    close(out_);
    close(err_);
  }

 private:
  static void redirect(int out, int err) {
    std::fflush(nullptr);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
  }

  int out_ = dup(STDOUT_FILENO);
  int err_ = dup(STDERR_FILENO);
};

struct SessionFixture {
  World world;
  test::Scratch scratch;
  std::string folder = scratch.path("run");

  void save_after(int steps) {
    Session session(world, session_recipe(), on_cpu(folder));
    for (int i = 0; i < steps; ++i) {
      session.step();
    }
    session.save();
    BOOST_CHECK_EQUAL(session.run().saved_hash, session.state_hash());
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(session, SessionFixture)

BOOST_AUTO_TEST_CASE(steps_by_hand_and_a_resume_on_another_layout_give_one_hash) {
  Session by_hand(world, session_recipe(), on_cpu());
  for (int step = 1; step <= 6; ++step) {
    BOOST_CHECK_EQUAL(by_hand.step().step, step);
    if (step == 4) {
      by_hand.reload();
    }
  }

  save_after(2);
  Session resumed(world, session_recipe(), on_cpu(folder, 2));
  BOOST_CHECK(resumed.resumed_step() == 2);
  BOOST_CHECK_NE(resumed.state_hash(), by_hand.state_hash());
  BOOST_CHECK(resumed.train().reason.empty());
  BOOST_CHECK_EQUAL(resumed.run().saved_hash, by_hand.state_hash());
  BOOST_CHECK_EQUAL(resumed.run().history.steps.size(), 6);
}

BOOST_AUTO_TEST_CASE(a_checkpoint_evaluates_and_predicts_like_the_session_that_saved_it) {
  Session training(world, session_recipe(), on_cpu(folder));
  training.train();
  std::vector<std::string> faults;
  Session inference(world, open_run(folder, faults), on_cpu().hardware);
  const auto data = inference.open_data(inference.record().recipe.data, DataUse::evaluation);

  const Evaluation evaluation = inference.evaluate(*data);
  BOOST_CHECK_EQUAL(evaluation.step, 6);
  BOOST_CHECK_EQUAL(evaluation.samples, 20);
  BOOST_CHECK_EQUAL(evaluation.loss, training.evaluate(*data).loss);
  int64_t rows = 0;
  inference.predict(*inference.open_data(inference.record().recipe.data, DataUse::prediction),
                    [&](const Tensor& outputs) { rows += outputs.shape[0]; });
  BOOST_CHECK_EQUAL(rows, 20);
}

BOOST_AUTO_TEST_CASE(a_changed_recipe_is_refused_before_any_write_unless_it_is_accepted) {
  save_after(2);
  const std::string stored_recipe = test::read_file(folder + "/recipe.ini");
  SessionOptions options = on_cpu(folder);
  options.recipe_on_resume = [](Recipe stored) {
    stored.lr.lr = 0.5;
    return stored;
  };
  CHECK_CONTAINS(test::error_of([&] { Session refused(world, {}, options); }), "-> 0.5");
  BOOST_CHECK_EQUAL(test::read_file(folder + "/recipe.ini"), stored_recipe);

  options.accept_changes = true;
  Session accepted(world, {}, options);
  CHECK_CONTAINS(accepted.warnings().at(0), "from step 2");
  BOOST_CHECK_EQUAL(accepted.step().lr, 0.5);
}

BOOST_AUTO_TEST_CASE(a_refused_new_run_leaves_no_folder) {
  SessionOptions options = on_cpu(folder);
  options.validation_data = scratch.path("missing.h5");
  CHECK_CONTAINS(test::error_of([&] { Session refused(world, session_recipe(), options); }),
                 "missing.h5");
  BOOST_CHECK(!std::filesystem::exists(folder));
}

BOOST_AUTO_TEST_CASE(without_a_folder_nothing_can_be_saved) {
  Session session(world, session_recipe(), on_cpu());
  CHECK_CONTAINS(test::error_of([&] { session.save(); }, ExitCode::failure), "run folder");
}

BOOST_AUTO_TEST_CASE(events_and_warnings_go_to_the_observers_and_nothing_is_printed) {
  Recipe recipe = session_recipe();
  recipe.precision = Precision::fp16;
  recipe.data.deviation = {1e-7};  // every forward pass overflows, and so warns
  recipe.steps = 7;
  SessionOptions options = on_cpu(folder);
  options.loop.stop_at_step = 6;
  options.validation_data = "synthetic";
  EventCounts events;
  {
    const RedirectedOutput redirected(scratch.path("output"));
    Session session(world, recipe, options);
    session.add_observer(events);
    session.train();
  }
  BOOST_CHECK_EQUAL(test::read_file(scratch.path("output")), "");
  BOOST_CHECK_EQUAL(events.steps, 6);
  BOOST_CHECK_EQUAL(events.validations, 2);
  BOOST_CHECK_GT(events.warnings, 0);
}

BOOST_AUTO_TEST_SUITE_END()
