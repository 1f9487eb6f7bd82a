// onnx-cases FOLDER: runs each NAME.onnx there on the CPU, with the inputs in NAME.in, and writes
// NAME.out or NAME.refused. Both are safetensors. Without a folder it lists the ops that have
// rules.

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "import/onnx/call.hpp"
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
  Call call(builder);
  Grain grain;
  for (NamedTensor& input : read_safetensors(stem + ".in")) {
    const auto declared = std::ranges::find(file.graph().inputs, input.name, &OnnxValue::name);
    call.terms[input.name] =
        call.term(graph.add_input(input.tensor.shape, DType::f32), declared->kind());
    grain.inputs.push_back(std::move(input.tensor));
  }
  const std::vector<Term> results =
      translate(call, file.graph(), "the case", names,
                [&](const auto& name) { return constant_of(file, name); });
  for (const Term& result : results) {
    if (!result.known) {
      graph.outputs.push_back(call.value(result));
    }
  }
  drop_idle_nodes(graph, graph.outputs);
  const std::vector<Tensor> computed =
      graph.outputs.empty() ? std::vector<Tensor>() : run_on_cpu(device, graph, grain);

  std::vector<std::vector<double>> folded;
  std::vector<TensorView> views;
  auto next = computed.begin();
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].known) {
      const std::span values(folded.emplace_back(call.values(results[i])));
      views.push_back({names[i], DType::f64, results[i].shape, std::as_bytes(values)});
    } else {
      views.push_back({names[i], DType::f32, next->shape, next->bytes});
      ++next;
    }
  }
  write_safetensors(stem + ".out", views, {});
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    for (const auto& [op, rule] : rules().by_op) {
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
