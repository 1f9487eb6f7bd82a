// A captured model's inputs, tensors, loss and gradients. lower_graph() adds the ops between them.

#include "import/aten/step_importer.hpp"

#include <algorithm>
#include <cmath>

#include "import/aten/assets.hpp"
#include "import/aten/call.hpp"
#include "import/aten/scores.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

std::string mode_name(Mode mode) {
  switch (mode) {
    case Mode::predict:
      return "predict";
    case Mode::evaluate:
    case Mode::count_for_evaluation:
    case Mode::embed_for_evaluation:
      return "evaluate";
    case Mode::batch_gradient:
    case Mode::batch_train:
      return "batch_train";
    case Mode::batch_evaluate:
      return "batch_evaluate";
    default:
      return "train";
  }
}

bool takes_whole_batch(Mode mode) {
  return mode_name(mode).starts_with("batch_");
}

bool writes_read_data(const AtenGraph& graph) {
  std::vector<bool> reads(graph.nodes.size());
  const auto reads_data = [&](const Reference& value) {
    return value.kind == Reference::Kind::node ? bool(reads[value.index])
                                               : value.kind == Reference::Kind::field;
  };
  for (size_t at = 0; at < reads.size() && !graph.writes.empty(); ++at) {
    for_each_reference(graph.nodes[at].arguments,
                       [&](const Reference& value) { reads[at] = reads[at] || reads_data(value); });
  }
  return std::ranges::any_of(graph.writes, reads_data, &NamedValues::value_type::second);
}

class StepImporter {
 public:
  explicit StepImporter(Net& net) : net_(net), call_(net) {
    call_.net = &net;
    call_.rows = net.grain.rows;
  }

  ValueId build() {
    const AtenGraph& graph = find_graph();
    add_tensors();
    call_.totals = reserve_step_totals(net_, all_);
    note_writes();
    if (!takes_whole_batch(net_.mode) &&
        (net_.mode != Mode::write || net_.traits.writes_read_data)) {
      add_fields();
    }
    add_batch_outputs();
    ValueId prediction = no_value;
    if (net_.mode == Mode::predict) {
      want(graph.outputs[0].second, [&](const Proxy& x) { prediction = predicted(x); });
    } else if (net_.mode == Mode::write) {
      want_writes(graph);
    } else if (!all_.batch_outputs.empty()) {
      want_part_of_batch_loss(graph);
    } else if (net_.has_loss()) {
      want_loss_and_metrics(graph);
    } else {
      want_counts(graph);
    }
    if (net_.training() || net_.mode == Mode::batch_train) {
      want_gradients(graph);
    }
    call_.asserts = call_.asserts || net_.has_loss() || net_.mode == Mode::predict;
    lower_wanted(graph);
    if (net_.gives_scores) {
      add_scores(graph);
    }
    std::vector<ValueId> kept = net_.stats;
    kept.insert(kept.end(), net_.extra_outputs.begin(), net_.extra_outputs.end());
    kept.insert(kept.end(), net_.scored.begin(), net_.scored.end());
    if (prediction != no_value) {
      kept.push_back(prediction);
    }
    remove_dead_nodes(net_.graph, kept);
    return prediction;
  }

 private:
  const AtenGraph& find_graph() const {
    const AtenGraph* graph = all_.find_graph(mode_name(net_.mode), call_.rows);
    if (net_.mode == Mode::predict && (graph == nullptr || graph->outputs.empty())) {
      refuse(
          "the model of this run returns only its loss, so it has nothing to predict. Let it "
          "return "
          "a dict with the predictions too, or predict in PyTorch after lockstep.load(model, run)");
    }
    if (takes_whole_batch(net_.mode)) {
      if (graph == nullptr) {
        refuse(
            "the loss of {0} does not serve a batch of {1}; lower --batch, or export it with "
            "lockstep.export(model, batch, path, batch_loss=f, max_batch={1})",
            net_.recipe.name, call_.rows);
      }
      return *graph;
    }
    const int64_t rows = std::max(call_.rows, net_.model.recipe().grain);
    if (graph == nullptr || rows > all_.grain) {
      refuse(
          "{0} serves grains of up to {1}, not of {2}; lower --grain, or export it with "
          "lockstep.export(model, batch, path, grain={2})",
          net_.recipe.name, all_.grain, rows);
    }
    return *graph;
  }

