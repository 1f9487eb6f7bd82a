// A captured model's inputs, tensors, loss and gradients. lower_graph() adds the ops between them.

#include "import/aten/step_importer.hpp"

#include <algorithm>
#include <cmath>

#include "import/aten/assets.hpp"
#include "import/aten/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

std::string mode_name(Mode mode) {
  if (mode == Mode::predict) {
    return "predict";
  }
  return mode == Mode::evaluate ? "evaluate" : "train";
}

class StepImporter {
 public:
  explicit StepImporter(Net& net) : net_(net), call_(net) {
    call_.net = &net;
    call_.rows = net.grain.rows;
  }

  ValueId build() {
    const AtenGraph& graph = find_graph();
    add_fields();
    add_tensors();
    ValueId prediction = no_value;
    if (net_.mode == Mode::predict) {
      want(graph.outputs[0].second, [&](const Proxy& x) { prediction = predicted(x); });
    } else {
      want_loss_and_metrics(graph);
    }
    if (net_.training()) {
      want_gradients(graph);
    }
    lower_graph(
        call_, graph, results_, [&](const Reference& value) { return leaf(value); },
        [&](size_t i, const Proxy& x) { sinks_[i](x); });
    std::vector<ValueId> kept = net_.stats;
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
    fields_.resize(all_.fields.size());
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
        refuse("a prediction reads the target {}", all_.fields[value.index].name);
      }
      return fields_[value.index];
    }
    // LossSeed is the gradient of one sample's loss, and a grain's loss is the mean of its rows'.
    if (value.kind == Reference::Kind::seed) {
      return call_.scale(call_.apply(LossSeed{}, {}), static_cast<double>(call_.rows));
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

  ValueId predicted(const Proxy& x) {
    if (x.rank() == 0 || x.shape[0] != call_.rows) {
      refuse("the model's prediction has no row for each sample");
    }
    return call_.value(call_.cast(x, DType::f32));
  }

  // Totals are divided by the count of targets, which here is that of samples.
  ValueId times_rows(const Proxy& mean) {
    net_.layer = "loss";
    net_.graph.keeps_fp32 = true;
    const Proxy wide = call_.map(Copy{}, call_.cast(call_.reshape(mean, {1}), DType::f32));
    const ValueId sum = call_.value(call_.scale(wide, static_cast<double>(call_.rows)));
    net_.graph.keeps_fp32 = false;
    return sum;
  }

  void want_loss_and_metrics(const AtenGraph& graph) {
    net_.count_targets(net_.constant(static_cast<float>(call_.rows), {1}));
    want(graph.loss[0].second, [&](const Proxy& loss) { net_.add_loss(times_rows(loss)); });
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
  std::vector<Proxy> fields_;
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
