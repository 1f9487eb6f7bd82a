#include "lockstep/formats/onnx.hpp"

#include <google/protobuf/text_format.h>

#include <boost/test/unit_test.hpp>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <sstream>

#include "formats/onnx_content.hpp"
#include "import/onnx/node_context.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

// The graph is in protobuf's text format, and gives y.
std::string onnx_bytes(const std::string& graph, int opset = 18) {
  onnx::ModelProto model;
  BOOST_REQUIRE(google::protobuf::TextFormat::ParseFromString(
      fmt::format("opset_import {{version: {}}} graph {{output {{name: 'y'}} {}}}", opset, graph),
      &model));
  return model.SerializeAsString();
}

std::string onnx_refusal(const std::string& bytes) {
  return test::error_of([&] {
    const OnnxFile file = OnnxFile::parse(bytes, "net.onnx");
    Graph graph;
    Builder builder(graph);
    importing::NodeContext ctx(builder);
    importing::require_support(file.graph(), {"y"}, "net.onnx");
    importing::convert(ctx, file.graph(), "net.onnx", {"y"},
                       [&](const auto& name) { return importing::constant_of(file, name); });
  });
}

// Imports a formula in x, written in postfix with ONNX's op names. Returns the name of the one
// function that computes it, or "" if it takes several.
std::string fused_function(const std::string& formula) {
  std::string text = "input {name: 'x'} ";
  std::vector<std::string> stack;
  std::istringstream words(formula);
  for (std::string word; words >> word;) {
    const std::string name = word == "x" ? word : fmt::format("v{}", text.size());
    if (std::isupper(word[0]) != 0) {
      const int arity = word == "Erf" || word == "Tanh" || word == "Sigmoid" ? 1 : 2;
      const std::vector<std::string> inputs(stack.end() - arity, stack.end());
      stack.resize(stack.size() - arity);
      text += fmt::format("node {{op_type: '{}' input: ['{}'] output: '{}'}} ", word,
                          join(inputs, "', '"), name);
    } else if (word != "x") {
      text += fmt::format("initializer {{name: '{}' data_type: 1 float_data: {}}} ", name, word);
    }
    stack.push_back(name);
  }
  text += fmt::format("node {{op_type: 'Identity' input: '{}' output: 'y'}}", stack.back());

  const OnnxFile file = OnnxFile::parse(onnx_bytes(text), "net.onnx");
  Graph graph;
  Builder builder(graph);
  importing::NodeContext ctx(builder);
  ctx.tensors["x"] = ctx.proxy(graph.add_input({2, 3}, DType::f32));
  const auto constant = [&](const auto& name) { return importing::constant_of(file, name); };
  const ValueId y = ctx.value(importing::convert(ctx, file.graph(), "", {"y"}, constant)[0]);
  remove_dead_nodes(graph, {y});
  return graph.nodes.size() == 1 ? std::get<Elementwise>(graph.nodes[0].op).info().name : "";
}

struct ExternalWeights {
  ExternalWeights() {
    std::filesystem::create_directory(scratch.path("model"));
    const std::vector<float> values = {9, 1, 2};
    for (const char* name : {"model/weights", "outside"}) {
      std::ofstream(scratch.path(name)).write(reinterpret_cast<const char*>(values.data()), 12);
    }
  }

  OnnxFile stored_in(const std::string& location, const std::string& offset = "4") const {
    std::ofstream(scratch.path("model/net.onnx")) << onnx_bytes(
        fmt::format("initializer {{name: 'y' data_type: 1 dims: 2 data_location: EXTERNAL "
                    "external_data {{key: 'location' value: '{}'}} external_data {{key: 'offset' "
                    "value: '{}'}}}}",
                    location, offset));
    return OnnxFile::read(scratch.path("model/net.onnx"));
  }

  test::Scratch scratch;
};

}  // namespace

BOOST_AUTO_TEST_SUITE(onnx_files)

BOOST_FIXTURE_TEST_CASE(external_weights_are_read_from_beside_the_model_only, ExternalWeights) {
  const std::vector<float> expected = {1, 2};
  BOOST_CHECK(stored_in("./weights").floats("y") == expected);
  BOOST_CHECK(OnnxFile::parse(stored_in("weights").bytes_without({}), "").floats("y") == expected);

  const auto refusal = [&](const std::string& location, const std::string& offset = "4") {
    return test::error_of([&] { stored_in(location, offset).floats("y"); });
  };
  std::filesystem::create_symlink("../outside", scratch.path("model/link"));
  for (const std::string& location :
       {std::string("../outside"), scratch.path("outside"), std::string("link")}) {
    CHECK_CONTAINS(refusal(location), "beside the model");
  }
  CHECK_CONTAINS(refusal("gone"), "is missing");
  CHECK_CONTAINS(refusal("weights", "8"), "should have 2 values");
  CHECK_CONTAINS(refusal("weights", "99"), "cut short");
  CHECK_CONTAINS(refusal("weights", "-4"), "no count of bytes");
}

