#include "import/aten/scores.hpp"

#include <algorithm>

#include "import/aten/step_importer.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::aten {
namespace {

bool is_named(const AtenNode& node, std::initializer_list<std::string_view> ops) {
  return std::ranges::find(ops, node.op.substr(0, node.op.rfind('.'))) != ops.end();
}

const Reference* first_operand(const AtenNode& node) {
  return node.arguments.empty() ? nullptr : std::get_if<Reference>(&node.arguments[0].value);
}

// The value before the ops that only change its shape or type.
Reference before_views(const AtenGraph& graph, Reference value) {
  while (value.kind == Reference::Kind::node) {
    const AtenNode& node = graph.nodes[value.index];
    if (first_operand(node) == nullptr ||
        !is_named(node, {"view", "_unsafe_view", "squeeze", "unsqueeze", "permute", "_to_copy"})) {
      break;
    }
    value = *first_operand(node);
  }
  return value;
}

// A language model scores each position against the next one's label.
bool shifts_field(const AtenGraph& graph, size_t field) {
  return std::ranges::any_of(graph.nodes, [&](const AtenNode& node) {
    if (!is_named(node, {"slice", "constant_pad_nd", "roll"}) || first_operand(node) == nullptr) {
      return false;
    }
    const Reference source = before_views(graph, *first_operand(node));
    return source.kind == Reference::Kind::field && source.index == field;
  });
}

int64_t ignored_label(const AtenGraph& graph) {
  for (const AtenNode& node : graph.nodes) {
    if (is_named(node, {"nll_loss_forward", "nll_loss2d_forward"}) && node.arguments.size() == 5) {
      const auto* index = std::get_if<Size>(&node.arguments[4].value);
      return index != nullptr ? index->fixed : -1;
    }
  }
  return -1;
}

// A loss that takes a log-softmax has class probabilities as its targets. 0 if it takes none.
int log_softmax_axis(const AtenGraph& graph, int rank) {
  for (const AtenNode& node : graph.nodes) {
    if (is_named(node, {"_log_softmax"}) && node.arguments.size() > 1) {
      const auto* axis = std::get_if<Size>(&node.arguments[1].value);
      return axis != nullptr && axis->fixed > 0 && axis->fixed < rank
                 ? static_cast<int>(axis->fixed)
                 : rank - 1;
    }
  }
  return 0;
}

// The axis without which the scores have the labels' shape: as in PyTorch the second, except for
// sequences. 0 if there is none.
int class_axis(const Shape& scores, const Shape& labels) {
  const int last = static_cast<int>(scores.size()) - 1;
  const auto fits = [&](int axis) {
    Shape rest = scores;
    rest.erase(rest.begin() + axis);
    return scores[axis] > 1 && importing::without_ones(rest) == importing::without_ones(labels);
  };
  if (last < 1) {
    return 0;
  }
  return fits(last) && (last == 2 || !fits(1)) ? last : fits(1) ? 1 : 0;
}

}  // namespace

std::optional<size_t> scored_field(const Description& description, const AtenGraph& evaluation,
                                   const AtenGraph* prediction, Scoring& scoring) {
  if (prediction == nullptr || prediction->outputs.empty() || !description.batch_outputs.empty()) {
    scoring.obstacle = "the model returns no prediction to set against targets";
    return std::nullopt;
  }
  const std::vector<bool> is_input = fields_of_prediction(description);
  std::vector<size_t> targets;
  for (size_t i = 0; i < is_input.size(); ++i) {
    const std::string& name = description.fields[i].name;
    const bool is_usual =
        name == targets_field || name.starts_with("label") || name == "target" || name == "targets";
    if (!is_input[i] && (is_usual || std::ranges::count(is_input, false) == 1)) {
      targets.push_back(i);
    }
  }
  if (targets.size() != 1) {
    scoring.obstacle = "the model has no single field of targets; name it y, labels or targets";
    return std::nullopt;
  }
  scoring.targets_field = description.fields[targets[0]].name;
  if (shifts_field(evaluation, targets[0])) {
    scoring.obstacle =
        fmt::format("the model shifts or cuts {} before its loss; return the metric from the model",
                    scoring.targets_field);
    return std::nullopt;
  }
  const Reference scores = before_views(*prediction, prediction->outputs[0].second);
  scoring.has_probabilities = scores.kind == Reference::Kind::node &&
                              is_named(prediction->nodes[scores.index], {"sigmoid", "_softmax"});
  scoring.ignored_label = ignored_label(evaluation);
  return targets[0];
}

void score_prediction(Call& call, const AtenGraph& evaluation, const Proxy& scores,
                      const Proxy& targets) {
  Net& net = *call.net;
  net.layer = "loss";
  const Proxy floats = call.cast(scores, DType::f32);
  const int softmax_axis =
      scores.shape == targets.shape ? log_softmax_axis(evaluation, scores.rank()) : 0;
  if (softmax_axis > 0) {
    const ValueId rows = call.value(call.as_rows(call.cast(targets, DType::f32), {softmax_axis}));
    const ValueId lines = net.reshape(rows, {net.shape(rows)[0], -1, 1});
    const ValueId labels = net.reshape(net.add_node(Reduce{Combine::maximum}, {lines})[1], {-1});
    net.score_labels(call.value(call.as_rows(floats, {softmax_axis})), labels);
  } else if (importing::without_ones(scores.shape) == importing::without_ones(targets.shape)) {
    const ValueId given = call.value(call.cast(targets, DType::f32));
    net.score_values(call.value(floats), given);
    net.scoring.is_binary = net.scoring.has_values = true;
  } else if (const int axis = class_axis(scores.shape, targets.shape);
             axis > 0 && !is_float(targets.dtype)) {
    const ValueId labels = net.indices(call.value(call.reshape(targets, {-1})));
    net.score_labels(call.value(call.as_rows(floats, {axis})), labels);
  } else {
    net.scoring.obstacle =
        fmt::format("a prediction of {} does not go with {} of {}",
                    shape_text(importing::sample_of(scores.shape)), net.scoring.targets_field,
                    shape_text(importing::sample_of(targets.shape)));
  }
}

}  // namespace lockstep::aten
