#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/graph/builder.hpp"
#include "lockstep/nn/model.hpp"

namespace lockstep {

// Fills a tensor with its initial values. The random key comes from the seed and the tensor's name.
using WeightInit = std::function<void(std::span<float> values, uint64_t key)>;

WeightInit constant_init(float value);
WeightInit uniform_init(float bound);  // between -bound and bound
WeightInit normal_init(double stddev);

struct LayerOptions {
  bool bias = true;
  int64_t groups = 1;       // of a convolution
  bool transposed = false;  // a linear layer's weight is {inputs, outputs}, as in GPT-2
  WeightInit weight_init;   // if unset, PyTorch's default
  WeightInit bias_init;
};

struct NormOptions {
  float epsilon = 1e-5F;
  double momentum = 0.1;
};

struct NormTensors {
  ValueId weight;
  ValueId bias;
  ValueId mean;  // the running statistics, which are buffers
  ValueId variance;
};

// How many labels or outputs a sample's targets hold: each value of a vector, or each channel of an
// image.
inline int64_t target_columns(const Shape& sample) {
  return sample.size() == 1 || sample.size() > 2 ? sample[0] : 1;
}

// What a model's code is written against: Builder's ops, plus named tensors, layers and losses.
// Architecture::build is called with a new Net for each graph, that is, for each mode and grain
// shape; models/cnn.cpp is a short example. The first call, in Mode::train, defines the model's
// spec and traits. Later calls look tensors up by name, and may leave some out.
class Net : public Builder {
 public:
  Net(const Model& of, GrainShape grain_shape, Mode for_mode);

  // ---- What to build

  const Model& model;
  const ModelRecipe& recipe = model.recipe().model;
  const SampleShapes& shapes = model.shapes();
  const GrainShape grain;
  const Mode mode;  // evaluate, for Mode::score
  const bool gives_scores;

  bool training() const { return mode == Mode::train; }
  bool has_loss() const { return mode == Mode::train || mode == Mode::evaluate; }

  // ---- Inputs and tensors (net.cpp)

  ValueId samples();                 // the grain's first input, f32 {N, ...}
  ValueId images(int64_t min_edge);  // the same, but refuses samples that are not {C, H, W}
  // Asking twice for a name gives one tied tensor. A parameter that --freeze matches is a buffer.
  ValueId parameter(const std::string& name, const Shape& shape, WeightInit init);
  ValueId buffer(const std::string& name, const Shape& shape, WeightInit init);
  bool is_trained(ValueId tensor) const {
    return graph.values[tensor].region == Region::parameters;
  }

  // ---- Layers (layers.cpp). Tensors get PyTorch's names, such as NAME.weight. NAME also stays in
  // Builder::layer, and labels the nodes that follow. Trained layers call record_stats().

  ValueId linear(const std::string& name, ValueId x, int64_t outputs, const LayerOptions& = {});
  ValueId head(const std::string& name, ValueId x);  // the last linear layer, to shapes.output
  ValueId conv(const std::string& name, ValueId x, int64_t filters, const WindowDim& window,
               const LayerOptions& = {.bias = false});
  // A batch norm whose weight is frozen uses its running statistics in training too.
  ValueId batch_norm(const std::string& name, ValueId x, const NormOptions& = {});
  ValueId batch_norm(const std::string& name, ValueId x, const NormTensors&, const NormOptions&);
  // Moves the running statistics in `own` by a BatchNorm's mean and variance, of `count` values.
  void track_moments(const NormTensors& own, double momentum, ValueId mean, ValueId variance,
                     int64_t count);
  ValueId layer_norm(const std::string& name, ValueId x, bool has_bias = true);
  ValueId max_pool(const std::string& name, ValueId x, const WindowDim& window);
  // `name` keys the random mask, so renaming a dropout changes the result.
  ValueId dropout(const std::string& name, ValueId x, double probability);
  ValueId flatten(ValueId x);

  // ---- A loss of the model's own (loss.cpp, recipe_loss.cpp): the sum of all terms over the count
  // of all targets. A model that counts no targets gets the recipe's --loss on its output instead.