  // A grain has the inputs and then the targets, each in the file's order.
  void add_fields() {
    const std::vector<bool> is_input = fields_of_prediction(all_);
    for (const bool inputs : {true, false}) {
      for (size_t i = 0; i < fields_.size(); ++i) {
        if (is_input[i] == inputs && (inputs || net_.mode != Mode::predict)) {
          const FieldEntry& field = all_.fields[i];
          fields_[i] =
              call_.proxy(net_.graph.add_input(batched(call_.rows, field.shape), field.dtype));
        }
      }
    }
  }

  // The loss takes the outputs of the whole batch, and a grain's backward pass their gradients.
  void add_batch_outputs() {
    for (size_t i = 0; i < batch_outputs_.size(); ++i) {
      const FieldEntry& output = all_.batch_outputs[i];
      net_.traits.batch_outputs.push_back(
          {.name = output.name, .dtype = output.dtype, .shape = output.shape});
      if (takes_whole_batch(net_.mode) || (net_.training() && is_float(output.dtype))) {
        batch_outputs_[i] =
            call_.proxy(net_.graph.add_input(batched(call_.rows, output.shape), output.dtype));
      }
    }
  }

  // The spec has every tensor of the state, whether or not this graph needs it.
  void add_tensors() {
    using Role = TensorEntry::Role;
    const auto initial = initial_values(net_.model);
    for (const TensorEntry& entry : all_.tensors) {
      ValueId id = no_value;
      if (entry.role == Role::parameter) {
        id = net_.parameter(entry.name, entry.shape, initial(entry));
      } else if (entry.role == Role::frozen || entry.role == Role::buffer) {
        id = net_.buffer(entry.name, entry.shape, initial(entry));
        std::ranges::find(net_.spec.buffers, entry.name, &TensorSpec::name)->frozen =
            entry.role == Role::frozen;
      } else if (entry.role == Role::counter &&
                 std::ranges::count(net_.spec.step_counters, entry.name) == 0) {
        net_.spec.step_counters.push_back(entry.name);
      }
      tensors_[entry.name] = id;
      for (const std::string& alias : entry.aliases) {
        net_.traits.aliases[alias] = entry.name;
      }
    }
  }

  Proxy leaf(const Reference& value) {
    if (value.kind == Reference::Kind::field) {
      if (!fields_[value.index].defined()) {
        refuse("it reads the field {}, which its graph is not given",
               all_.fields[value.index].name);
      }
      return fields_[value.index];
    }
    if (value.kind == Reference::Kind::batch_output) {
      if (!batch_outputs_[value.index].defined()) {
        refuse("it reads {}, which its graph is not given", all_.batch_outputs[value.index].name);
      }
      return batch_outputs_[value.index];
    }
    // The gradients of the batch's outputs have the seed in them already.
    if (value.kind == Reference::Kind::seed && !batch_outputs_.empty() && net_.training()) {
      return importing::scalar(1.0);
    }
    // LossSeed is the gradient of one sample's loss.
    if (value.kind == Reference::Kind::seed) {
      return times_samples(call_.apply(LossSeed{}, {}), all_.sums_losses);
    }
    const TensorEntry& entry = all_.tensors[value.index];
    if (const ValueId id = tensors_.at(entry.name); id != no_value) {
      return call_.cast(call_.proxy(id), entry.dtype);
    }
    if (!constants_.contains(entry.name)) {
      constants_[entry.name] = constant_proxy(call_, captured_->constants.at(entry.name));
    }
    return constants_[entry.name];
  }

