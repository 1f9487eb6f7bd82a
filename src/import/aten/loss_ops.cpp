// Softmax and the negative log-likelihood. One after the other they become a CrossEntropy, which
// stores neither the log-probabilities nor their gradient.

#include <algorithm>

#include "import/aten/layer_ops.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

enum LossReduction { no_reduction, mean_reduction, sum_reduction };  // PyTorch's numbers

// The arguments self, target, weight, reduction and ignore_index of a loss or its backward op.
class ClassTargets {
 public:
  ClassTargets(Call& c, size_t first)
      : c_(c), scores_(c.tensor(first)), reduction_(c.integer(first + 3)) {
    if (scores_.rank() == 1) {
      scores_ = c.unsqueeze(scores_, 0);
    }
    rows_ = c.as_rows(scores_, {scores_.axis(1)});
    const Proxy targets = c.reshape(c.cast(c.tensor(first + 1), DType::i64), {rows_.shape[0]});
    const Proxy given = c.proxy(c.value(targets));
    counts_ = c.cast(c.shift(given, -static_cast<double>(c.integer(first + 4))), DType::boolean);
    // To the kernel, -1 is ignored and a label past the classes gives NaN. Clearing the sign bit
    // puts any other negative label past them.
    const Proxy clipped = c.map(Clip{-0x1p30F, 0x1p30F}, given);
    const Proxy checked = c.map(BitwiseAnd{}, clipped, whole(INT32_MAX));
    labels_ = c.cast(c.shift(c.keep_where(c.shift(checked, 1), counts_), -1), DType::i32);
    if (c.has(first + 2)) {
      weights_ =
          c.keep_where(picked(c.reshape(c.tensor(first + 2), {classes()}), labels_), counts_);
    }
  }

  const Proxy& scores() const { return scores_; }
  const Proxy& rows() const { return rows_; }
  int64_t classes() const { return rows_.shape[1]; }
  Proxy labels() const { return c_.proxy(c_.index_value(labels_, classes())); }

  // {rows, classes}, if the scores are their log-softmax.
  std::optional<Proxy> logits() const {
    const std::optional<Node> softmax = produced_by<Softmax>(c_, rows_);
    if (!softmax || !std::get<Softmax>(softmax->op).logarithm || !is_whole_value(c_, rows_) ||
        c_.builder.shape(rows_.base).back() != classes()) {
      return std::nullopt;
    }
    return c_.reshape(c_.proxy(softmax->inputs[0]), rows_.shape);
  }

  Proxy negated_scores() const {
    const Proxy starts = c_.scale(c_.arange(rows_.shape[0]), double(classes()));
    const Proxy is_class = c_.keep_where(c_.less(labels_, whole(classes())), counts_);
    const Proxy places = c_.where(is_class, c_.add(labels_, starts), whole(-1));
    return c_.keep_where(c_.scale(picked(c_.reshape(rows_, {-1}), places), -1), counts_);
  }

  // From each row's loss to the op's output and total_weight.
  Results reduced(const Proxy& unweighted) const {
    const Proxy losses = weighted(unweighted);
    if (reduction_ == no_reduction && c_.tensor(0).rank() > 1) {
      return {losses, scalar(0)};
    }
    const Proxy total = c_.sum(weights_.defined() ? weights_ : c_.cast(counts_, DType::f32), {0});
    const Proxy sum = c_.sum(losses, {0});
    const Proxy loss = reduction_ == mean_reduction ? c_.divide(sum, total) : sum;
    return {loss, total};
  }

  // Of each row's loss, from the backward op's grad_output and total_weight.
  Proxy row_gradients() const {
    const Proxy given = c_.reshape(c_.tensor(0), {-1});
    const Proxy each = reduction_ == mean_reduction ? c_.divide(given, c_.tensor(6)) : given;
    return c_.keep_where(weighted(broadcast(each, labels_.shape)), counts_);
  }

  Proxy like_scores(const Proxy& rows) const { return channels_from_end(c_, rows, scores_.shape); }

 private:
  static Proxy whole(int64_t value) { return scalar(static_cast<double>(value), DType::i64); }

  Proxy weighted(const Proxy& x) const { return weights_.defined() ? c_.multiply(x, weights_) : x; }

  // NaN for a place outside the table.
  Proxy picked(const Proxy& table, const Proxy& places) const {
    const Proxy indices = c_.proxy(c_.index_value(places, table.size()));
    return c_.apply(Gather{}, {table, indices});
  }

