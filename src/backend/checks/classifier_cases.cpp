// The end of a network, as a GPU pads and fuses it.

#include "lockstep/backend/checks/op_checks.hpp"

#include "lockstep/core/format.hpp"

namespace lockstep {
namespace {

// The loss, and beside it the gradient that a training graph would take from a LossSeed.
ValueId seeded_loss(OpCaseBuilder& builder, ValueId logits, float smoothing) {
  const Shape shape = builder.shape(logits);
  const ValueId labels = builder.labels(shape[0], shape[1]);
  const ValueId loss = builder.checked(CrossEntropy{smoothing}, {logits, labels});
  const ValueId normaliser = builder.graph.outputs.back();
  const ValueId seed = builder.apply(LossSeed{{shape[0]}}, {});
  builder.checked(CrossEntropyGrad{smoothing}, {seed, logits, labels, normaliser});
  return loss;
}

void add_seeded_losses(Cases& cases) {
  for (const int64_t classes : {10, 2101, 8200}) {
    OpCaseBuilder builder(fmt::format("loss and gradient of {} classes", classes));
    const ValueId logits = builder.scale(builder.input({5, classes}), 8);
    cases.push_back(builder.finish(seeded_loss(builder, logits, classes == 2101 ? 0 : 0.1F)));
  }
}

void add_odd_heads(Cases& cases) {
  for (const bool transposed : {false, true}) {
    OpCaseBuilder builder(transposed ? "odd layers, weights {out, in}"
                                     : "odd layers, weights {in, out}");
    const auto linear = [&](ValueId x, int64_t outputs) {
      const int64_t inputs = builder.shape(x)[1];
      const ValueId weight =
          builder.parameter(transposed ? Shape{outputs, inputs} : Shape{inputs, outputs});
      const ValueId product = builder.times_matrix(x, weight, transposed);
      return builder.add(product, builder.parameter({outputs}));
    };
    const ValueId hidden = builder.scale(linear(builder.input({6, 65}), 67), 0.03125);
    const ValueId logits = linear(hidden, 69);
    builder.checked(View{{3}, {1}}, {builder.checked(ActivationStats{}, {logits})});
    cases.push_back(builder.finish(seeded_loss(builder, logits, 0.1F)));
    cases.back().constants.stats = StatsScope::whole;
  }
}

void add_tied_table(Cases& cases) {
  OpCaseBuilder builder("a table that is looked up twice and gives the logits");
  const ValueId table = builder.parameter({67, 8});
  const ValueId source = builder.apply(Gather{}, {table, builder.integers({9}, DType::i32, 0, 5)});
  const ValueId target = builder.apply(Gather{}, {table, builder.integers({9}, DType::i32, 3, 67)});
  const ValueId logits = builder.times_matrix(builder.multiply(source, target), table, true);
  OpCase op_case = builder.finish(seeded_loss(builder, logits, 0));
  std::erase(op_case.graph.outputs, op_case.gradients.at(0).gradient);  // so that it can be fused
  cases.push_back(op_case);
}

}  // namespace

void add_classifier_cases(Cases& cases) {
  add_seeded_losses(cases);
  add_odd_heads(cases);
  add_tied_table(cases);
}

}  // namespace lockstep
