// Writes a run's graph for other programs. Nodes in front of it do what the run's data reader does,
// so that the file takes the data as stored.

#include <algorithm>
#include <cmath>

#include "import/onnx/assets.hpp"
#include "import/onnx/model_importer.hpp"
#include "import/proxy.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/import/onnx/onnx.hpp"

namespace lockstep::importing {
namespace {

// A chain of nodes, each of which reads the result of the one before.
class NodeChain {
 public:
  NodeChain(std::vector<OnnxNode>& nodes, std::string input, std::string prefix)
      : last(std::move(input)), nodes_(nodes), prefix_(std::move(prefix)) {}

  using Attributes = std::map<std::string, OnnxAttribute>;

  // A node beside the chain. Returns the name of its result.
  std::string add(const std::string& op, std::vector<std::string> inputs, Attributes own = {}) {
    std::string name = fmt::format("{}/{}", prefix_, nodes_.size());
    nodes_.push_back({name, op, std::move(inputs), {name}, std::move(own)});
    return name;
  }

  void then(const std::string& op, std::vector<std::string> operands, Attributes own = {}) {
    operands.insert(operands.begin(), last);
    last = add(op, std::move(operands), std::move(own));
  }

  std::string constant(DType dtype, const Shape& shape, std::vector<double> values) {
    return add("Constant", {}, {{"value", {{dtype, shape, std::move(values)}}}});
  }

  std::string integers(const Shape& values) {
    return constant(DType::i64, {std::ssize(values)}, {values.begin(), values.end()});
  }

  static Attributes integer(const std::string& name, int64_t value) {
    return {{name, {{DType::i64, {}, {static_cast<double>(value)}}}}};
  }

  void cast(int64_t type_code) { then("Cast", {}, integer("to", type_code)); }

  std::string last;

