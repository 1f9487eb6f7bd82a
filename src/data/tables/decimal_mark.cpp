#include "data/tables/decimal_mark.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

struct Example {
  int64_t line = 0;
  int64_t column = 0;

  explicit operator bool() const { return line != 0; }
};

// Only this message needs the spelling of a number, so the file is parsed again for it.
std::string example_text(const ParsedTable& table, const Example& example) {
  const ParsedTable again = table.parse({.text_columns = {example.column}});
  const std::vector<Spelling>& spellings = again.columns[example.column].spellings;
  const auto found = std::ranges::find(spellings, example.line, &Spelling::line);
  return fmt::format("{} on line {}", found != spellings.end() ? excerpt(found->text) : "a number",
                     example.line);
}

}  // namespace

FoundMark decimal_mark_of(const ParsedTable& table, const std::vector<int64_t>& columns) {
  const auto first_with = [&](std::initializer_list<Marks> kinds) {
    for (const Marks marks : kinds) {
      for (const int64_t column : columns) {
        if (const int64_t line = table.columns[column].marks_lines[static_cast<size_t>(marks)]) {
          return Example{line, column};
        }
      }
    }
    return Example();
  };
  using enum Marks;
  const Example sure_comma = first_with({comma, grouped_comma});
  const Example sure_point = first_with({point, grouped_point});
  const Example any_comma = first_with({comma, grouped_comma, unclear_comma});
  const Example any_point = first_with({point, grouped_point, unclear_point});
  if (!any_comma) {
    return {DecimalMark::point};
  }
  // Semicolons suggest decimal commas, so there one "1.5" could be a slip.
  if (!sure_comma && (first_with({grouped_point}) || (sure_point && table.delimiter != ';'))) {
    return {DecimalMark::point, true};
  }
  if (sure_comma && !sure_point && (!any_point || first_with({grouped_comma}))) {
    return {DecimalMark::comma, any_point.line != 0};
  }
  refuse(
      "{} has {}{}, so a comma could mark decimals or thousands; pass --decimal comma or "
      "--decimal point",
      table.path, example_text(table, any_comma),
      any_point ? " and " + example_text(table, any_point) : "");
}

}  // namespace lockstep::data
