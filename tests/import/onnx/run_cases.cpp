// onnx-cases FOLDER: runs each NAME.onnx there on the CPU, with the inputs in NAME.in, and writes
// NAME.out or NAME.refused. Both are safetensors. Without a folder it lists the ops that have
// converters.

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "import/onnx/node_context.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/safetensors.hpp"

using namespace lockstep;
using namespace lockstep::importing;

namespace {

std::vector<Tensor> run_on_cpu(Device& device, Graph graph, const Grain& grain) {
  std::vector<Tensor> outputs;
  const std::unique_ptr<Program> program = device.compile(std::move(graph));
  const GrainJob job = {program.get(), &grain, &outputs};
  device.begin({.sums_gradients = false});
  device.run({&job, 1});
  device.finish();
  return outputs;
}

void run_case(Device& device, const std::string& stem) {
  const OnnxFile file = OnnxFile::read(stem + ".onnx");
  std::vector<std::string> names;
  for (const OnnxValue& output : file.graph().outputs) {
    names.push_back(output.name);
  }
  require_support(file.graph(), names, "the case");

  Graph graph;
  Builder builder(graph);
  NodeContext ctx(builder);
  Grain grain;
  for (NamedTensor& input : read_safetensors(stem + ".in")) {
    // The reader widens every integer to i64.
    const auto declared = std::ranges::find(file.graph().inputs, input.name, &OnnxValue::name);
    const Proxy given = ctx.proxy(graph.add_input(input.tensor.shape, input.tensor.dtype));
    ctx.tensors[input.name] = ctx.cast(given, declared->dtype().value_or(given.dtype));
    grain.inputs.push_back(std::move(input.tensor));
  }
  const std::vector<Proxy> results =
      convert(ctx, file.graph(), "the case", names,
              [&](const auto& name) { return constant_of(file, name); });
  for (const Proxy& result : results) {
    if (!result.constant) {
      graph.outputs.push_back(ctx.value(result));
    }
  }
  remove_dead_nodes(graph, graph.outputs);
  const std::vector<Tensor> computed =
      graph.outputs.empty() ? std::vector<Tensor>() : run_on_cpu(device, graph, grain);

  std::vector<std::vector<double>> folded;
  std::vector<TensorView> views;
  auto next = computed.begin();
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].constant) {
      const std::span values(folded.emplace_back(ctx.values(results[i])));
      views.push_back({names[i], DType::f64, results[i].shape, std::as_bytes(values)});
    } else {
      views.push_back({names[i], next->dtype, next->shape, next->bytes});
      ++next;
    }
  }
  write_safetensors(stem + ".out", views, {});
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    for (const auto& [op, converter] : converters()) {
      fmt::print("{}\n", op);
    }
    return 0;
  }
  World world;
  const std::unique_ptr<Device> device = make_cpu_device(world, 1);
  device->load({}, {});
  for (const auto& entry : std::filesystem::directory_iterator(argv[1])) {
    if (entry.path().extension() != ".onnx") {
      continue;
    }
    const std::string stem = std::filesystem::path(entry.path()).replace_extension();
    try {
      run_case(*device, stem);
    } catch (const Error& error) {
      const bool is_refusal = error.code() == ExitCode::bad_input;
      std::ofstream(stem + (is_refusal ? ".refused" : ".failed")) << error.what();
    }
  }
  return 0;
}