BOOST_FIXTURE_TEST_CASE(weights_past_the_size_limit_are_written_beside_the_model, ExternalWeights) {
  const std::vector<float> trained = {3, 4};
  const TensorView view = {"y", DType::f32, {2}, std::as_bytes(std::span(trained))};
  for (const int64_t max_bytes : {1000, 10}) {
    stored_in("weights").write(scratch.path("trained.onnx"), {view}, {}, max_bytes);
    BOOST_CHECK(OnnxFile::read(scratch.path("trained.onnx")).floats("y") == trained);
    BOOST_CHECK_EQUAL(std::filesystem::exists(scratch.path("trained.onnx.data")), max_bytes == 10);
  }
}

BOOST_AUTO_TEST_CASE(a_written_file_is_for_inference) {
  const test::Scratch scratch;
  const float value = 1;
  OnnxFile::parse(
      onnx_bytes(
          "input {name: 'x'} initializer {name: 's' data_type: 1 dims: 1} "
          "node {op_type: 'BatchNormalization' input: ['x', 'x', 'x', 's', 's'] "
          "output: ['n', 'mean', 'variance'] attribute {name: 'training_mode' type: INT i: 1}} "
          "node {op_type: 'Dropout' input: ['n', 'x', 'x'] output: 'y'}"),
      "net.onnx")
      .write(scratch.path("net.onnx"),
             {{"s", DType::f32, {1}, std::as_bytes(std::span(&value, 1))}});
  const std::vector<OnnxNode> nodes = OnnxFile::read(scratch.path("net.onnx")).graph().nodes;
  BOOST_CHECK_EQUAL(nodes[0].attributes.at("training_mode").array.values[0], 0);
  BOOST_CHECK_EQUAL(nodes[0].outputs.size(), 1);
  BOOST_CHECK_EQUAL(nodes[1].inputs.size(), 2);
}

BOOST_AUTO_TEST_CASE(damaged_and_oversized_graphs_are_refused) {
  const std::string side =
      "initializer {name: 'n' data_type: 7 dims: 2 int64_data: [40000, 40000]} ";
  const std::string square = side + "node {op_type: 'ConstantOfShape' input: 'n' output: 'x'} ";
  std::string nested;
  for (int depth = 0; depth < 12; ++depth) {
    nested = fmt::format("node {{attribute {{g {{{}}}}}}}", nested);
  }
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "before anything defines it"},
      {"node {op_type: 'Relu' input: 'y' output: 'y'}", "before anything defines it"},
      {"input {name: 'y'} input {name: 'y'}", "defines y twice"},
      {"initializer {name: 'y' data_type: 1 dims: -1}", "negative extent"},
      {"initializer {name: 'y' data_type: 1 dims: [65536, 65536]}", "past the limit"},
      {"initializer {name: 'y' data_type: 1 dims: 3 float_data: 1}", "should have 3 values"},
      {"initializer {name: 'y' data_type: 10 dims: 1 int32_data: 1}", "unsupported type float16"},
      {"node {op_type: 'Relu' domain: 'mine' name: 'own' output: 'y'}", "mine::Relu: own"},
      {square + "node {op_type: 'Trilu' input: 'x' output: 'y'}", "constants are past the limit"},
      {nested, "levels deep"},
  };
  for (const auto& [graph, part] : cases) {
    CHECK_CONTAINS(onnx_refusal(onnx_bytes(graph)), part);
  }
  CHECK_CONTAINS(onnx_refusal(onnx_bytes("input {name: 'y'}", 12)), "opset_version from 13");
  // Field 8, the opsets, so many times over.
  std::string many(size_t{17} << 20, '\0');
  for (size_t at = 0; at < many.size(); at += 2) {
    many[at] = 0x42;
  }
  CHECK_CONTAINS(onnx_refusal(many), "fields, which is the limit");
}