 private:
  std::vector<OnnxNode>& nodes_;
  std::string prefix_;
};

// One sample of the input, with the extents that the run gave its symbolic axes.
Shape trained_shape(const OnnxValue& input, const Field& field) {
  Shape shape = sample_of(input.shape);
  if (!is_static(shape) && shape.size() == field.shape.size()) {
    return field.shape;
  }
  Shape left = field.shape;
  std::erase(left, 1);
  auto next = left.begin();
  for (int64_t& extent : shape) {
    extent = extent != 1 && next != left.end() ? *next++ : 1;
  }
  return shape;
}

bool is_encoded(const Column& column) {
  return column.has_gaps || !column.categories.empty();
}

// {N, columns} to {N, features}, as Column describes.
void encode_columns(NodeChain& chain, const std::vector<Column>& columns) {
  Shape sources;
  std::vector<double> codes;  // a category's number, or what replaces a missing number
  std::vector<double> is_category;
  std::vector<double> is_flag;
  for (int64_t i = 0; i < std::ssize(columns); ++i) {
    const Column& column = columns[i];
    for (int64_t feature = 0; feature < column.features(); ++feature) {
      const double number = column.has_gaps ? column.fill : NAN;
      sources.push_back(i);
      codes.push_back(column.categories.empty() ? number : static_cast<double>(feature));
      is_category.push_back(column.categories.empty() ? 0 : 1);
      is_flag.push_back(column.has_gaps && feature + 1 == column.features() ? 1 : 0);
    }
  }
  const Shape shape = {std::ssize(sources)};
  const auto to_float = [&](const std::string& x) {
    return chain.add("Cast", {x}, NodeChain::integer("to", onnx_float));
  };
  chain.then("Gather", {chain.integers(sources)}, NodeChain::integer("axis", 1));
  const std::string code = chain.constant(DType::f32, shape, codes);
  const std::string is_missing = chain.add("IsNaN", {chain.last});
  const std::string filled = chain.add("Where", {is_missing, code, chain.last});
  const std::string one_hot = to_float(chain.add("Equal", {chain.last, code}));
  const std::string values =
      chain.add("Where", {chain.constant(DType::boolean, shape, is_category), one_hot, filled});
  const std::string flags = to_float(is_missing);
  chain.last = chain.add("Where", {chain.constant(DType::boolean, shape, is_flag), flags, values});
}

// The centre of the last two of `rank` axes. An odd margin leaves more at the bottom and right.
void crop_centre(NodeChain& chain, const Shape& size, int64_t rank) {
  const std::string axes = chain.integers({rank - 2, rank - 1});
  const std::string wanted = chain.integers(size);
  const std::string given = chain.add("Gather", {chain.add("Shape", {chain.last}), axes});
  const std::string margins = chain.add("Sub", {given, wanted});
  const std::string starts = chain.add("Div", {margins, chain.integers({2})});
  chain.then("Slice", {starts, chain.add("Add", {starts, wanted}), axes});
}

// Moves the stored axes into the model's order, and returns `shape` in the stored order.
Shape transpose_axes(NodeChain& chain, const std::string& letters, const Shape& shape) {
  std::vector<double> order = {0};
  Shape stored(shape.size());
  for (const char letter : std::string_view("cdhwf")) {
    if (const size_t axis = letters.find(letter); axis != std::string::npos) {
      stored[axis] = shape[order.size() - 1];
      order.push_back(static_cast<double>(axis + 1));
    }
  }
  chain.then("Transpose", {}, {{"perm", {{DType::i64, {std::ssize(order)}, order}}}});
  return stored;
}

// The letters of a sample's stored axes; empty if they are in the model's order.
std::string stored_letters(const Field& field) {
  std::string letters = field.axes;
  std::erase(letters, 'n');
  const auto place = [](char letter) { return std::string_view("cdhwf").find(letter); };
  return std::ranges::is_sorted(letters, {}, place) ? "" : letters;
}

// From the stored type and shape to those that the model declares.
OnnxPreprocessing read_as_stored(const OnnxValue& input, const Field& field, const Shape& crop) {
  OnnxPreprocessing steps = {input};
  NodeChain chain(steps.nodes, input.name, onnx_stored_prefix + input.name);
  const bool encodes = std::ranges::any_of(field.columns, is_encoded);
  const bool has_bytes = field.stored_dtype == DType::u8 && !input.holds_integers() && !encodes;
  const std::string letters = stored_letters(field);
  if (encodes || has_bytes || field.divisor != 1) {
    steps.input.type_code = has_bytes ? onnx_uint8 : onnx_float;
    chain.cast(onnx_float);
  }
  if (field.divisor != 1) {
    chain.then("Div", {chain.constant(DType::f32, {}, {field.divisor})});
  }
  Shape shape = sample_of(input.shape);
  const Shape trained = trained_shape(input, field);
  if (encodes) {
    shape = {std::ssize(field.columns)};
    encode_columns(chain, field.columns);
  } else if (!crop.empty()) {
    const bool is_plane = (letters.empty() ? shape.size() : letters.size()) == 2;
    shape = is_plane ? Shape{-1, -1} : Shape{element_count(trained) / element_count(crop), -1, -1};
  }
  const bool reshapes =
      encodes || !crop.empty() || (!letters.empty() && letters.size() != shape.size());
  if (!letters.empty() && !encodes) {
    shape = transpose_axes(chain, letters,
                           letters.size() == shape.size() ? shape : Shape(letters.size(), -1));
  }
  if (!crop.empty()) {
    crop_centre(chain, crop, std::ssize(shape) + 1);
  }
  if (reshapes) {
    chain.then("Reshape", {chain.integers(batched(0, trained))});
  }
  if (!steps.nodes.empty()) {
    chain.cast(input.type_code);
    steps.nodes.back().outputs = {onnx_stored_prefix + input.name};
  }
  steps.input.shape = batched(input.shape[0], shape);
  return steps;
}

// These nodes stay part of the model when the file is trained again.
void normalize(OnnxPreprocessing& steps, const OnnxValue& input, const Field& field,
               const DataRecipe& recipe) {
  NodeChain chain(steps.nodes, steps.nodes.empty() ? input.name : steps.nodes.back().outputs[0],
                  "lockstep.normalize");
  // The channels are the first axis that is longer than 1.
  const Shape trained = trained_shape(input, field);
  const auto channels = std::ranges::find_if(trained, [](int64_t extent) { return extent > 1; });
  const auto apply = [&](const char* op, const std::vector<double>& values) {
    if (values.empty()) {
      return;
    }
    Shape shape;
    if (values.size() > 1) {
      shape = batched(std::ssize(values), Shape(trained.end() - channels - 1, 1));
    }
    chain.then(op, {chain.constant(DType::f32, shape, values)});
  };
  chain.cast(onnx_float);
  apply("Sub", recipe.mean);
  apply("Div", recipe.deviation);
  chain.cast(input.type_code);
}

std::string column_text(const Column& column) {
  std::string text = column.name.empty() ? "unnamed" : column.name;
  std::vector<std::string> notes;
  for (const std::string& category : column.categories) {
    notes.push_back(fmt::format("{} for \"{}\"", notes.size(), category));
  }
  if (column.has_gaps) {
    notes.emplace_back("NaN if missing");
  }
  return notes.empty() ? text : fmt::format("{} ({})", text, join(notes, ", "));
}

std::string input_text(const OnnxValue& input, const Field& field, const Shape& crop) {
  std::vector<std::string> extents = {input.shape[0] > 0 ? std::to_string(input.shape[0]) : "N"};
  for (const int64_t extent : sample_of(input.shape)) {
    extents.push_back(extent < 0 ? "any" : std::to_string(extent));
  }
  std::string text = fmt::format("{} {}", onnx_type_name(input.type_code), join(extents, " x "));
  if (const std::string letters = stored_letters(field); !letters.empty()) {
    text += " with the axes n" + letters;
  }
  if (!field.tokenizer.empty()) {
    return text + ", the numbers of the run's tokens";
  }
  if (!crop.empty()) {
    text += ", of which the graph takes the central " + shape_text(crop);
  }
  // Checkpoint formats 1 and 2 do not say whether the data was bytes.
  text += field.stored_dtype || input.holds_integers()
              ? ", unscaled"
              : ", with bytes divided by 255, channels first, and no other scaling";
  if (!field.columns.empty()) {
    std::vector<std::string> columns(field.columns.size());
    std::ranges::transform(field.columns, columns.begin(), column_text);
    text += "; its columns are " + join(columns, ", ");
  }
  return text;
}

// Where the targets' scale or numbering is not the output's.
std::string output_text(const Field& targets) {
  std::string text = "what `lockstep predict` writes";
  if (!targets.classes.empty()) {
    return text + ", for the classes " + join(targets.classes, ", ");
  }
  if (targets.label_offset != 0) {
    return text + fmt::format(", for the labels from {} on", targets.label_offset);
  }
  return targets.divisor == 1 ? text
                              : text + fmt::format(", for targets divided by {}", targets.divisor);
}

}  // namespace
}  // namespace lockstep::importing

