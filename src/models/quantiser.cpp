// The vector quantisation layer, after Simsso's entry to the robust vision challenge.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/optim/optimizer.hpp"
#include "models/architectures.hpp"

namespace lockstep {
namespace {

const std::string quantiser_name = "vq";
const std::string codebook_name = quantiser_name + ".codebook";

Distance norm_of(const VisionRecipe& recipe) {
  if (recipe.distance == "inf") {
    return Distance::infinity;
  }
  return recipe.distance == "1" ? Distance::one : Distance::two;
}

// {N, C, H, W} -> {N * H * W * splits, C / splits}
ValueId split_vectors(Net& net, ValueId x) {
  const int64_t channels = net.shape(x)[1];
  const int64_t splits = net.recipe.vision.splits;
  if (channels % splits != 0) {
    refuse("--vq-splits is {}, but must divide the {} channels of the stem of {}", splits, channels,
           net.recipe.name);
  }
  return net.reshape(net.transpose(x, {0, 2, 3, 1}), {-1, channels / splits});
}

ValueId join_vectors(Net& net, ValueId vectors, const Shape& maps) {
  return net.transpose(net.reshape(vectors, {maps[0], maps[2], maps[3], maps[1]}), {0, 3, 1, 2});
}

// Random input vectors, so that the codes start where the data is. Many vectors are equal, as on a
// plain background, so a little of the codebook's random values is added to separate them.
ValueId initial_codes(Net& net, ValueId vectors, ValueId codebook) {
  RandomSequence random(random_key(net.model.recipe().seed, quantiser_name));
  const int64_t count = net.shape(vectors)[0];
  Tensor drawn = Tensor::zeros(DType::i32, {net.shape(codebook)[0]});
  std::ranges::generate(drawn.as<int32_t>(),
                        [&] { return static_cast<int32_t>(random.below(count)); });
  const ValueId chosen = net.apply(Gather{}, {vectors, net.literal(std::move(drawn))});
  return net.add(chosen, net.scale(codebook, 0.01));
}

// {N, 3}: each sample's three weighted losses. Every sample carries the whole Coulomb loss, so the
// batch mean counts it once, however the batch is split into grains.
ValueId quantiser_losses(Net& net, ValueId distances, ValueId codebook) {
  const VisionRecipe& recipe = net.recipe.vision;
  const int64_t samples = net.grain.rows;
  const ValueId means = net.mean(net.reshape(distances, {samples, -1, 2}), 1, 2);
  const ValueId weights =
      net.literal({2}, {static_cast<float>(recipe.alpha), static_cast<float>(recipe.beta)});
  const ValueId of_vectors = net.multiply(net.reshape(means, {samples, 2}), weights);

  const ValueId apart = net.apply(NearestCode{norm_of(recipe), true}, {codebook, codebook});
  const ValueId coulomb = net.scale(net.sum(net.slice(apart, 1, 0, 1), 0, 1), -recipe.gamma);
  return net.concat({of_vectors, net.broadcast(coulomb, {samples, 1})}, 1);
}

// `usage` counts the vectors that chose each code. It is summed in the order of the codes.
std::vector<Metric> quantiser_metrics(std::span<const double> losses, std::span<const double> usage,
                                      double samples) {
  const double vectors = std::accumulate(usage.begin(), usage.end(), 0.0);
  double used = 0;
  double entropy = 0;
  for (const double count : usage) {
    if (count > 0) {
      used += 1;
      entropy -= count / vectors * elementary::log(count / vectors);
    }
  }
  return {
      {"vq_nearest_loss", {losses[0] / samples}},    {"vq_all_codes_loss", {losses[1] / samples}},
      {"vq_coulomb_loss", {losses[2] / samples}},    {"vq_codes_used", {used}},
      {"vq_perplexity", {elementary::exp(entropy)}}, {"vq_usage", {usage.begin(), usage.end()}}};
}

// The indices of the `count` lowest values, lowest first. Ties go to the lowest index, so the
// result does not depend on the sort's implementation.
template <class Number>
std::vector<int64_t> lowest_indices(std::span<const Number> values, int64_t count) {
  std::vector<int64_t> indices(values.size());
  std::iota(indices.begin(), indices.end(), 0);
  const auto end = indices.begin() + std::min(count, std::ssize(indices));
  std::partial_sort(indices.begin(), end, indices.end(), [&](int64_t a, int64_t b) {
    return values[a] != values[b] ? values[a] < values[b] : a < b;
  });
  return {indices.begin(), end};
}

// Farthest first. Ties go to the earliest in the batch.
std::vector<std::span<const float>> farthest_vectors(const GrainOutputs& grains, int64_t count) {
  std::vector<std::span<const float>> candidates;
  std::vector<float> closeness;
  for (const std::vector<Tensor>& grain : grains) {
    const int64_t depth = grain[0].shape[1];
    for (int64_t index = 0; index < grain[0].shape[0]; ++index) {
      candidates.push_back(grain[0].as<float>().subspan(index * depth, depth));
      closeness.push_back(-grain[1].as<float>()[2 * index]);
    }
  }
  std::vector<std::span<const float>> farthest;
  for (const int64_t index : lowest_indices<float>(closeness, count)) {
    farthest.push_back(candidates[index]);
  }
  return farthest;
}

// Moves the least-used codes to the vectors that lie farthest from any code, and resets their
// optimizer state. The grains' outputs are their vectors {M, D} and distances {M, 2}.
PostUpdateHook code_replacement(const Recipe& recipe, int64_t first_usage) {
  const int64_t count = recipe.model.vision.replaced_codes;
  const std::vector<SlotSpec> slots = optimizer_slots(recipe.optimizer);
  const auto replace = [=](std::span<const double> totals, const GrainOutputs& grains,
                           const ModelSpec& spec, ModelState& state) {
    const TensorSpec& codes = *std::ranges::find(spec.parameters, codebook_name, &TensorSpec::name);
    const std::vector<int64_t> least_used =
        lowest_indices(totals.subspan(first_usage, codes.shape[0]), count);
    const std::vector<std::span<const float>> vectors = farthest_vectors(grains, count);
    for (size_t i = 0; i < vectors.size(); ++i) {
      const int64_t first = codes.offset + least_used[i] * codes.shape[1];
      std::ranges::copy(vectors[i], state.parameters.begin() + first);
      if (!state.average.empty()) {
        std::ranges::copy(vectors[i], state.average.begin() + first);
      }
      for (size_t slot = 0; slot < state.slots.size(); ++slot) {
        std::fill_n(state.slots[slot].begin() + first, codes.shape[1], slots[slot].initial);
      }
    }
  };
  return {recipe.model.vision.replace_every, replace};
}

// `found` holds the outputs of NearestCode.
void add_codebook_loss(Net& net, ValueId vectors, ValueId codebook,
                       const std::vector<ValueId>& found) {
  const ValueId losses = quantiser_losses(net, found[0], codebook);
  const int64_t codes = net.recipe.vision.codes;
  const int64_t first_loss = net.add_totals(losses, 3);
  const int64_t first_usage = net.add_totals(found[2], codes);
  net.traits.reporters.emplace_back([=](std::span<const double> totals) {
    return quantiser_metrics(totals.subspan(first_loss, 3), totals.subspan(first_usage, codes),
                             std::max(totals[targets_total], 1.0));
  });
  // The validation loss leaves these losses out, so that it compares with the plain network's.
  if (!net.training()) {
    return;
  }
  net.add_loss(losses);
  if (net.recipe.vision.replaced_codes > 0) {
    if (!net.is_trained(codebook)) {
      refuse("--vq-replace changes {}, which --freeze holds still; drop one of them",
             codebook_name);
    }
    net.extra_outputs = {vectors, found[0]};
    net.traits.post_update_hook = code_replacement(net.model.recipe(), first_usage);
  }
}

}  // namespace

void resolve_quantiser(VisionRecipe& recipe) {
  if (recipe.codes == 0) {
    for (const Setting& setting : vision_settings(recipe)) {
      if (setting.name.starts_with("vq-") && !setting.print().empty()) {
        refuse("--{} needs --vq-codes, which adds the vector quantisation layer", setting.name);
      }
    }
    return;
  }
  recipe.splits = std::max<int64_t>(recipe.splits, 1);
  recipe.distance = recipe.distance.empty() ? "2" : recipe.distance;
  recipe.alpha = recipe.alpha >= 0 ? recipe.alpha : 0.1;
  recipe.beta = recipe.beta >= 0 ? recipe.beta : 1e-4;
  recipe.gamma = recipe.gamma >= 0 ? recipe.gamma : 1e-6;
  recipe.replaced_codes = std::max<int64_t>(recipe.replaced_codes, 0);
  recipe.replace_every = std::max<int64_t>(recipe.replace_every, 1);
  if (recipe.replaced_codes > recipe.codes) {
    refuse("--vq-replace is {}, but must be at most --vq-codes, which is {}", recipe.replaced_codes,
           recipe.codes);
  }
}

ValueId add_quantiser(Net& net, ValueId x) {
  const VisionRecipe& recipe = net.recipe.vision;
  net.layer = quantiser_name;
  const ValueId vectors = net.detach(split_vectors(net, x));
  const ValueId codebook =
      net.parameter(codebook_name, {recipe.codes, net.shape(vectors)[1]}, uniform_init(1));
  net.traits.calibrated = {codebook_name};
  if (net.mode == Mode::calibrate) {
    net.extra_outputs = {initial_codes(net, vectors, codebook)};
    return x;
  }

  const std::vector<ValueId> found =
      net.add_node(NearestCode{norm_of(recipe)}, {vectors, codebook});
  // Detached, so that frozen layers further on need no backward pass.
  const ValueId nearest = net.apply(Gather{}, {net.detach(codebook), found[1]});
  const ValueId y = net.map(StraightThrough{}, x, join_vectors(net, nearest, net.shape(x)));
  if (net.is_trained(codebook)) {
    net.record_stats(quantiser_name, {y});
  }
  if (net.mode != Mode::predict) {
    add_codebook_loss(net, vectors, codebook, found);
  }
  return y;
}

}  // namespace lockstep