BOOST_AUTO_TEST_CASE(a_file_with_any_byte_changed_is_read_or_refused) {
  const std::string sound = onnx_bytes(
      "initializer {name: 'w' data_type: 1 dims: [1, 1, 2] float_data: [1, 2]} "
      "node {op_type: 'Conv' input: ['w', 'w'] output: 'y' attribute {name: 'pads' type: INTS "
      "ints: [1, 0]}}");
  BOOST_CHECK_EQUAL(onnx_refusal(sound), "(no error)");
  RandomSequence random(7);
  int refusals = 0;
  for (size_t trial = 0; trial < 10 * sound.size(); ++trial) {
    std::string bytes = sound;
    bytes[trial % sound.size()] = static_cast<char>(random.below(trial % 2 == 0 ? 256 : 16));
    refusals += onnx_refusal(bytes) == "(no error)" ? 0 : 1;
  }
  BOOST_CHECK_GT(refusals, std::ssize(sound));
}

BOOST_AUTO_TEST_CASE(activations_are_fused_in_any_spelling_but_near_misses_are_not) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      // PyTorch's two exporters, and Hugging Face's gelu_python.
      {"x x 1.4142135 Div Erf 1 Add Mul 0.5 Mul", "gelu"},
      {"x 0.5 x 1.4142135 Div Erf 1 Add Mul Mul", "gelu"},
      {"x 0.5 Mul 1 x 1.4142135 Div Erf Add Mul", "gelu"},
      {"1 0.70710678 x Mul Erf Add x Mul 2 Div", "gelu"},
      // The two exporters, and Hugging Face's gelu_new, gelu_fast and gelu_accurate.
      {"0.5 x 1 0.7978846 x 0.044715 x x x Mul Mul Mul Add Mul Tanh Add Mul Mul", "tanh_gelu"},
      {"x 0.5 0.7978846 x 0.044715 x 3 Pow Mul Add Mul Tanh 1 Add Mul Mul", "tanh_gelu"},
      {"0.5 x Mul 1 0.7978846 x 0.044715 x 3 Pow Mul Add Mul Tanh Add Mul", "tanh_gelu"},
      {"0.5 x Mul 1 x 0.7978845608 Mul 1 0.044715 x Mul x Mul Add Mul Tanh Add Mul", "tanh_gelu"},
      {"x 0.5 Mul x 3 Pow 0.044715 Mul x Add 0.79788456 Mul Tanh 1 Add Mul", "tanh_gelu"},
      {"x x Sigmoid Mul", "silu"},
      {"x Sigmoid x Mul", "silu"},

      {"x x 1.702 Mul Sigmoid Mul", ""},  // quick_gelu
      {"x x 1.414 Div Erf 1 Add Mul 0.5 Mul", ""},
      {"x x 1.4142135 Div Erf 1.0001 Add Mul 0.5 Mul", ""},
      {"x x 1.4142135 Div Tanh 1 Add Mul 0.5 Mul", ""},
      {"x 0.5 0.7978846 x 0.0447 x 3 Pow Mul Add Mul Tanh 1 Add Mul Mul", ""},
      {"x 0.5 0.7978846 x 0.044715 x 2 Pow Mul Add Mul Tanh 1 Add Mul Mul", ""},
      {"x x Sigmoid Mul x Sigmoid Mul", ""},
      // It equals SiLU to float precision from -30 to 30, but gives -100 at -100.
      {"x x x 64 Div 20 Pow Add Sigmoid Mul", ""},
  };
  for (const auto& [formula, function] : cases) {
    BOOST_CHECK_MESSAGE(fused_function(formula) == function, formula);
  }
}

BOOST_AUTO_TEST_CASE(a_reshaped_view_has_the_elements_of_a_copy) {
  using namespace importing;
  Graph graph;
  Builder builder(graph);
  NodeContext ctx(builder);
  RandomSequence random(1);
  int views = 0;
  for (int trial = 0; trial < 300; ++trial) {
    Proxy x = ctx.reshape(ctx.arange(96), {2, 4, 1, 6, 2});
    x = movedim(x, static_cast<int>(random.below(5)), static_cast<int>(random.below(5)));
    x = trial % 3 == 0 ? broadcast(x, batched(2, x.shape))
                       : sliced(x, 0, 0, ceil_div(x.shape[0], 2), 2);
    Shape shape;
    for (int64_t left = x.size(); left > 1; left /= shape.back()) {
      const int64_t extent = 2 + random.below(7);
      shape.push_back(left % extent == 0 || shape.size() < 3 ? std::gcd(left, extent) : left);
    }
    if (const std::optional<Proxy> same =
            std::ssize(shape) <= 8 ? reshaped_view(x, shape) : std::nullopt) {
      BOOST_CHECK(ctx.values(*same) == ctx.values(x));
      ++views;
    }
  }
  BOOST_CHECK_GT(views, 20);
}

BOOST_AUTO_TEST_SUITE_END()
