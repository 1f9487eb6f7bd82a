// aten-cases FILE...: runs the graph of each .lockstep file on its tensors "input/FIELD", and
// writes its outputs to FILE.out, as safetensors, or the error to FILE.error. It takes a GPU if it
// finds one. With --has OP... it prints those of the ops that have no lowering.

#include <fstream>

#include "import/aten/call.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/safetensors.hpp"

using namespace lockstep;
using namespace lockstep::aten;

namespace {

void run_case(Device& device, const std::string& path) {
  const SafetensorsFile file(path);
  const Description all = parse_description(description_text(file.metadata(), path), path);
  const AtenGraph& source = all.graphs.at(0);
  Graph graph;
  Builder builder(graph);
  Call call(builder);
  Grain grain;
  std::vector<Proxy> fields;
  for (const FieldEntry& field : all.fields) {
    Tensor tensor = narrowed(file.read("input/" + field.name), field.dtype);
    if (tensor.bytes.empty()) {
      fields.push_back(constant_proxy(call, tensor));
    } else {
      fields.push_back(call.proxy(graph.add_input(tensor.shape, tensor.dtype)));
      grain.inputs.push_back(std::move(tensor));
    }
  }
  const auto leaf = [&](const Reference& value) {
    if (value.kind == Reference::Kind::field) {
      return fields[value.index];
    }
    const TensorEntry& entry = all.tensors.at(value.index);
    return constant_proxy(call, narrowed(file.read(entry.name), entry.dtype));
  };
  std::vector<Reference> wanted;
  for (const auto& [name, value] : source.outputs) {
    wanted.push_back(value);
  }
  std::vector<Proxy> results(wanted.size());
  lower_graph(call, source, wanted, leaf, [&](size_t i, const Proxy& x) { results[i] = x; });
  for (const Proxy& result : results) {
    if (result.size() > 0) {
      graph.outputs.push_back(call.value(result));
    }
  }
  remove_dead_nodes(graph, graph.outputs);

  std::vector<Tensor> computed;
  ModelSpec spec;
  spec.totals = spec.reported_totals = 64;
  device.load(spec, {});
  if (!graph.outputs.empty()) {
    const std::unique_ptr<Program> program = device.compile(graph);
    const GrainJob job = {program.get(), &grain, &computed};
    device.begin({.sums_gradients = false});
    device.run({&job, 1});
    device.finish();
  }
  std::vector<TensorView> views;
  auto next = computed.begin();
  for (size_t i = 0; i < results.size(); ++i) {
    views.push_back({source.outputs[i].first, results[i].dtype, results[i].shape});
    if (results[i].size() > 0) {
      views.back().bytes = next++->bytes;
    }
  }
  write_safetensors(path + ".out", views, {});
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (!words.empty() && words[0] == "--has") {
    for (const std::string& op : std::span(words).subspan(1)) {
      fmt::print("{}", find_lowering(op) == nullptr ? op + "\n" : "");
    }
    return 0;
  }
  World world;
  const std::unique_ptr<Device> device =
      why_no_gpu().empty() ? make_cuda_device(world, {}) : make_cpu_device(world, 1);
  for (const std::string& path : words) {
    try {
      run_case(*device, path);
    } catch (const Error& error) {
      std::ofstream(path + ".error") << error.what();
    }
  }
  return 0;
}