  void want(const Reference& value, std::function<void(const Proxy&)> sink) {
    results_.push_back(value);
    sinks_.push_back(std::move(sink));
  }

  void lower_wanted(const AtenGraph& graph) {
    lower_graph(
        call_, graph, results_, [&](const Reference& value) { return leaf(value); },
        [&](size_t i, const Proxy& x) { sinks_[i](x); });
    results_.clear();
    sinks_.clear();
  }

  // A copy, because an output needs memory of its own: one tensor's new value may be another's old
  // one.
  ValueId output_of(const Proxy& x, DType dtype, const Shape& shape) {
    const Proxy shaped = call_.reshape(call_.cast(x, dtype), shape);
    net_.graph.keeps_fp32 = true;
    const ValueId copy = net_.map(Copy{}, call_.value(shaped));
    net_.graph.keeps_fp32 = false;
    return copy;
  }

  void want_part_of_batch_loss(const AtenGraph& graph) {
    const Mode mode = net_.mode;
    call_.asserts = mode != Mode::embed_for_training && mode != Mode::batch_gradient;
    if (mode == Mode::batch_train || mode == Mode::batch_evaluate) {
      want_loss_and_metrics(graph);
      return;
    }
    if (net_.has_loss()) {
      net_.count_targets(net_.constant(0, {1}));  // the graph of the loss counts them
      return;
    }
    for (const FieldEntry& output : all_.batch_outputs) {
      if (mode == Mode::batch_gradient && !is_float(output.dtype)) {
        continue;
      }
      const auto found =
          std::ranges::find(graph.outputs, output.name, &NamedValues::value_type::first);
      if (found == graph.outputs.end()) {
        refuse("a graph of {} lacks {}; export it again", net_.recipe.name, output.name);
      }
      want(found->second, [&, at = net_.extra_outputs.size()](const Proxy& x) {
        net_.extra_outputs[at] = output_of(x, output.dtype, batched(call_.rows, output.shape));
      });
      net_.extra_outputs.push_back(no_value);
    }
  }

  // Only the graph of the prediction names the scores, so it runs beside that of the loss.
  void add_scores(const AtenGraph& evaluation) {
    const AtenGraph* prediction = all_.find_graph("predict", call_.rows);
    const std::optional<size_t> field = scored_field(all_, evaluation, prediction, net_.scoring);
    if (!field) {
      return;
    }
    Proxy scores;
    want(prediction->outputs[0].second, [&](const Proxy& x) { scores = x; });
    call_.asserts = false;
    lower_wanted(*prediction);
    score_prediction(call_, evaluation, scores, fields_[*field]);
  }

  ValueId predicted(const Proxy& x) {
    if (x.rank() == 0 || x.shape[0] != call_.rows) {
      refuse("the model's prediction has no row for each sample");
    }
    return call_.value(call_.cast(x, DType::f32));
  }

  // The step divides gradients and totals by the batch's samples. So a mean over the grain is
  // multiplied by its rows first, and a sum by the whole batch's.
  Proxy times_samples(const Proxy& x, bool is_sum) {
    net_.graph.keeps_fp32 = true;
    const Proxy samples = is_sum ? call_.apply(BatchValue{0}, {})
                                 : importing::scalar(static_cast<double>(call_.rows));
    Proxy product = call_.map(Multiply{}, call_.cast(call_.reshape(x, {}), DType::f32), samples);
    net_.graph.keeps_fp32 = false;
    return product;
  }

  void add_total(int64_t total, const Proxy& x) {
    net_.layer = "loss";
    net_.add_node(AddTotal{total}, {call_.value(call_.reshape(x, {1}))});
  }

