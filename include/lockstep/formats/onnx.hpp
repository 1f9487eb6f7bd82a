#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/core/tensor.hpp"

// ONNX files as plain structs, so that no other module sees protobuf.

namespace lockstep {

// f32 (for float64 too), i64, i32, u8 or boolean. Other types are not supported.
std::optional<DType> onnx_dtype(int64_t type_code);
std::string onnx_type_name(int64_t type_code);
inline constexpr int64_t onnx_float = 1;
inline constexpr int64_t onnx_uint8 = 2;

inline constexpr int64_t onnx_max_axes = 8;
inline constexpr int64_t onnx_max_elements = (int64_t{1} << 31) - 1;  // of any one tensor
inline constexpr int64_t onnx_max_constant_elements = int64_t{1} << 24;

// Integers are exact up to 2^53.
struct OnnxArray {
  DType dtype = DType::f32;
  Shape shape;
  std::vector<double> values;

  bool operator==(const OnnxArray&) const = default;
};

struct OnnxAttribute {
  OnnxArray array;  // a number, a list or a tensor; it has no values if the type is unsupported
  std::string text;

  bool operator==(const OnnxAttribute&) const = default;
};

struct OnnxNode {
  std::string name;                 // its first output's, where it has none
  std::string op;                   // "domain::Op" outside the standard domain
  std::vector<std::string> inputs;  // an empty name stands for an optional one that is left out
  std::vector<std::string> outputs;
  std::map<std::string, OnnxAttribute> attributes;
  std::string source;  // PyTorch's note on the modules and the call that it came from
};

// An input, an output or an initializer.
struct OnnxValue {
  std::string name;
  int64_t type_code = 0;
  Shape shape;  // -1 where an extent is symbolic
  bool has_values = false;

  std::optional<DType> dtype() const { return onnx_dtype(type_code); }
  bool holds_integers() const { return is_integer(dtype().value_or(DType::f32)); }
};

// The nodes are sorted topologically, and each name is defined once.
struct OnnxGraph {
  int64_t opset = 0;
  std::string producer;
  std::map<std::string, std::string> metadata;  // the model's and the graph's
  std::vector<OnnxValue> inputs;                // without the initializers
  std::vector<OnnxValue> outputs;
  std::map<std::string, OnnxValue> initializers;
  std::vector<OnnxNode> nodes;
};

// Nodes whose names start with this turn stored data into the model's input NAME, and call the
// result PREFIX + NAME. Reading a file takes them out, because lockstep's data readers do that job.
inline const std::string onnx_stored_prefix = "lockstep.stored/";

// The first nodes read `input`, which replaces the graph's input of that name. The graph then reads
// the last node's result instead.
struct OnnxPreprocessing {
  OnnxValue input;
  std::vector<OnnxNode> nodes;
};

struct OnnxAdditions {
  std::vector<OnnxPreprocessing> inputs;
  std::map<std::string, std::string> metadata;
};

struct OnnxContent;

// Every method refuses what is damaged or too large, and names the file.
class OnnxFile {
 public:
  static OnnxFile read(const std::string& path);
  // Such a model can have no external weights.
  static OnnxFile parse(std::string_view bytes, const std::string& origin);

  const OnnxGraph& graph() const { return graph_; }

  // An initializer's values.
  OnnxArray array(const std::string& name) const;
  std::vector<float> floats(const std::string& name) const;

  // The model in one piece, but with only the types and shapes of these initializers.
  std::string bytes_without(const std::set<std::string>& names) const;

  // Writes the model for inference, with these values in the initializers of the same names. Past
  // `max_bytes`, which protobuf limits to 2 GiB, they go into PATH.data. Atomic.
  void write(const std::string& path, const std::vector<TensorView>& tensors,
             const OnnxAdditions& additions = {}, int64_t max_bytes = int64_t{2000} << 20) const;

 private:
  explicit OnnxFile(std::shared_ptr<OnnxContent> content);

  std::shared_ptr<const OnnxContent> content_;
  OnnxGraph graph_;
};

}  // namespace lockstep