  void add_loss(ValueId terms);
  void count_targets(ValueId counts);
  // Calls both of the above, and returns the outputs of the CrossEntropy op.
  std::vector<ValueId> cross_entropy(ValueId logits, ValueId labels, double smoothing);

  // The recipe's cross-entropy, with its weights and mixing. It adds the targets as inputs, each of
  // `labels` a sample. `as_indices` turns such an input into a label for each row of `logits`.
  void add_label_loss(ValueId logits, const Shape& labels,
                      const std::function<ValueId(ValueId)>& as_indices);

  // For Mode::score. Labels go with scores {rows, classes}, and other targets have their shape.
  void score_labels(ValueId scores, ValueId labels);
  void score_values(ValueId scores, ValueId targets);

  // For a model that brings its own backward pass, and then sets `has_own_gradients`.
  void add_gradient(const std::string& parameter, ValueId gradient);

  // ---- Monitoring and metrics (net.cpp)

  // Adds an ActivationStats op with these operands, which the monitor reports as layer `name`.
  void record_stats(const std::string& name, const std::vector<ValueId>& operands,
                    float epsilon = 0);
  // Sums element i of x over the global batch into total first + i % count, and returns `first`,
  // for use in traits.reporters. Training and evaluation must make the same calls.
  int64_t add_totals(ValueId x, int64_t count = 1);
  // The same in two parts, for totals that not every graph adds to.
  int64_t reserve_totals(int64_t count) {
    return std::exchange(reported_totals_, reported_totals_ + count);
  }

  // ---- Results of the build. The layers fill these in, and a model may add to them.

  ModelSpec spec = model.spec();
  ModelTraits traits;
  std::vector<ValueId> stats;          // the outputs of record_stats()
  std::vector<ValueId> extra_outputs;  // for traits.post_update_hook, calibrated or written
  bool has_own_gradients = false;
  Scoring scoring;
  std::vector<ValueId> scored;  // the outputs of Mode::score

 private:
  friend class Model;

  // Builder needs its graph before the members of Net exist.
  Net(std::unique_ptr<Graph> target, const Model& of, GrainShape grain_shape, Mode for_mode);

  ValueId add_forward(const Architecture& architecture);
  void add_recipe_loss(ValueId output);
  void add_value_loss(ValueId output);
  int64_t reserve_divisor();
  void add_backward();
  ValueId tensor(const std::string& name, const Shape& shape, WeightInit init, Region region);

  std::unique_ptr<Graph> graph_;
  std::map<std::string, ValueId> tensors_;
  std::map<std::string, WeightInit> initializers_;
  std::vector<ValueId> loss_terms_;
  bool counts_targets_ = false;
  bool has_recipe_loss_ = false;
  int64_t reported_totals_ = common_totals;
};

// A kind of model. To add one, write a file like models/cnn.cpp, and list its function in
// models/architectures.hpp and models/registry.cpp. Only `name` and `build` are required.
struct Architecture {
  std::string name;                  // the value of --model
  std::vector<std::string> options;  // the options of architecture_settings() that it accepts
  SampleKind samples = SampleKind::arrays;
  int64_t small_grain = 2;  // rows of the builds that need only the spec, which no grain affects

  // Adds the inputs and the forward pass, and returns the output.
  ValueId (*build)(Net&) = nullptr;
  // Checks the options and fills in their defaults.
  void (*resolve)(ModelRecipe&) = nullptr;
  // Reads the files that checkpoints must store with the model, such as an ONNX graph.
  void (*add_assets)(const ModelRecipe&, Assets&) = nullptr;
  // Adjusts what the model asks of its data, where that depends on the options or the assets.
  void (*amend_needs)(const ModelRecipe&, const Assets&, DataNeeds&) = nullptr;
  // Converts the names and shapes in an --init-from file to the model's.
  void (*adapt_weights)(const Model&, std::vector<NamedTensor>&) = nullptr;
};

}  // namespace lockstep
