#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "lockstep/core/tensor.hpp"

// The description in a .lockstep file; see docs/pytorch-format.md. Parsing checks its structure and
// every reference. The ops' own arguments are checked when they are lowered.

namespace lockstep::aten {

// An integer that may grow with the grain.
struct Size {
  int64_t per_row = 0;
  int64_t fixed = 0;

  int64_t at(int64_t rows) const { return per_row * rows + fixed; }
};

struct Reference {
  enum class Kind { node, field, batch_output, tensor, seed };
  Kind kind = Kind::seed;
  size_t index = 0;   // in the graph's nodes, or the description's list of that kind
  size_t output = 0;  // of the node
};

struct Argument {
  std::variant<std::monostate, bool, Size, double, std::string, Reference, std::vector<Argument>>
      value;
};

struct ResultType {
  DType dtype;  // as graphs compute it
  std::vector<Size> shape;
};

struct AtenNode {
  std::string op;  // with its overload, as "add.Tensor"
  std::vector<Argument> arguments;
  std::vector<std::optional<ResultType>> results;
  std::string module;
};

using NamedValues = std::vector<std::pair<std::string, Reference>>;

struct AtenGraph {
  std::string mode;
  int64_t min_rows = 0;
  int64_t max_rows = 0;
  std::vector<AtenNode> nodes;
  NamedValues loss;
  NamedValues metrics;
  NamedValues gradients;
  NamedValues writes;
  NamedValues watched;
  NamedValues outputs;
};

struct FieldEntry {
  std::string name;
  DType exported_dtype;
  DType dtype;  // as graphs compute it
  Shape shape;  // of one sample
};

struct TensorEntry {
  enum class Role { parameter, frozen, buffer, counter, constant };
  std::string name;
  Role role;
  DType dtype;  // as graphs compute it
  Shape shape;
  uint32_t checksum;
  std::vector<std::string> aliases;
};

struct Description {
  std::string torch_version;
  int64_t grain = 0;
  bool sums_losses = false;
  std::set<std::string> summed_metrics;
  std::string couples_samples;
  std::vector<FieldEntry> fields;
  std::vector<FieldEntry> batch_outputs;  // what a loss of the whole batch takes
  std::vector<TensorEntry> tensors;
  std::vector<AtenGraph> graphs;

  // Null if the file has none for so many rows.
  const AtenGraph* find_graph(const std::string& mode, int64_t rows) const;
};

// The description's text, from a file's safetensors metadata. `origin` names it in messages.
std::string description_text(const std::map<std::string, std::string>& metadata,
                             const std::string& origin);
Description parse_description(const std::string& text, const std::string& origin);

// Calls `visit` with each reference, also in lists.
template <class Visit>
void for_each_reference(const std::vector<Argument>& arguments, const Visit& visit) {
  for (const Argument& argument : arguments) {
    if (const auto* reference = std::get_if<Reference>(&argument.value)) {
      visit(*reference);
    } else if (const auto* list = std::get_if<std::vector<Argument>>(&argument.value)) {
      for_each_reference(*list, visit);
    }
  }
}

}  // namespace lockstep::aten
