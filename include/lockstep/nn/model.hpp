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
#include "lockstep/core/metric.hpp"
#include "lockstep/graph/model_spec.hpp"

namespace lockstep {

struct Graph;
struct Architecture;

enum class Mode {
  train,      // forward and backward, into the sums; its outputs are the taps, then the revision's
  evaluate,   // forward with the running statistics, into the totals
  predict,    // forward with the running statistics, to one output; it takes no targets
  calibrate,  // forward on the first grain, to the first values of ModelTraits::calibrated
};

// Of one sample.
struct SampleShapes {
  Shape input;
  Shape output;  // {classes} for a classifier, and else the targets'
};

// A change that a model makes to its own state after an update, such as replacing unused codes.
struct Revision {
  int64_t every = 0;  // updates; 0 for never
  // `outputs` holds those of every grain of the global batch, in order. It runs on every rank.
  std::function<void(std::span<const double> totals, const GrainOutputs& outputs, const ModelSpec&,
                     ModelState&)>
      apply;
};

// A parameter as people think of it, for the monitor: a correlation rather than its logit.
struct ParameterView {
  std::string name;
  std::string parameter;
  std::function<double(double)> shown;
  std::vector<double> thresholds;  // the monitor counts the values above each
};

// All that a model tells the trainer, which therefore needs no case for any one model.
struct ModelTraits {
  std::vector<std::string> monitored_layers;  // in the order of the forward pass
  std::vector<std::function<std::vector<Metric>(std::span<const double> totals)>> reporters;
  std::vector<ParameterView> views;
  std::vector<std::string> calibrated;  // tensors whose first values depend on the data
  Revision revision;
  std::map<std::string, std::string> aliases;  // second names of tied tensors, and their first
  std::string head;         // how the names of the last layer's tensors start; empty if it has none
  bool classifies = false;  // it counts correct predictions
  std::vector<std::string> warnings;
};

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

  // The model's own figures, from the totals of a step or a validation.
  std::vector<Metric> metrics(std::span<const double> totals) const;

  // From the seed, or from the model's file. It has no optimizer slots.
  ModelState initial_state() const;

  // Brings the names and shapes of weights that other programs saved into the model's.
  void adapt_weights(std::vector<NamedTensor>& tensors) const;

 private:
  const Architecture* architecture_;
  Recipe recipe_;
  SampleShapes shapes_;
  Assets assets_;
  ModelSpec spec_;
  ModelTraits traits_;
};

}  // namespace lockstep
