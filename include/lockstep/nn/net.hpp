#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/graph/builder.hpp"
#include "lockstep/nn/initial.hpp"
#include "lockstep/nn/model.hpp"

namespace lockstep {

// An unset Initial is PyTorch's default.
struct LayerOptions {
  bool bias = true;
  int64_t groups = 1;  // of a convolution
  Initial initial_weight;
  Initial initial_bias;
};

struct NormOptions {
  float epsilon = 1e-5F;
  double momentum = 0.1;
};

struct NormTensors {
  ValueId weight;
  ValueId bias;
  ValueId mean;  // these two are buffers
  ValueId variance;
};

struct GraphOwner {
  Graph owned;
};

// Builds one graph of a model, from layers with PyTorch's names. A model's first build, for
// training, settles its spec and traits. Later ones find the tensors by name, so they may leave
// some out. A layer's name stays in `layer` for the nodes that follow it.
class Net : GraphOwner, public Builder {
 public:
  Net(const Model& of, GrainShape grain_shape, Mode for_mode);

  bool training() const { return mode == Mode::train; }

  // ---- Inputs and tensors (net.cpp)

  ValueId samples();                 // the grain's first input, f32 {N, ...}
  ValueId images(int64_t min_edge);  // the same, but it refuses samples that are no such images
  // A name that is asked for twice gives one tied tensor. If --freeze matches, it is not trained.
  ValueId parameter(const std::string& name, const Shape& shape, Initial initial);
  ValueId buffer(const std::string& name, const Shape& shape, Initial initial);
  bool is_trained(ValueId tensor) const {
    return graph.values[tensor].region == Region::parameters;
  }

  // ---- Layers (layers.cpp). Those with trained weights tap their output.

  ValueId linear(const std::string& name, ValueId x, int64_t outputs,
                 const LayerOptions& = {});          // x {..., K}
  ValueId head(const std::string& name, ValueId x);  // the last linear layer, to shapes.output
  ValueId conv(const std::string& name, ValueId x, int64_t filters, const WindowDim& slide,
               const LayerOptions& = {.bias = false});
  // If its gain is frozen, it uses its stored statistics in training too.
  ValueId batch_norm(const std::string& name, ValueId x, const NormOptions& = {});
  ValueId batch_norm(const std::string& name, ValueId x, const NormTensors&, const NormOptions&);
  ValueId layer_norm(const std::string& name, ValueId x, bool has_bias = true);
  ValueId max_pool(const std::string& name, ValueId x, const WindowDim& slide);
  ValueId dropout(const std::string& name, ValueId x,
                  double probability);  // the name keys its mask
  ValueId flatten(ValueId x);

  // ---- Losses (losses.cpp). The loss is the sum of all terms over the count of all targets.

  void add_loss(ValueId terms);
  void count_targets(ValueId counts);
  // Each adds its terms and counts its targets. This one returns the outputs of the op.
  std::vector<ValueId> cross_entropy(ValueId logits, ValueId labels, double smoothing);
  // Takes the targets as the next input. For mse and binary cross-entropy a target is a sample.
  void add_recipe_loss(ValueId output);

  // ---- What the trainer learns of the model (net.cpp)

  void record_stats(const std::string& name, const std::vector<ValueId>& operands,
                    float epsilon = 0);
  // Sums element i of x over the global batch into total first + i % count, and returns `first`.
  // Training and evaluation must make the same calls.
  int64_t add_totals(ValueId x, int64_t count = 1);

  const Model& model;
  const ModelRecipe& recipe = model.recipe().model;
  const SampleShapes& shapes = model.shapes();
  const GrainShape grain;
  const Mode mode;

  ModelSpec spec = model.spec();
  ModelTraits traits;
  std::vector<ValueId> extra_outputs;  // for traits.revision, or for traits.calibrated
  std::vector<ValueId> stats;
  std::vector<ValueId> loss_terms;
  bool counts_targets = false;
  int64_t reported_totals = common_totals;
  std::map<std::string, ValueId> tensors;
  std::map<std::string, Initial> initials;

 private:
  ValueId tensor(const std::string& name, const Shape& shape, Initial initial, Region region);
};

}  // namespace lockstep
