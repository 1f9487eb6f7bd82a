#include "lockstep/core/schema.hpp"

#include <algorithm>

#include "lockstep/core/format.hpp"

namespace lockstep {

int64_t Column::features() const {
  return std::max<int64_t>(std::ssize(categories), 1) + (has_gaps ? 1 : 0);
}

const Field* find_field(const Schema& schema, const std::string& name) {
  const auto found = std::ranges::find(schema, name, &Field::name);
  return found == schema.end() ? nullptr : &*found;
}

std::vector<std::string> class_names(const Schema& schema) {
  const Field* targets = find_field(schema, targets_field);
  return targets != nullptr ? targets->classes : std::vector<std::string>();
}

std::vector<std::string> scaling_changes(const Schema& before, const Schema& after) {
  std::vector<std::string> changes;
  for (const Field& field : after) {
    const Field* old = find_field(before, field.name);
    if (old == nullptr || !old->stored_dtype) {
      continue;
    }
    // Bytes and their quotients by 255 are the same samples, with different divisors.
    const bool is_same_range = old->low == field.low && old->high == field.high;
    if (old->divisor != field.divisor && !is_same_range) {
      changes.push_back(
          fmt::format("the divisor of {}: {} -> {}", field.name, old->divisor, field.divisor));
    }
    if (old->void_label != field.void_label) {
      const auto text = [](const std::optional<int64_t>& label) {
        return label ? std::to_string(*label) : "none";
      };
      changes.push_back(
          fmt::format("void-label: {} -> {}", text(old->void_label), text(field.void_label)));
    }
    if (old->label_offset != field.label_offset && !field.shape.empty()) {
      changes.push_back(
          fmt::format("label-offset: {} -> {}", old->label_offset, field.label_offset));
    }
  }
  return changes;
}

}  // namespace lockstep
