// An imported model's inputs, tensors and loss. convert_graph.cpp adds the ops between them.

#include "import/onnx/model_importer.hpp"

#include <algorithm>

#include "import/onnx/assets.hpp"
#include "import/onnx/node_context.hpp"
#include "import/onnx/scores.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/nn/text_layers.hpp"

namespace lockstep::importing {
namespace {

// Builds the graph for one mode and grain size.
class ModelImporter {
 public:
  explicit ModelImporter(Net& net) : net_(net), ctx_(net) {
    ctx_.net = &net;
    ctx_.rows = net.grain.rows;
    ctx_.fixed_rows = std::max<int64_t>(graph_.inputs[0].shape[0], 0);
    ctx_.statistics = roles_.statistics;
    ctx_.fixed_in_file = roles_.frozen;
  }

  ValueId build() {
    bind(graph_.inputs[0], ctx_.proxy(samples()), {.samples = true});
    for (const Field& field : extra_inputs(net_.recipe, graph_)) {
      const ValueId given = net_.graph.add_input(batched(ctx_.rows, field.shape), field.dtype);
      bind(*std::ranges::find(graph_.inputs, field.name, &OnnxValue::name), ctx_.proxy(given),
           {.samples = true});
    }
    const ValueId output = net_.recipe.loss != Loss::output ? with_recipe_loss()
                           : net_.has_loss()                ? with_own_loss()
                                                            : own_prediction();
    // The spec has every stored tensor, whether or not this graph needs it.
    for (const std::string& name : roles_.stored()) {
      stored_tensor(name);
    }
    std::vector<ValueId> results = net_.stats;
    results.insert(results.end(), net_.scored.begin(), net_.scored.end());
    results.push_back(output);
    remove_dead_nodes(net_.graph, results);
    return output;
  }

 private:
  ValueId samples() {
    if (reads_text(net_.recipe)) {
      return net_.graph.add_input({ctx_.rows, net_.recipe.text.context}, DType::i32);
    }
    const DType dtype = graph_.inputs[0].holds_integers() ? DType::i32 : DType::f32;
    return net_.graph.add_input(batched(ctx_.rows, net_.shapes.input), dtype);
  }

  void bind(const OnnxValue& input, Proxy given, const Dependencies& depends_on) {
    // The data sets the symbolic axes. Axes of extent 1 need not match the file's.
    Shape shape = sample_of(input.shape);
    Shape left = without_ones(sample_of(given.shape));
    const bool is_open = !is_static(shape) && given.rank() == std::ssize(input.shape);
    left = is_open ? sample_of(given.shape) : left;
    auto next = left.begin();
    for (int64_t& extent : shape) {
      if (next != left.end() && (extent == *next || extent < 0)) {
        extent = *next++;
      }
    }
    if (!is_static(shape) || without_ones(shape) != without_ones(sample_of(given.shape))) {
      refuse("the input {} of {} is {} for each sample, but the data has {}", input.name, path_,
             shape_text(sample_of(input.shape)), shape_text(sample_of(given.shape)));
    }
    given = ctx_.reshape(given, batched(ctx_.rows, shape));
    given = ctx_.cast(given, input.dtype().value_or(DType::f32));
    given.depends_on = depends_on;
    ctx_.tensors[input.name] = given;
  }

  ValueId stored_tensor(const std::string& name) {
    const WeightInit initial = [name, file = original_, &model = net_.model](
                                   std::span<float> values, uint64_t) {
      if (!*file) {
        *file = original_file(model);
      }
      std::ranges::copy((*file)->floats(name), values.begin());
    };
    const Shape& shape = graph_.initializers.at(name).shape;
    if (roles_.parameters.contains(name)) {
      return net_.parameter(name, shape, initial);
    }
    const ValueId tensor = net_.buffer(name, shape, initial);
    std::ranges::find(net_.spec.buffers, name, &TensorSpec::name)->frozen =
        roles_.frozen.contains(name);
    return tensor;
  }

  Proxy initializer(const std::string& name) {
    if (!stored_.contains(name)) {
      return constant_of(imported_->file, name);
    }
    const ValueId tensor = stored_tensor(name);
    Proxy weights = ctx_.proxy(tensor);
    weights.depends_on = {.weights = true,
                          .module = net_.is_trained(tensor) ? module_of(name) : ""};
    return weights;
  }

