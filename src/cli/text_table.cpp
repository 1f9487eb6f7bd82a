#include "cli/text_table.hpp"

#include <algorithm>

#include "lockstep/core/format.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep {

std::string text_table(TextRows rows) {
  std::vector<size_t> widths;
  for (std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = valid_utf8(row[i]);
      std::ranges::replace_if(
          row[i], [](unsigned char c) { return c < ' '; }, '?');
      widths[i] =
          std::max(widths[i], row[i].size() - std::ranges::count_if(row[i], is_continuation_byte));
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += i == 0 ? fmt::format("{:<{}}", row[i], widths[i])
                     : fmt::format("  {:>{}}", row[i], widths[i]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace lockstep
