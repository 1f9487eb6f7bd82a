// BRUNO (Korshunova et al., 2018): a flow takes each image of a sequence to a latent vector, and a
// Student-t process predicts each vector from those before it.

#include <cmath>
#include <numbers>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"
#include "models/architectures.hpp"
#include "models/student_process.hpp"

namespace lockstep {
namespace {

// A Real NVP flow (Dinh, Sohl-Dickstein and Bengio).
class Flow {
 public:
  explicit Flow(Net& net) : net_(net), recipe_(net.recipe.flow) {}

  // From x {images, ...} in [0, 1) to z {images, D}.
  ValueId forward(ValueId x) {
    images_ = net_.shape(x)[0];
    x = logit(x);
    if (recipe_.conv_filters > 0) {
      x = conv_couplings(x);
    }
    return dense_couplings(net_.reshape(x, {images_, -1}));
  }
  // {images, 1}, of the Jacobian from pixel levels to z.
  ValueId log_determinant() const { return log_determinant_; }

 private:
  ValueId sum_by_image(ValueId x) { return net_.sum(net_.reshape(x, {images_, -1}), 1, 2); }

  // logit(u), with u = (1 - a) x + a / 2. 1 - u is computed likewise from 1 - x, which is exact.
  ValueId logit(ValueId x) {
    constexpr double a = 1e-5;
    net_.layer = "logit";
    const auto log_of_inner = [&](ValueId value) {
      return net_.map(Log{}, net_.shift(net_.scale(value, 1 - a), a / 2));
    };
    const ValueId log_u = log_of_inner(x);
    const ValueId log_rest = log_of_inner(net_.shift(net_.scale(x, -1), 1));
    log_determinant_ = sum_by_image(
        net_.shift(net_.scale(net_.add(log_u, log_rest), -1), elementary::log((1 - a) / 256)));
    return net_.subtract(log_u, log_rest);
  }

  // Weight normalisation, W = g V / |V|. The factor scales the product, so W is never materialised.
  // A convolution with a square kernel, or a linear layer if `kernel` is 0.
  ValueId weight_normed(const std::string& name, ValueId x, int64_t outputs, int64_t kernel) {
    net_.layer = name;
    const int64_t inputs = net_.shape(x)[1];
    const Shape shape =
        kernel > 0 ? Shape{outputs, inputs, kernel, kernel} : Shape{outputs, inputs};
    const Shape by_output = kernel > 0 ? Shape{outputs, 1, 1} : Shape{outputs};
    const ValueId direction = net_.parameter(name + ".weight_v", shape, normal_init(0.05));
    // With one input the direction is a sign. Its gradient would be rounding noise, which RMSProp
    // would blow up until the sign flips.
    const ValueId v = element_count(shape) == outputs ? net_.detach(direction) : direction;
    ValueId weight =
        net_.reshape(net_.parameter(name + ".weight_g", {outputs}, constant_init(1)), by_output);
    ValueId bias =
        net_.reshape(net_.parameter(name + ".bias", {outputs}, constant_init(0)), by_output);
    net_.traits.calibrated.insert(net_.traits.calibrated.end(),
                                  {name + ".weight_g", name + ".bias"});

    const WindowDim window = {.size = kernel, .padding = kernel / 2};
    const ValueId product =
        kernel > 0 ? net_.apply(Conv{{window, window}}, {x, v}) : net_.times_matrix(x, v, true);
    const ValueId squares = net_.sum(net_.reshape(net_.multiply(v, v), {outputs, -1}), 1, 2);
    const ValueId inverse_norm = net_.reshape(net_.map(InverseSqrt{}, squares), by_output);
    if (net_.mode == Mode::calibrate) {
      // Sets g and the bias to give each output mean 0 and variance 1. BatchNorm has the moments.
      const ValueId ones = net_.constant(1, {outputs});
      const auto moments =
          net_.add_node(BatchNorm{}, {net_.multiply(product, inverse_norm), ones, ones});
      weight = net_.reshape(net_.map(InverseSqrt{1e-10F}, moments[2]), by_output);
      bias = net_.scale(net_.multiply(net_.reshape(moments[1], by_output), weight), -1);
      net_.extra_outputs.insert(net_.extra_outputs.end(), {weight, bias});
    }
    const ValueId y = net_.add(net_.multiply(product, net_.multiply(weight, inverse_norm)), bias);
    if (net_.is_trained(direction)) {
      net_.record_stats(name, {y});
    }
    return y;
  }

  // x exp(s) + t, with s = tanh(scale head) and t = shift head. A `mask` keeps x where it is 0.
  ValueId affine(const std::string& name, ValueId x, ValueId features, ValueId mask) {
    const LayerOptions zeros = {.weight_init = constant_init(0), .bias_init = constant_init(0)};
    const Shape shape = net_.shape(x);
    const auto head = [&](const std::string& part) {
      const ValueId y = shape.size() == 4 ? net_.conv(name + part, features, shape[1], {}, zeros)
                                          : net_.linear(name + part, features, shape[1], zeros);
      return mask == no_value ? y : net_.multiply(y, mask);
    };
    const ValueId s = net_.map(Tanh{}, head(".scale"));
    const ValueId t = head(".shift");
    net_.layer = name;
    log_determinant_ = net_.add(log_determinant_, sum_by_image(s));
    return net_.add(net_.multiply(x, net_.map(Exp{}, s)), t);
  }