  void want_loss_and_metrics(const AtenGraph& graph) {
    net_.count_targets(net_.constant(static_cast<float>(call_.rows), {1}));
    want(graph.loss[0].second,
         [&](const Proxy& x) { add_total(loss_total, times_samples(x, all_.sums_losses)); });
    for (const auto& [name, value] : graph.metrics) {
      want(value, [&, &metric = name](const Proxy& x) {
        const int64_t total = call_.totals.metrics.at(metric);
        add_total(total, times_samples(x, all_.summed_metrics.contains(metric)));
        add_total(total + 1, importing::scalar(static_cast<double>(call_.rows)));
      });
    }
  }

  void want_counts(const AtenGraph& graph) {
    for (const auto& [index, value] : shares_in(graph)) {
      want(value, [&, total = net_.traits.batch_sums.at(index)](const Proxy& x) {
        add_total(total, call_.cast(x, DType::f32));
      });
    }
  }

  void note_writes() {
    for (const AtenGraph& graph : all_.graphs) {
      for (const auto& [name, value] : graph.mode == "train" ? graph.writes : NamedValues()) {
        if (tensors_.at(name) == no_value) {
          refuse("the captured graph writes to the constant {}", name);
        }
        if (std::ranges::count(net_.traits.written, name) == 0) {
          net_.traits.written.push_back(name);
        }
      }
      net_.traits.writes_read_data |= writes_read_data(graph);
    }
  }

  void want_writes(const AtenGraph& graph) {
    const std::vector<std::string>& names = net_.traits.written;
    net_.extra_outputs.resize(names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      const ValueId old = tensors_.at(names[i]);
      const auto take = [this, i, old](const Proxy& x) {
        net_.extra_outputs[i] = output_of(x, DType::f32, net_.shape(old));
      };
      const auto found = std::ranges::find(graph.writes, names[i], &NamedValues::value_type::first);
      if (found == graph.writes.end()) {
        take(call_.proxy(old));
      } else {
        want(found->second, take);
      }
    }
  }

  void want_gradients(const AtenGraph& graph) {
    net_.has_own_gradients = true;
    for (const auto& [name, value] : graph.watched) {
      want(value, [&, &module = name](const Proxy& x) {
        if (is_float(x.dtype) && x.size() > 0) {
          net_.record_stats(module, {call_.value(x)});
        }
      });
    }
    for (const auto& [name, value] : graph.gradients) {
      const ValueId id = tensors_.at(name);
      if (id != no_value && net_.is_trained(id)) {
        want(value, [&, id, &parameter = name](const Proxy& x) {
          net_.add_gradient(parameter,
                            call_.value(call_.reshape(call_.cast(x, DType::f32), net_.shape(id))));
        });
      }
    }
  }

  Net& net_;
  std::shared_ptr<const CapturedModel> captured_ = captured_from(net_.model.assets());
  const Description& all_ = captured_->description;
  Call call_;
  std::vector<Proxy> fields_ = std::vector<Proxy>(all_.fields.size());
  std::vector<Proxy> batch_outputs_ = std::vector<Proxy>(all_.batch_outputs.size());
  std::map<std::string, ValueId> tensors_;  // no_value for a constant
  std::map<std::string, Proxy> constants_;
  std::vector<Reference> results_;
  std::vector<std::function<void(const Proxy&)>> sinks_;  // one for each result
};

}  // namespace

ValueId add_captured_graph(Net& net) {
  return StepImporter(net).build();
}

std::vector<bool> fields_of_prediction(const Description& description) {
  std::vector<bool> is_read(description.fields.size());
  const auto note = [&](const Reference& value) {
    if (value.kind == Reference::Kind::field) {
      is_read[value.index] = true;
    }
  };
  for (const AtenGraph& graph : description.graphs) {
    if (graph.mode != "predict") {
      continue;
    }
    for (const auto& [name, value] : graph.outputs) {
      note(value);
    }
    for (const AtenNode& node : graph.nodes) {
      for_each_reference(node.arguments, note);
    }
  }
  // A model that predicts nothing has no targets.
  if (std::ranges::count(is_read, true) == 0) {
    is_read.flip();
  }
  return is_read;
}

}  // namespace lockstep::aten