namespace lockstep {

std::vector<std::string> write_onnx(const std::string& path, const Recipe& recipe,
                                    const Schema& schema, const Assets& assets,
                                    const std::vector<TensorView>& weights) {
  using namespace importing;
  const auto imported = imported_from(assets);
  const OnnxGraph& graph = imported->file.graph();
  const bool has_own_loss = recipe.model.loss == Loss::output;
  OnnxAdditions additions;
  std::vector<std::string> lines;
  const auto describe = [&](const char* kind, const std::string& name, const std::string& text) {
    additions.metadata[fmt::format("lockstep.{}:{}", kind, name)] = text;
    lines.push_back(fmt::format("{} {}: {}", kind, name, text));
  };

  for (size_t i = 0; i + (has_own_loss ? 1 : 0) < graph.inputs.size(); ++i) {
    const OnnxValue& input = graph.inputs[i];
    const Field& field = schema.at(i);
    // As the reader does, a further input of the samples' height and width is cropped with them.
    const Shape& size = recipe.data.crop_size;
    const Shape& shape = field.shape;
    const bool has_size = shape.size() >= 2 && Shape(shape.end() - 2, shape.end()) == size;
    if (i > 0 && !size.empty() && !has_size && element_count(shape) % element_count(size) == 0) {
      refuse(
          "--crop-size may cut the input {} too, at another scale, which the graph cannot hold; "
          "export to .safetensors",
          input.name);
    }
    const Shape crop = i == 0 || has_size ? size : Shape();
    OnnxPreprocessing steps = read_as_stored(input, field, crop);
    if (i == 0 && recipe.data.normalizes()) {
      normalize(steps, input, field, recipe.data);
      additions.metadata[normalizes_key] = "true";
    }
    describe("input", input.name, input_text(steps.input, field, crop));
    if (!steps.nodes.empty()) {
      additions.inputs.push_back(std::move(steps));
    }
  }
  if (has_own_loss) {
    describe("input", graph.inputs.back().name, "only the loss reads it; to predict, give zeros");
  }
  if (const size_t prediction = has_own_loss ? 1 : 0; prediction < graph.outputs.size()) {
    const Field* targets = find_field(schema, targets_field);
    describe("output", graph.outputs[prediction].name,
             output_text(targets != nullptr ? *targets : Field()));
  }
  if (recipe.data.reading.divisor > 0) {
    additions.metadata[divisor_key] = fmt::format("{}", recipe.data.reading.divisor);
  }
  imported->file.write(path, weights, additions);
  return lines;
}

}  // namespace lockstep