  Call& c_;
  Proxy scores_;  // {N, classes, ...}
  int64_t reduction_;
  Proxy rows_;
  Proxy counts_;  // false for an ignored row
  Proxy labels_;
  Proxy weights_;  // by row, if the classes have any
};

// (self, target, weight, reduction, ignore_index) -> output, total_weight
Results likelihood_loss(Call& c) {
  if (c.tensor(1).size() == 0) {
    const Proxy loss = scalar(c.integer(3) == mean_reduction ? NAN : 0);
    return {loss, scalar(0)};
  }
  const ClassTargets targets(c, 0);
  if (const std::optional<Proxy> logits = targets.logits()) {
    const Proxy labels = targets.labels();
    return targets.reduced(c.apply(CrossEntropy{}, {*logits, labels}));
  }
  return targets.reduced(targets.negated_scores());
}

// (grad_output, self, target, weight, reduction, ignore_index, total_weight)
Results likelihood_loss_backward(Call& c) {
  const ClassTargets targets(c, 1);
  const Proxy is_label = c.equal(c.unsqueeze(targets.labels(), 1), c.arange(targets.classes()));
  const Proxy gradients = c.unsqueeze(c.scale(targets.row_gradients(), -1), 1);
  return targets.like_scores(c.keep_where(gradients, is_label));
}

// The gradient of the logits, if dy comes from the likelihood of y = log_softmax(logits, 1) alone.
std::optional<Proxy> cross_entropy_gradient(Call& c, const Proxy& y, const Reference& dy) {
  const EarlierCall backward(c, dy);
  if (c.node->op != "nll_loss_backward.default" && c.node->op != "nll_loss2d_backward.default") {
    return std::nullopt;
  }
  const ClassTargets targets(c, 1);
  const std::optional<Proxy> logits = targets.logits();
  if (!logits || targets.scores().shape[0] != y.shape[0] ||
      !is_same(targets.rows(), c.as_rows(y, {1}))) {
    return std::nullopt;
  }
  const ValueId x = c.value(*logits);
  const std::vector<Node>& nodes = c.builder.graph.nodes;
  const auto forward = std::find_if(nodes.rbegin(), nodes.rend(), [&](const Node& node) {
    return is_one_of<CrossEntropy>(node.op) && node.inputs[0] == x;
  });
  if (forward == nodes.rend()) {
    return std::nullopt;
  }
  const ValueId normaliser = forward->outputs[4];
  const ValueId dloss = c.value(targets.row_gradients());
  const ValueId labels = c.value(targets.labels());
  const Proxy dx = c.proxy(c.builder.apply(CrossEntropyGrad{}, {dloss, x, labels, normaliser}));
  return channels_from_end(c, dx, y.shape);
}

Proxy with_an_axis(Call& c, const Proxy& x) {
  return x.rank() == 0 ? c.unsqueeze(x, 0) : x;
}

// (self, dim, half_to_float)
template <bool logarithm>
Results softmax_along(Call& c) {
  const Proxy x = with_an_axis(c, c.operand(0));
  const int axis = x.axis(c.integer(1));
  return movedim(c.apply(Softmax{logarithm}, {movedim(x, axis, -1)}), -1, axis);
}

// (grad_output, output, dim, input_dtype)
template <bool logarithm>
Results softmax_along_backward(Call& c) {
  const Proxy y = with_an_axis(c, c.operand(1));
  const int axis = y.axis(c.integer(2));
  const auto source = logarithm && axis == 1 ? source_of_argument(c, 0) : std::nullopt;
  if (const auto dx = source ? cross_entropy_gradient(c, y, *source) : std::nullopt) {
    return *dx;
  }
  const Proxy dy = movedim(c.reshape(c.operand(0), y.shape), axis, -1);
  return movedim(c.apply(SoftmaxGrad{logarithm}, {dy, movedim(y, axis, -1)}), -1, axis);
}

}  // namespace

Lowerings loss_lowerings() {
  return {
      {"_softmax.default", softmax_along<false>},
      {"_log_softmax.default", softmax_along<true>},
      {"_softmax_backward_data.default", softmax_along_backward<false>},
      {"_log_softmax_backward_data.default", softmax_along_backward<true>},
      {"nll_loss_forward.default", likelihood_loss},
      {"nll_loss2d_forward.default", likelihood_loss},
      {"nll_loss_backward.default", likelihood_loss_backward},
      {"nll_loss2d_backward.default", likelihood_loss_backward},
  };
}

}  // namespace lockstep::aten
