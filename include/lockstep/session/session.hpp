#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/session/memory_plan.hpp"
#include "lockstep/train/trainer.hpp"

// A model on this rank's device, ready to train or to run. The life of a training run is:
//
//   Session session(world, recipe, {.folder = "runs/a"});  // new, or resumed from that folder
//   session.add_observer(console);
//   session.train(deadline);                               // or step() and save(), by hand
//
// A session prints nothing: events go to its observers, and errors are thrown. Every rank makes
// one, and calls the collective functions in the same order.

namespace lockstep {

struct SessionOptions {
  // The run folder. Without one the session writes nothing, so it cannot save() or train().
  std::string folder;
  HardwareOptions hardware;
  // A device to use in place of a new one. It serves one session at a time.
  std::optional<Hardware> shared_hardware;
  LoopOptions loop;
  // If unset, a resumed run keeps its own. If "", there is only the data's held-out part.
  std::optional<std::string> validation_data;
  int64_t log_every = 0;  // steps; 0 logs all
  // If set, a resumed run takes its recipe from this function instead of the constructor.
  std::function<Recipe(const Recipe& stored)> recipe_on_resume;
  bool accept_changes = false;  // of the recipe or the data on a resume; they are then recorded
  // If set, the session starts from rank 0's, not from the folder's newest, and writes nothing. One
  // without tensors stands for the run's first weights.
  std::optional<Checkpoint> replay_from;
};

// Gives the recipe its batch, defaults and absolute paths. Returns how many grains a rank holds at
// once, or 0 to leave that to the device.
int64_t complete_recipe(Recipe& recipe, const Layout& layout);

// Passes each event on to a list of observers, in the order in which they were added.
class Observers : public Observer {
 public:
  void add(Observer& observer) { observers_.push_back(&observer); }

  void stepped(const StepReport& report) override { notify(&Observer::stepped, report); }
  void validated(const Evaluation& result) override { notify(&Observer::validated, result); }
  void note(const std::string& text) override { notify(&Observer::note, text); }
  void warn(const std::string& text) override { notify(&Observer::warn, text); }

 private:
  template <class Event>
  void notify(void (Observer::*method)(const Event&), const Event& event) {
    for (Observer* observer : observers_) {
      (observer->*method)(event);
    }
  }

  std::vector<Observer*> observers_;
};

class Session {
 public:
  // For training: from the folder's newest checkpoint, or else from step 0. Every check comes
  // before the first write, so a refusal leaves the folder as it was. Collective.
  Session(World& world, Recipe recipe, SessionOptions options);
  // For inference, with the weights of rank 0's `checkpoint`. Collective.
  Session(World& world, const Checkpoint& checkpoint, const HardwareOptions& hardware);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // Training. All but the first are collective.

  // `observer` must outlive the calls below.
  void add_observer(Observer& observer) { observers_.add(observer); }
  // One update, with no validation or checkpoint.
  StepReport step() { return trainer().step(); }
  // Returns once the current step's checkpoint is on disk.
  void save() { saving_trainer().save(); }
  // Steps, validates and saves until the last step or a stop, and returns with that step saved.
  // Like save(), it throws if a data file has changed, and DataTouched if one may have.
  Outcome train(const Deadline& deadline = {});
  // Copies the state to the host, loads it again and recompiles: a restart without the disk.
  void reload();

  // Inference, with the current weights.

  // Other samples, prepared as in training: `source` is the recipe's, with another location.
  std::unique_ptr<Dataset> open_data(const DataRecipe& source, DataUse use) const;
  // Collective.
  Evaluation evaluate(const Dataset& data, const Measures& measures = {});
  // Hands the outputs to `sink` on rank 0, in the order of the data. Collective.
  void predict(const Dataset& data, const std::function<void(const Tensor&)>& sink);

  // What the session holds.

  const Model& model() const { return plan_ ? plan_->model : *inference_model_; }
  const RunRecord& record() const { return run_.record; }  // with the recipe and the current step
  const Hardware& hardware() const { return hardware_; }
  RankContext context() const;

  // The rest is for training sessions only.

  const TrainingPlan& plan() const { return plan_.value(); }
  const Layout& layout() const { return options_.hardware.layout; }
  const MemoryPlan& memory_plan() const { return memory_plan_; }
  const std::string& collectives() const { return collectives_; }       // the choice, in words
  const Dataset* validation_data() const { return validation_.get(); }  // may be null
  const RunState& run() const { return run_; }
  std::optional<int64_t> resumed_step() const { return resumed_step_; }
  bool was_already_finished() const {
    return resumed_step_ == run_.record.step && run_.record.is_finished();
  }
  const std::vector<std::string>& warnings() const { return warnings_; }  // of rank 0's set-up
  GrainRunner& runner() { return trainer().runner(); }
  // Of the state on the device. It equals that of a checkpoint saved now. Collective.
  std::string state_hash() const;

 private:
  void inherit(const RunRecord& stored, Recipe& recipe);
  void open_inputs(const Recipe& recipe, const Inheritance& inherited);
  void open_validation_data();
  void hash_files(const RunRecord& stored);
  std::string changed_data_files(const RunRecord& stored, const std::string& fingerprint);
  void record_validation_rules();
  void record_validation(const std::string& fingerprint);
  void make_record(const std::optional<RunRecord>& stored, const std::vector<int64_t>& steps_found);
  void take_folder(const std::vector<int64_t>& steps_found, const std::string& stored_recipe);
  void open_device();
  void allocate_state();
  void make_trainer();
  Trainer& saving_trainer();
  Trainer& trainer() { return trainer_.value(); }

  World& world_;
  SessionOptions options_;
  RunState run_;
  std::optional<int64_t> resumed_step_;
  std::vector<std::string> warnings_;
  std::optional<TrainingPlan> plan_;
  std::optional<Model> inference_model_;  // in place of a plan
  std::unique_ptr<Dataset> validation_;
  int64_t grains_in_flight_ = 0;
  std::unique_ptr<Observer> metrics_log_;  // these two on rank 0
  std::unique_ptr<Observer> tensorboard_log_;
  Observers observers_;
  Hardware hardware_;
  MemoryPlan memory_plan_;
  std::string collectives_;
  std::optional<Trainer> trainer_;  // last, because it refers to most of the above
};

}  // namespace lockstep
