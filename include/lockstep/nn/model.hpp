#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "lockstep/config/recipe.hpp"
#include "lockstep/core/assets.hpp"
#include "lockstep/core/grain.hpp"
#include "lockstep/core/schema.hpp"
#include "lockstep/graph/model_spec.hpp"
#include "lockstep/report/events.hpp"

namespace lockstep {

struct Graph;
struct Architecture;

// What a graph computes.
enum class Mode {
  train,               // loss and gradients; it outputs Net::stats, then Net::extra_outputs
  evaluate,            // loss and metrics, with the running statistics
  predict,             // one output, with the running statistics; it takes no targets
  calibrate,           // the initial values of ModelTraits::calibrated, from the run's first grain
  count_for_training,  // only the ModelTraits::batch_sums that training divides by
  count_for_evaluation,  // and those of evaluation
  write,                 // the new values of ModelTraits::written, from the step's first grain
  score,                 // as evaluate, and it outputs what Scoring describes

  // For a loss of the whole batch. The first two output a grain's ModelTraits::batch_outputs, and
  // the others take those of all grains.
  embed_for_training,
  embed_for_evaluation,
  batch_gradient,  // it outputs the gradient of each that is a float, and adds to no sum
  batch_train,     // the loss, the metrics, and the gradients of the loss's own parameters
  batch_evaluate,  // the loss and the metrics
};

// What the metrics can measure. A graph of Mode::score outputs f32 scores {rows, columns}, and then
// either i32 labels {rows} or f32 targets {rows, columns}.
struct Scoring {
  bool has_labels = false;
  bool is_binary = false;   // each target says whether its column applies
  bool has_values = false;  // each score estimates its target
  int64_t columns = 0;
  int64_t rows_per_sample = 1;
  bool has_probabilities = false;  // in place of logits
  int64_t ignored_label = -1;      // beside those that name no column
  std::string targets_field = lockstep::targets_field;
  std::string obstacle = "the model computes its own loss";  // where nothing can be measured
};

// The shapes of one sample.
struct SampleShapes {
  Shape input;
  Shape output;  // {classes} for a classifier, otherwise the target's shape
};

// A hook that edits the model's state after an update, for example to replace unused codes.
struct PostUpdateHook {
  int64_t every = 0;  // updates; 0 for never
  // Runs on every rank. `outputs` has the Net::extra_outputs of all the batch's grains, in order.
  std::function<void(std::span<const double> totals, const GrainOutputs& outputs, const ModelSpec&,
                     ModelState&)>
      apply;
};

// A function of a parameter that the monitor reports too, such as a correlation beside its logit.
struct ParameterView {
  std::string name;
  std::string parameter;
  std::function<double(double)> transform;
  std::vector<double> thresholds;  // the monitor counts the values above each
};

// Everything model-specific that the trainer needs, so that it has no case for any one model.
struct ModelTraits {
  std::vector<std::string> monitored_layers;  // in the order of the forward pass
  // Each computes metrics from the totals that Net::add_totals() requested.
  std::vector<std::function<std::vector<Metric>(std::span<const double> totals)>> reporters;
  std::vector<ParameterView> views;
  std::vector<std::string> calibrated;  // tensors whose initial values depend on the data
  PostUpdateHook post_update_hook;
  // Totals that a pass needs beforehand, summed over its whole batch, such as the valid targets.
  std::vector<int64_t> batch_sums;
  std::vector<std::string> written;  // tensors that the forward pass of training changes
  bool writes_read_data = false;     // if not, the graph of Mode::write has no inputs
  // By a total that counts its failures, what the graphs take for granted.
  std::map<int64_t, std::string> assertions;
  std::map<std::string, std::string> aliases;  // tied tensors: from an alias to the spec's name
  std::string head;         // the name prefix of the last layer's tensors; empty if there is none
  bool classifies = false;  // whether the graph counts correct predictions
  int64_t position_classes = 0;  // where the targets are a label for each position; or else 0
  int64_t divisor_total = targets_total;  // the loss is a mean over this: a count, or weights
  // What a loss of the whole batch takes from each sample; none for a loss that grains can compute.
  // A grain of Mode::train takes, after its fields, the gradient of each that is a float.
  Schema batch_outputs;
  std::vector<std::string> warnings;
};

// An architecture with its recipe and sample shapes. It holds no weights; see ModelState.
class Model {
 public:
  // Refuses samples that the model cannot take.
  Model(const Architecture& architecture, Recipe recipe, SampleShapes shapes, Assets assets = {});

  const Recipe& recipe() const { return recipe_; }
  const SampleShapes& shapes() const { return shapes_; }
  const Assets& assets() const { return assets_; }
  const ModelSpec& spec() const { return spec_; }
  const ModelTraits& traits() const { return traits_; }
  bool classifies() const { return traits_.classifies; }

  Graph graph(const GrainShape& grain, Mode mode) const;
  Shape prediction_shape() const;  // of one sample

  Scoring scoring() const;

  // What the totals' loss and its gradient are divided by: above 0, even without a target.
  double loss_divisor(std::span<const double> totals) const;

  // The model's own metrics, from the totals of a step or a validation.
  std::vector<Metric> metrics(std::span<const double> totals) const;

  // Throws on every rank if these totals show that an assertion failed. `where` names the pass.
  void check_assertions(std::span<const double> totals, const std::string& where) const;

  // From the seed, or from an imported model's file. The state has no optimizer slots.
  ModelState initial_state() const;

  // Converts the names and shapes of weights that other programs saved to the model's.
  void adapt_weights(std::vector<NamedTensor>& tensors) const;

 private:
  void choose_muon_matrices();

  const Architecture* architecture_;
  Recipe recipe_;
  SampleShapes shapes_;
  Assets assets_;
  ModelSpec spec_;
  ModelTraits traits_;
};

}  // namespace lockstep
