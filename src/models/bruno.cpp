// BRUNO (Korshunova et al., 2018): a flow takes each image of a sequence to a latent vector, and a
// Student-t process predicts each vector from those before it.

#include <cmath>
#include <numbers>

#include "lockstep/core/error.hpp"
#include "models/architectures.hpp"
#include "models/flow.hpp"
#include "models/student_process.hpp"

namespace lockstep {
namespace {

// The parameters are unconstrained. v starts at 1, the correlation at 0.1 and nu at 1,000.
StudentProcess add_process(Net& net, int64_t width) {
  const auto raw = [&](const char* name, double start) {
    return net.parameter(name, {width}, constant_init(static_cast<float>(start)));
  };
  const ValueId stddev = net.map(Softplus{}, raw("process.v", std::log(std::numbers::e - 1)));
  const ValueId correlation = net.map(Sigmoid{}, raw("process.corr", std::log(0.1 / 0.9)));
  const ValueId nu = net.shift(net.map(Exp{}, raw("process.nu", std::log(998))), 2);
  const ValueId variance = net.multiply(stddev, stddev);
  net.traits.views = {{"corr", "process.corr", logistic<double>, {0.01, 0.1, 0.2, 0.3, 0.5, 0.7}},
                      {"v", "process.v", [](double x) { return std::pow(Softplus{}(x), 2); }},
                      {"nu", "process.nu", [](double x) { return 2 + std::exp(x); }}};
  return {variance, net.multiply(correlation, variance), nu};
}

void report_bits(Net& net, ValueId losses, int64_t length, int64_t width) {
  const int64_t first = net.add_totals(losses, length);
  net.traits.reporters.emplace_back([=](std::span<const double> totals) -> std::vector<Metric> {
    const double nats_per_bit =
        totals[targets_total] * static_cast<double>(width) * std::numbers::ln2;
    Metric by_position = {"bits_per_value_by_place"};
    for (const double total : totals.subspan(first, length)) {
      by_position.values.push_back(total * static_cast<double>(length) / nats_per_bit);
    }
    return {{"bits_per_value", {totals[loss_total] / nats_per_bit}}, by_position};
  });
}

// Returns each image's negative log density, {sequences, length}, in nats.
ValueId build_bruno(Net& net) {
  const int64_t sequences = net.grain.rows;
  const int64_t length = net.recipe.flow.sequence_length;
  const int64_t width = element_count(net.shapes.input);
  const ValueId x =
      net.graph.add_input(batched(sequences, batched(length, net.shapes.input)), DType::f32);
  const Latent latent =
      add_flow(net, net.reshape(x, batched(sequences * length, net.shapes.input)));

  net.layer = "process";
  net.graph.keeps_fp32 = true;
  const ValueId z = net.transpose(net.reshape(latent.z, {sequences, length, width}), {1, 0, 2});
  const ValueId densities = predictive_log_density(net, add_process(net, width), z);
  const ValueId by_image = net.reshape(net.transpose(net.sum(densities, 2, 3), {1, 0, 2}), {-1, 1});
  const ValueId losses =
      net.reshape(net.scale(net.add(by_image, latent.log_determinant), -1), {sequences, length});
  if (net.has_loss()) {
    net.add_loss(losses);
    net.count_targets(net.constant(1, {sequences, length}));
    report_bits(net, losses, length, width);
  }
  net.graph.keeps_fp32 = false;
  return losses;
}

void resolve_bruno(ModelRecipe& recipe) {
  if (recipe.loss != Loss::cross_entropy || recipe.label_smoothing > 0 || recipe.dropout > 0) {
    refuse(
        "bruno's loss is its own density, so it takes no --loss, --label-smoothing or --dropout");
  }
  FlowRecipe& flow = recipe.flow;
  if (flow.conv_blocks >= 0 && flow.conv_filters <= 0) {
    refuse("--conv-blocks needs --conv-filters above 0");
  }
  if (recipe.hidden.empty()) {
    recipe.hidden = {512, 512};
  }
  flow.sequence_length = flow.sequence_length > 0 ? flow.sequence_length : 20;
  flow.dense_couplings = flow.dense_couplings >= 0 ? flow.dense_couplings : 6;
  if (flow.conv_filters > 0 && flow.conv_blocks < 0) {
    flow.conv_blocks = 8;
  }
}

}  // namespace

Architecture bruno_architecture() {
  return {
      .name = "bruno",
      .options = {"hidden", "sequence-length", "dense-couplings", "conv-filters", "conv-blocks"},
      .samples = SampleKind::class_sequences,
      .build = build_bruno,
      .resolve = resolve_bruno};
}

}  // namespace lockstep
