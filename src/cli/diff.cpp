#include <algorithm>
#include <cmath>
#include <map>

#include "cli/command_line.hpp"
#include "cli/schema_text.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

std::string distance_text(const Tensor& a, const Tensor& b) {
  if (a.shape != b.shape) {
    return shape_text(a.shape) + " -> " + shape_text(b.shape);
  }
  if (a.dtype != DType::f32 || b.dtype != DType::f32) {
    return "differs";
  }
  double squared_difference = 0;
  double squared_norm = 0;
  double largest = 0;
  for (size_t i = 0; i < a.as<float>().size(); ++i) {
    const double value = a.as<float>()[i];
    const double difference = b.as<float>()[i] - value;
    squared_difference += difference * difference;
    squared_norm += value * value;
    largest = std::max(largest, std::abs(difference));
  }
  return fmt::format("relative L2 distance {:.3g}, largest difference {:.3g}",
                     std::sqrt(squared_difference / squared_norm), largest);
}

// How each tensor that is not the same in both differs, by name.
std::map<std::string, std::string> tensor_changes(const Checkpoint& first,
                                                  const Checkpoint& second) {
  std::map<std::string, std::string> changes;
  for (const LazyTensor& tensor : second.state) {
    changes[tensor.name] = "only in the second";
  }
  for (const LazyTensor& tensor : first.state) {
    const auto other = std::ranges::find(second.state, tensor.name, &LazyTensor::name);
    if (other == second.state.end()) {
      changes[tensor.name] = "only in the first";
    } else if (const Tensor a = tensor.load(), b = other->load();
               a.shape != b.shape || a.bytes != b.bytes) {
      changes[tensor.name] = distance_text(a, b);
    } else {
      changes.erase(tensor.name);
    }
  }
  return changes;
}

std::vector<RecipeChange> run_changes(const RunRecord& first, const RunRecord& second) {
  std::vector<RecipeChange> changes = recipe_changes(first.recipe, second.recipe);
  std::vector<RecipeChange> others = {
      {"step", std::to_string(first.step), std::to_string(second.step)},
      {"data fingerprint", first.data_fingerprint, second.data_fingerprint},
      {"machine", first.machine_fingerprint, second.machine_fingerprint}};
  for (const Field& field : first.schema) {
    const Field* other = find_field(second.schema, field.name);
    others.push_back(
        {"field " + field.name, field_text(field), other != nullptr ? field_text(*other) : ""});
  }
  for (const Field& field : second.schema) {
    if (find_field(first.schema, field.name) == nullptr) {
      others.push_back({"field " + field.name, "", field_text(field)});
    }
  }
  std::ranges::copy_if(others, std::back_inserter(changes),
                       [](const RecipeChange& change) { return change.before != change.after; });
  return changes;
}

}  // namespace

ExitCode run_diff(const Invocation& invocation) {
  bool json = false;
  const CommandLine line(invocation, {{"Options", {json_setting(json)}}});
  const Checkpoint first = open_run_and_warn(line.operands()[0]);
  const Checkpoint second = open_run_and_warn(line.operands()[1]);
  const bool identical = first.state_hash == second.state_hash;

  Json recipe = Json::object();
  const std::map<std::string, std::string> tensors = tensor_changes(first, second);
  std::string text = identical ? fmt::format("identical at step {}: state hash {}\n",
                                             first.record.step, first.state_hash)
                               : "the states differ\n";
  for (const RecipeChange& change : run_changes(first.record, second.record)) {
    recipe[change.name] = Json::array({change.before, change.after});
    text += "  " + change.text() + "\n";
  }
  for (const auto& [name, change] : tensors) {
    text += fmt::format("  {}: {}\n", name, change);
  }
  if (json) {
    print_json({{"identical", identical},
                {"state_hashes", Json::array({first.state_hash, second.state_hash})},
                {"recipe", recipe},
                {"tensors", tensors}});
  } else {
    fmt::print("{}", text);
  }
  return identical ? ExitCode::finished : ExitCode::failure;
}

}  // namespace lockstep
