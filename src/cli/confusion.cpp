#include "cli/confusion.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "cli/text_table.hpp"
#include "lockstep/core/format.hpp"

namespace lockstep {
namespace {

using Counts = std::vector<std::vector<int64_t>>;

// The classes as the data's labels give them.
std::vector<std::string> shown_classes(size_t count, const Schema& schema) {
  std::vector<std::string> names = class_names(schema);
  const Field* labels = find_field(schema, targets_field);
  const int64_t offset = labels != nullptr && names.empty() ? labels->label_offset : 0;
  while (names.size() < count) {
    names.push_back(std::to_string(std::ssize(names) + offset));
  }
  return names;
}

TextRows whole_matrix(const Counts& counts, const std::vector<std::string>& names) {
  // Long names would make wide columns, so these are then numbered.
  const bool is_numbered =
      std::ranges::any_of(names, [](const auto& name) { return name.size() > 7; });
  TextRows rows = {{"label \\ predicted"}};
  for (size_t label = 0; label < counts.size(); ++label) {
    const std::string number = fmt::format("({})", label);
    rows[0].push_back(is_numbered ? number : names[label]);
    std::vector<std::string> row = {is_numbered ? number + " " + names[label] : names[label]};
    for (const int64_t count : counts[label]) {
      row.push_back(std::to_string(count));
    }
    const int64_t all = std::accumulate(counts[label].begin(), counts[label].end(), int64_t{0});
    row.push_back(all == 0
                      ? "-"
                      : fmt::format("{:.1f}%", 100.0 * double(counts[label][label]) / double(all)));
    rows.push_back(std::move(row));
  }
  rows[0].emplace_back("recall");
  return rows;
}

TextRows frequent_confusions(const Counts& counts, const std::vector<std::string>& names) {
  constexpr size_t most = 10;
  std::vector<std::tuple<int64_t, size_t, size_t>> wrong;
  for (size_t label = 0; label < counts.size(); ++label) {
    for (size_t predicted = 0; predicted < counts.size(); ++predicted) {
      if (label != predicted && counts[label][predicted] > 0) {
        wrong.emplace_back(-counts[label][predicted], label, predicted);
      }
    }
  }
  std::ranges::sort(wrong);
  wrong.resize(std::min(wrong.size(), most));
  TextRows rows = {{"label", "predicted", "count"}};
  for (const auto& [negated, label, predicted] : wrong) {
    rows.push_back({names[label], names[predicted], std::to_string(-negated)});
  }
  return rows;
}

}  // namespace

std::string confusion_text(const Counts& counts, const Schema& schema) {
  constexpr size_t max_shown_classes = 20;
  if (counts.empty()) {
    return "";
  }
  const std::vector<std::string> names = shown_classes(counts.size(), schema);
  if (counts.size() <= max_shown_classes) {
    return "\nconfusion matrix:\n" + text_table(whole_matrix(counts, names));
  }
  return "\nthe most frequent confusions (--json --confusion gives the whole matrix):\n" +
         text_table(frequent_confusions(counts, names));
}

}  // namespace lockstep