  // As floats, with a row for each sample.
  std::vector<Proxy> outputs(size_t first, size_t end) {
    std::vector<std::string> names;
    for (size_t i = first; i < end; ++i) {
      names.push_back(graph_.outputs[i].name);
    }
    std::vector<Proxy> results =
        convert(ctx_, graph_, path_, names, [&](const auto& name) { return initializer(name); });
    net_.layer = "loss";
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].rank() == 0 || results[i].shape[0] != ctx_.rows) {
        refuse(
            "for {} samples the output {} of {} is {}, but its first axis must be the batch{}",
            ctx_.rows, names[i], path_, shape_text(results[i].shape),
            net_.recipe.loss == Loss::output ? "; compute the loss with reduction=\"none\"" : "");
      }
      results[i] = ctx_.cast(results[i], DType::f32);
    }
    return results;
  }

  ValueId with_recipe_loss() {
    skip_final_activation(ctx_, graph_);
    const Proxy output = outputs(0, 1)[0];
    const Shape sample = sample_of(output.shape);
    const Shape& targets = net_.shapes.output;
    const bool classifies = net_.recipe.loss == Loss::cross_entropy;
    if (reads_text(net_.recipe)) {
      return with_token_loss(output);
    }
    if (classifies && !scores_whole_samples(graph_.outputs[0].shape)) {
      return with_loss_by_position(output);
    }
    const bool fits = classifies ? output.rank() > 1 && scores_whole_samples(output.shape) &&
                                       sample[0] >= targets[0]
                                 : without_ones(sample) == without_ones(targets);
    if (!fits) {
      refuse("{} gives {} for each sample, but the data has {} {}", path_, shape_text(sample),
             classifies ? "this many classes:" : "targets of", shape_text(targets));
    }
    if (net_.recipe.class_axis > 1) {
      refuse("{} gives one score for each class, on axis 1; leave out --class-axis", path_);
    }
    if (classifies) {
      check_softmax_axis(ctx_, graph_, 1);
    }
    return ctx_.value(classifies ? ctx_.reshape(output, {ctx_.rows, -1}) : output);
  }

  ValueId with_token_loss(const Proxy& logits) {
    const int64_t tokens = net_.shapes.output[0];
    if (logits.rank() != 3 || logits.shape[1] != net_.recipe.text.context ||
        logits.shape[2] < tokens) {
      refuse(
          "for text, {} must give {} positions of at least {} logits, one for each token, but "
          "gives {}",
          path_, net_.recipe.text.context, tokens, shape_text(sample_of(logits.shape)));
    }
    if (logits.shape[1] == logits.shape[2] && feature_axis(ctx_, graph_) == 1) {
      refuse_new_run(net_,
                     "for text the tokens' logits must be on the last axis, but the last layer "
                     "puts them on axis 1; end the module in transpose(1, 2)");
    }
    check_softmax_axis(ctx_, graph_, 2);
    const ValueId dense = ctx_.value(logits);
    return net_.has_loss() ? add_token_loss(net_, dense, net_.recipe.label_smoothing > 0) : dense;
  }

  // Scores with an axis of classes, and a label for each position.
  ValueId with_loss_by_position(const Proxy& scores) {
    const Shape& targets = net_.shapes.output;
    const int axis = class_axis_of(ctx_, graph_, scores);
    check_softmax_axis(ctx_, graph_, axis);
    net_.traits.position_classes = scores.shape[axis];
    if (!net_.has_loss()) {
      return ctx_.value(scores);
    }
    const ValueId rows = ctx_.value(ctx_.as_rows(scores, {axis}));
    net_.add_label_loss(rows, targets, [&](ValueId given) {
      return ctx_.index_value(ctx_.proxy(given), scores.shape[axis]);
    });
    return rows;
  }

  ValueId with_own_loss() {
    const bool has_labels = takes_labels(graph_.inputs.back());
    const ValueId given =
        net_.graph.add_input(batched(ctx_.rows, has_labels ? Shape() : net_.shapes.output),
                             graph_.inputs.back().holds_integers() ? DType::i32 : DType::f32);
    bind(graph_.inputs.back(), ctx_.proxy(given), {.samples = true, .loss = true});
    const std::vector<Proxy> results = outputs(0, std::min<size_t>(graph_.outputs.size(), 2));
    net_.graph.keeps_fp32 = true;
    const std::optional<Proxy> counts = counted_positions(results[0]);
    const ValueId losses =
        ctx_.value(counts ? ctx_.reshape(results[0], {-1, 1})
                          : ctx_.mean(ctx_.reshape(results[0], {ctx_.rows, -1}), {1}));
    net_.add_loss(losses);
    net_.count_targets(counts ? ctx_.value(*counts) : net_.constant(1, {ctx_.rows}));
    net_.graph.keeps_fp32 = false;
    if (has_labels && results.size() == 2) {
      const Proxy labels = ctx_.proxy(given);
      const bool ignores = counts && counts->shape == labels.shape;
      count_correct(
          results[1],
          ignores ? ctx_.value(ctx_.where(*counts, labels, scalar(-1, DType::i32))) : given);
    }
    return losses;
  }

  // Where the loss has a value for each label of a cross-entropy, 0 at its ignore_index and 1
  // elsewhere. PyTorch's mean leaves those positions out.
  std::optional<Proxy> counted_positions(const Proxy& loss) {
    std::optional<Proxy> counts;
    for (const NodeContext::Losses& some : ctx_.losses) {
      if (some.has_class_weights && some.values.base == loss.base) {
        refuse_new_run(net_,
                       "with class weights PyTorch divides a batch's loss by the sum of its "
                       "weights, but lockstep by the number of its labels; leave out weight=, and "
                       "multiply the loss by weight[targets], scaled to average 1 over the data");
      }
      if (some.counts.size() == loss.size()) {
        const Proxy own = ctx_.reshape(some.counts, {-1});
        counts = counts ? ctx_.maximum(*counts, own) : own;
      }
    }
    return counts;
  }

  // An output of another width may be an embedding, a rate, or the one logit of two classes.
  void count_correct(const Proxy& output, ValueId labels) {
    const int64_t classes = net_.shapes.output[0];
    const Shape sample = sample_of(output.shape);
    if (sample == Shape{classes}) {
      const ValueId correct = net_.add_node(CrossEntropy{}, {ctx_.value(output), labels})[1];
      net_.add_node(AddTotal{correct_total}, {correct});
      net_.traits.classifies = true;
      net_.score_labels(ctx_.value(output), labels);
    } else if (classes > 2 || element_count(sample) > 1) {
      net_.traits.warnings.push_back(fmt::format(
          "the targets are integers, so they are labels of {} classes, but an output of width {} "
          "gives no accuracy. If it holds class scores, set --classes to its width; if the "
          "targets are counts, export with float targets",
          classes, element_count(sample)));
    }
  }

  ValueId own_prediction() {
    if (graph_.outputs.size() < 2) {
      refuse(
          "{} gives only a loss; to predict, it needs a second output, as lockstep_onnx.export() "
          "adds",
          path_);
    }
    // An exporter may read the batch size off the targets, so they need a stand-in.
    const Shape targets = takes_labels(graph_.inputs.back()) ? Shape() : net_.shapes.output;
    const ValueId stand_in = net_.constant(0, batched(ctx_.rows, targets));
    bind(graph_.inputs.back(), ctx_.proxy(stand_in), {.samples = true});
    const ValueId output = ctx_.value(outputs(1, 2)[0]);
    remove_dead_nodes(net_.graph, {output});
    const auto makes_it = [&](const Node& node) { return node.outputs == std::vector{stand_in}; };
    if (std::ranges::any_of(net_.graph.nodes, makes_it)) {
      refuse("the second output of {} needs the targets, so it is no prediction", path_);
    }
    return output;
  }

  Net& net_;
  NodeContext ctx_;
  const std::string& path_ = net_.recipe.name;
  const std::shared_ptr<const Imported> imported_ = imported_from(net_.model.assets());
  const OnnxGraph& graph_ = imported_->file.graph();
  const Roles& roles_ = imported_->roles;
  const std::set<std::string> stored_ = roles_.stored();
  const std::shared_ptr<std::optional<OnnxFile>> original_ =
      std::make_shared<std::optional<OnnxFile>>();
};

}  // namespace

bool is_static(const Shape& shape) {
  return std::ranges::all_of(shape, [](int64_t extent) { return extent > 0; });
}

bool scores_whole_samples(const Shape& output) {
  return output.size() <= 2 || without_ones({output.begin() + 2, output.end()}).empty();
}

bool takes_labels(const OnnxValue& targets) {
  return targets.holds_integers() && without_ones(sample_of(targets.shape)).empty();
}

Schema extra_inputs(const ModelRecipe& recipe, const OnnxGraph& graph) {
  Schema fields;
  for (size_t i = 1; i + (recipe.loss == Loss::output ? 1 : 0) < graph.inputs.size(); ++i) {
    const OnnxValue& input = graph.inputs[i];
    fields.push_back({.name = input.name,
                      .dtype = is_float(input.dtype().value()) ? DType::f32 : DType::i32,
                      .shape = sample_of(input.shape)});
  }
  return fields;
}

bool reads_text(const ModelRecipe& recipe) {
  return recipe.text.context > 0;
}

ValueId add_onnx_graph(Net& net) {
  return ModelImporter(net).build();
}

}  // namespace lockstep::importing