  // Even and odd elements are kept as two tensors, so no weight is spent on a masked input.
  ValueId dense_couplings(ValueId x) {
    const int64_t width = net_.shape(x)[1];
    if (width < 2) {
      refuse("bruno needs images of at least two values");
    }
    const View halves[] = {{{images_, (width + 1) / 2}, {width, 2}, 0},
                           {{images_, width / 2}, {width, 2}, 1}};
    ValueId parts[] = {net_.apply(halves[0], {x}), net_.apply(halves[1], {x})};
    for (int64_t i = 0; i < recipe_.dense_couplings; ++i) {
      const std::string name = fmt::format("dense.{}", i);
      ValueId features = parts[i % 2];
      int layer = 0;
      for (const int64_t units : net_.recipe.hidden) {
        if (units > 0) {
          features = net_.map(
              Elu{}, weight_normed(fmt::format("{}.fc{}", name, ++layer), features, units, 0));
        }
      }
      parts[1 - i % 2] = affine(name, parts[1 - i % 2], features, no_value);
    }
    const ValueId even = net_.apply(ViewGrad{halves[0], {images_, width}}, {parts[0]});
    return net_.add(even, net_.apply(ViewGrad{halves[1], {images_, width}}, {parts[1]}));
  }

  // The mask is a checkerboard, or half of the channels. It flips with each `turn`.
  ValueId conv_coupling(ValueId x, bool by_channel, int turn) {
    const std::string name = fmt::format("conv.{}", conv_couplings_++);
    net_.layer = name;
    const Shape shape = net_.shape(x);
    const Shape mask_shape = by_channel ? Shape{shape[1], 1, 1} : Shape{shape[2], shape[3]};
    std::vector<float> mask_values(element_count(mask_shape));
    for (int64_t i = 0; i < std::ssize(mask_values); ++i) {
      const int64_t side = by_channel ? 2 * i / shape[1] : i / shape[3] + i % shape[3];
      mask_values[i] = static_cast<float>((side + turn) % 2);
    }
    const ValueId mask = net_.literal(mask_shape, mask_values);
    const ValueId kept = net_.multiply(x, net_.shift(net_.scale(mask, -1), 1));
    const int64_t filters = recipe_.conv_filters;
    ValueId features = net_.map(Elu{}, weight_normed(name + ".input", kept, filters, 1));
    for (int64_t block = 0; block < recipe_.conv_blocks; ++block) {
      const std::string prefix = fmt::format("{}.blocks.{}.conv", name, block);
      const ValueId inner = net_.map(Elu{}, weight_normed(prefix + "1", features, filters, 3));
      features =
          net_.map(Elu{}, net_.add(weight_normed(prefix + "2", inner, filters, 3), features));
    }
    return affine(name, x, features, mask);
  }

  ValueId conv_couplings(ValueId x) {
    const Shape shape = net_.shape(x);
    if (shape.size() != 4 || shape[2] % 2 != 0 || shape[3] % 2 != 0) {
      refuse("--conv-filters needs images of even height and width, but one is {}",
             shape_text(net_.shapes.input));
    }
    const int64_t channels = shape[1];
    for (int turn = 0; turn < 3; ++turn) {
      x = conv_coupling(x, false, turn);
    }
    // Squeeze: each 2x2 square becomes four channels.
    x = net_.reshape(x, {images_, channels, shape[2] / 2, 2, shape[3] / 2, 2});
    x = net_.reshape(net_.transpose(x, {0, 1, 3, 5, 2, 4}),
                     {images_, 4 * channels, shape[2] / 2, shape[3] / 2});
    for (int turn = 0; turn < 3; ++turn) {
      x = conv_coupling(x, true, turn);
    }
    const ValueId factored_out = net_.slice(x, 1, 0, 2 * channels);
    x = net_.slice(x, 1, 2 * channels, 2 * channels);
    for (int turn = 0; turn < 4; ++turn) {
      x = conv_coupling(x, false, turn);
    }
    return net_.concat({factored_out, x}, 1);
  }

  Net& net_;
  const FlowRecipe& recipe_;
  int64_t images_ = 0;
  int conv_couplings_ = 0;
  ValueId log_determinant_ = no_value;
};

// The parameters are unconstrained. v starts at 1, the correlation at 0.1 and nu at 1,000.
StudentProcess add_process(Net& net, int64_t width) {
  const auto raw = [&](const char* name, double start) {
    return net.parameter(name, {width}, constant_init(static_cast<float>(start)));
  };
  const ValueId stddev =
      net.map(Softplus{}, raw("process.v", elementary::log(std::numbers::e - 1)));
  const ValueId correlation = net.map(Sigmoid{}, raw("process.corr", elementary::log(0.1 / 0.9)));
  const ValueId nu = net.shift(net.map(Exp{}, raw("process.nu", elementary::log(998.0))), 2);
  const ValueId variance = net.multiply(stddev, stddev);
  net.traits.views = {
      {"corr", "process.corr", logistic<double>, {0.01, 0.1, 0.2, 0.3, 0.5, 0.7}},
      {"v", "process.v", [](double x) { return elementary::pow(Softplus{}(x), 2.0); }},
      {"nu", "process.nu", [](double x) { return 2 + elementary::exp(x); }}};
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
  Flow flow(net);
  const ValueId latent =
      flow.forward(net.reshape(x, batched(sequences * length, net.shapes.input)));

  net.layer = "process";
  net.graph.keeps_fp32 = true;
  const ValueId z = net.transpose(net.reshape(latent, {sequences, length, width}), {1, 0, 2});
  const ValueId densities = predictive_log_density(net, add_process(net, width), z);
  const ValueId by_image = net.reshape(net.transpose(net.sum(densities, 2, 3), {1, 0, 2}), {-1, 1});
  const ValueId losses =
      net.reshape(net.scale(net.add(by_image, flow.log_determinant()), -1), {sequences, length});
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
