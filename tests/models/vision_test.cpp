#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <set>

#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/compiler/passes.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/nn/model.hpp"

using namespace lockstep;

namespace {

const std::vector<std::string> all_but_the_codes = {"conv1.*", "bn1.*", "layer*", "fc.*"};

Model resnet18_with(const std::vector<std::string>& freeze, const VisionRecipe& vision = {}) {
  Recipe recipe = {.model = {.name = "resnet18", .freeze = freeze, .vision = vision}, .batch = 16};
  resolve_model(recipe.model);
  resolve(recipe);
  return make_model(recipe, {{3, 64, 64}, {10}});
}

Schedule training_schedule(const Model& model) {
  return lower(model.graph({2}, Mode::train), {fuse_norm_relu, assign_strides});
}

// The top-level layers that have one of these ops: "layer2" for "layer2.0.conv1".
template <class... Ops>
std::string layers_with(const Schedule& schedule) {
  std::set<std::string> layers;
  for (const Instruction& instruction : schedule.instructions) {
    if (is_one_of<Ops...>(instruction.op)) {
      layers.insert(split(instruction.layer, '.').at(0));
    }
  }
  return join({layers.begin(), layers.end()}, " ");
}

// The instructions of a layer that follow the start of the backward pass.
int64_t backward_instructions(const Schedule& schedule, const std::string& pattern) {
  const auto seed = std::ranges::find_if(
      schedule.instructions, [](const Instruction& next) { return is_one_of<LossSeed>(next.op); });
  BOOST_REQUIRE(seed != schedule.instructions.end());
  return std::count_if(seed, schedule.instructions.end(),
                       [&](const Instruction& next) { return glob_matches(pattern, next.layer); });
}

// The outputs of a grain whose vectors have one value each.
std::vector<Tensor> vectors_at(const std::vector<float>& values,
                               const std::vector<float>& nearest) {
  std::vector<Tensor> outputs = {Tensor::zeros(DType::f32, {std::ssize(values), 1}),
                                 Tensor::zeros(DType::f32, {std::ssize(values), 2})};
  for (size_t i = 0; i < values.size(); ++i) {
    outputs[0].as<float>()[i] = values[i];
    outputs[1].as<float>()[2 * i] = nearest[i];
  }
  return outputs;
}

// Five codes of one value each, all zero, after three are replaced.
std::vector<float> codes_after_replacement(const std::vector<double>& usage,
                                           const GrainOutputs& grains) {
  const Model model =
      resnet18_with(all_but_the_codes, {.codes = 5, .splits = 64, .replaced_codes = 3});
  std::vector<double> totals(model.spec().reported_totals);
  std::ranges::copy(usage, totals.end() - 5);
  ModelState state = {std::vector<float>(model.spec().parameter_floats)};
  model.traits().post_update_hook.apply(totals, grains, model.spec(), state);
  return {state.parameters.begin(), state.parameters.begin() + 5};
}

}  // namespace

BOOST_AUTO_TEST_SUITE(vision)

BOOST_AUTO_TEST_CASE(frozen_first_layers_have_no_backward_pass) {
  const Schedule schedule = training_schedule(resnet18_with({"conv1.*", "bn1.*", "layer[12].*"}));
  for (const char* frozen : {"conv1*", "bn1*", "maxpool", "layer1*", "layer2*"}) {
    BOOST_CHECK_EQUAL(backward_instructions(schedule, frozen), 0);
  }
  BOOST_CHECK_GT(backward_instructions(schedule, "layer3*"), 0);
  BOOST_CHECK_EQUAL((layers_with<BatchNorm, AddMoments>(schedule)), "layer3 layer4");
}

BOOST_AUTO_TEST_CASE(a_frozen_later_layer_only_passes_the_gradient_on) {
  const Schedule schedule = training_schedule(resnet18_with({"layer[234].*"}));
  BOOST_CHECK_EQUAL(layers_with<ConvInputGrad>(schedule), "layer1 layer2 layer3 layer4");
  BOOST_CHECK_EQUAL((layers_with<ConvWeightGrad, BatchNormGrad>(schedule)), "bn1 conv1 layer1");
}

BOOST_AUTO_TEST_CASE(the_codebook_needs_no_backward_pass_through_the_frozen_network) {
  const Schedule schedule = training_schedule(resnet18_with(all_but_the_codes, {.codes = 8}));
  BOOST_CHECK_GT(backward_instructions(schedule, "vq*"), 0);
  BOOST_CHECK_EQUAL(
      backward_instructions(schedule, "vq*") + backward_instructions(schedule, "loss"),
      backward_instructions(schedule, "*"));
}

// All differences between 16x16 positions of 64 channels and 1,024 codes would take 64 MiB.
BOOST_AUTO_TEST_CASE(a_whole_worker_with_1024_codes_needs_under_2_mib_for_each_image) {
  const Model model =
      resnet18_with(all_but_the_codes, {.codes = 1024, .splits = 16, .replaced_codes = 8});
  const int64_t images = 16;
  const Footprint footprint =
      cpu_footprint(model.graph({images}, Mode::train), model.spec(), Sharding::none, {});
  const int64_t bytes = footprint.grain_bytes + footprint.thread_bytes;
  BOOST_TEST_MESSAGE("arena and scratch for each image: " << bytes_text(bytes / images));
  BOOST_CHECK_LT(bytes / images, 2 << 20);
}

BOOST_AUTO_TEST_CASE(the_least_used_code_gets_the_farthest_vector_and_ties_go_to_the_first) {
  const GrainOutputs grains = {vectors_at({10, 20, 30, 40}, {1, 7, 0, 7}),
                               vectors_at({50, 60}, {7, 9})};
  const std::vector<float> expected = {20, 0, 40, 60, 0};
  BOOST_TEST(codes_after_replacement({2, 5, 2, 0, 2}, grains) == expected,
             boost::test_tools::per_element());
}

BOOST_AUTO_TEST_CASE(no_more_codes_are_replaced_than_the_batch_has_vectors) {
  const std::vector<float> expected = {0, 10, 0, 0, 0};
  BOOST_TEST(codes_after_replacement({1, 0, 0, 0, 0}, {vectors_at({10}, {1})}) == expected,
             boost::test_tools::per_element());
}

BOOST_AUTO_TEST_SUITE_END()
