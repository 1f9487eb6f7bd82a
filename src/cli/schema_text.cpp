#include "cli/schema_text.hpp"

#include <algorithm>

#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep {
namespace {

// "3 columns (a, b, c)"
template <class Item, class Describe>
std::string counted_list(const std::vector<Item>& items, const char* noun, Describe describe) {
  constexpr size_t max_items = 8;
  std::vector<std::string> shown(std::min(items.size(), max_items));
  std::transform(items.begin(), items.begin() + std::ssize(shown), shown.begin(), describe);
  return fmt::format("{} ({}{})", counted(std::ssize(items), noun), join(shown, ", "),
                     items.size() > max_items ? ", ..." : "");
}

std::string schema_column_text(const Column& column) {
  std::string text = column.name.empty() ? "unnamed" : excerpt(column.name);
  if (!column.categories.empty()) {
    text += fmt::format(" with {} categories", count_text(std::ssize(column.categories)));
  }
  if (column.has_gaps) {
    text +=
        column.categories.empty() ? fmt::format(" with gaps as {:.4g}", column.fill) : " and gaps";
  }
  return text;
}

}  // namespace

std::string field_text(const Field& field) {
  std::vector<std::string> parts = {
      fmt::format("{} {}", shape_text(field.shape), dtype_name(field.dtype))};
  if (!field.tokenizer.empty()) {
    parts.push_back("tokens: " + field.tokenizer);
  } else if (field.stored_dtype) {
    parts.push_back(fmt::format("stored as {}{}{}", dtype_name(*field.stored_dtype),
                                field.axes.empty() ? "" : " " + field.axes,
                                field.array.empty() ? "" : " in " + excerpt(field.array)));
  }
  if (field.divisor != 1) {
    parts.push_back(fmt::format("divided by {}", field.divisor));
  }
  if (!field.columns.empty()) {
    parts.push_back(counted_list(field.columns, "column", schema_column_text));
  }
  if (!field.classes.empty()) {
    parts.push_back(counted_list(field.classes, "class", excerpt));
  }
  if (field.label_offset != 0) {
    parts.push_back(fmt::format("labels from {}", field.label_offset));
  }
  if (field.void_label) {
    parts.push_back(fmt::format("{} is void", *field.void_label));
  }
  return join(parts, ", ");
}

}  // namespace lockstep
