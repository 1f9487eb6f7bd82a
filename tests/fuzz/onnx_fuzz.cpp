// The ONNX reader, and the import of what it accepts into a model's graphs.

#include <algorithm>

#include "fuzz/fuzz.hpp"
#include "lockstep/formats/onnx.hpp"
#include "lockstep/graph/graph.hpp"
#include "lockstep/import/onnx/onnx.hpp"
#include "lockstep/models/registry.hpp"

namespace {

using namespace lockstep;

// The reader may refuse one initializer that the graph never uses, so that does not end the run.
void read_initializers(const OnnxFile& file) {
  for (const auto& [name, initializer] : file.graph().initializers) {
    try {
      test::require(file.array(name).shape == initializer.shape, "an array has its stated shape");
      test::require(std::ssize(file.floats(name)) == element_count(initializer.shape),
                    "an initializer has a value for each element");
    } catch (const Error& error) {
      test::require(error.code() == ExitCode::bad_input, error.what());
    }
  }
}

// Data would give the extents that the model leaves symbolic.
Shape sample_shape_of(const OnnxValue& value) {
  Shape shape(value.shape.begin() + (value.shape.empty() ? 0 : 1), value.shape.end());
  std::ranges::replace(shape, -1, 8);
  return shape;
}

// Data beyond this size never reaches the importer.
bool could_be_data(const Shape& shape) {
  double values = 1;
  for (const int64_t extent : shape) {
    values *= static_cast<double>(extent);
  }
  return values <= 0x1p30 && std::ranges::all_of(shape, [](int64_t extent) { return extent > 0; });
}

// The steps of open_plan() in runtime/, without a data set.
void import_model(const OnnxFile& file, const std::string& path, uint8_t choice) {
  Recipe recipe = {.batch = 4, .grain = 2};
  recipe.model.loss = static_cast<Loss>(choice & 3);
  recipe.model.text.context = (choice & 4) != 0 ? 8 : 0;
  // Only the architecture itself reads a file whose name does not end in .onnx.
  recipe.model.name = path;
  Assets assets;
  onnx_architecture().add_assets(recipe.model, assets);
  recipe.model.name = "fuzzed.onnx";
  resolve_model(recipe.model);
  resolve(recipe);

  const DataNeeds needs = data_needs(recipe.model, assets);
  SampleShapes shapes = {sample_shape_of(file.graph().inputs.at(0)),
                         sample_shape_of(file.graph().outputs.at(0))};
  if (needs.samples == SampleKind::text) {
    shapes = {{recipe.model.text.context}, {4}};
  } else if (needs.targets == TargetKind::classes) {
    recipe.model.classes = needs.classes > 0 ? needs.classes : 3;
    shapes.output = {recipe.model.classes};
  }
  if (could_be_data(shapes.input) && could_be_data(shapes.output)) {
    const Model model = make_model(recipe, shapes, assets);
    for (const Mode mode : {Mode::train, Mode::evaluate, Mode::predict}) {
      model.graph({recipe.grain}, mode);
    }
  }
}

}  // namespace

void lockstep::test::fuzz_onnx(std::string_view input) {
  const uint8_t choice = take_choice(input);
  const OnnxFile file = OnnxFile::parse(input, "model");
  read_initializers(file);
  import_model(file, MemoryFile(input).path(), choice);
}
