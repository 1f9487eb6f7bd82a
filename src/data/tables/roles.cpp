#include "data/tables/roles.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <numeric>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

const Names usual_labels = {"label", "class", "target", "labels", "targets"};

ColumnIndices columns_named(const ParsedTable& table, const Names& wanted) {
  std::set<std::string> folded;
  for (const std::string& name : wanted) {
    folded.insert(folded_name(name));
  }
  ColumnIndices exact;
  ColumnIndices similar;
  for (int64_t column = 0; column < std::ssize(table.names); ++column) {
    if (wanted.size() == 1 && table.names[column] == wanted[0]) {
      exact.push_back(column);
    } else if (folded.contains(folded_name(table.names[column]))) {
      similar.push_back(column);
    }
  }
  return exact.empty() ? similar : exact;
}

// From a number, "first" or "last". It is -1 for any other text, and may lie beyond the table.
int64_t position_of(const std::string& entry, int64_t width) {
  if (lower_case(entry) == "first" || lower_case(entry) == "last") {
    return lower_case(entry) == "first" ? 0 : width - 1;
  }
  int64_t number = 0;
  const char* end = entry.data() + entry.size();
  return std::from_chars(entry.data(), end, number).ptr == end && number >= 1 ? number - 1 : -1;
}

// By name, or else by position. -1 if there is no single such column.
int64_t find_column(const ParsedTable& table, const std::string& entry) {
  if (const ColumnIndices named = columns_named(table, {entry}); !named.empty()) {
    return named.size() == 1 ? named[0] : -1;
  }
  const int64_t position = position_of(entry, table.width());
  return position < table.width() ? position : -1;
}

ColumnIndices all_columns(const ParsedTable& table) {
  ColumnIndices columns(table.width());
  std::iota(columns.begin(), columns.end(), 0);
  return columns;
}

struct FoundTargets {
  ColumnIndices columns;
  std::string error;  // if there are none
};

FoundTargets find_targets(const ParsedTable& table, const DataRequest& request) {
  const Names& given = request.recipe.reading.label_columns;
  const Names trained = names_of(trained_columns(request, targets_field));
  // A position in the run's recipe describes the training file, so in later files the name holds.
  const bool is_stale =
      !request.is_for_training() && std::ranges::any_of(given, [&](const std::string& entry) {
        return position_of(entry, 1) >= 0 && columns_named(table, {entry}).empty();
      });
  if (!trained.empty() && !table.names.empty() && (given.empty() || is_stale)) {
    const ColumnIndices found = match_names(trained, table.names, all_columns(table));
    if (std::ranges::count(found, -1) == 0) {
      return {found};
    }
    if (is_stale || trained.size() > 1 || columns_named(table, usual_labels).size() != 1) {
      return {{},
              fmt::format("{} lacks the targets {} of the training data; it has {}. Give "
                          "--label-column their name in this file",
                          table.path, name_list(trained), table.columns_text())};
    }
  }
  ColumnIndices columns = given.empty() ? columns_named(table, usual_labels) : ColumnIndices();
  if (given.empty() && columns.size() != 1) {
    return {{},
            fmt::format("{} has {}, so not one column named label, class or target; give "
                        "--label-column a name, a number from 1, first or last",
                        table.path, table.columns_text())};
  }
  for (const std::string& entry : given) {
    columns.push_back(find_column(table, entry));
    if (columns.back() < 0) {
      return {{},
              fmt::format("--label-column {} is not one column of {}, which has {}", excerpt(entry),
                          table.path, table.columns_text())};
    }
  }
  return {columns};
}

// A file for prediction may lack the labels. They need be found only where the features go by
// position and the file has more columns than the model.
ColumnIndices unused_labels(const ParsedTable& table, int64_t candidates,
                            const DataRequest& request) {
  const std::vector<Column>& trained = trained_columns(request, samples_field);
  if (!table.names.empty() && !names_of(trained).empty()) {
    ColumnIndices columns = all_columns(table);
    const Names labels = names_of(trained_columns(request, targets_field));
    const Names features = names_of(trained);
    std::erase_if(columns, [&](int64_t column) {
      const std::string& name = table.names[column];
      return std::ranges::count(labels, name) == 0 || std::ranges::count(features, name) > 0;
    });
    return columns;
  }
  const int64_t needed = !trained.empty()               ? std::ssize(trained)
                         : !request.input_shape.empty() ? element_count(request.input_shape)
                                                        : -1;
  return candidates == needed && columns_named(table, label_names(request)).empty()
             ? ColumnIndices()
             : find_targets(table, request).columns;
}

// -1 if there is none. In a later file, a position may have become a feature's.
int64_t weights_column(const ParsedTable& table, const DataRequest& request) {
  const std::string& name = request.recipe.reading.sample_weights;
  const std::set<int64_t> found =
      listed_columns(table, "sample-weights", name.empty() ? Names() : Names{name}, request);
  const int64_t column = found.empty() ? -1 : *found.begin();
  const bool is_feature = column >= 0 && !request.is_for_training() && !table.names.empty() &&
                          std::ranges::count(trained_columns(request, samples_field),
                                             table.names[column], &Column::name) > 0;
  return is_feature ? -1 : column;
}

}  // namespace

const std::vector<Column>& trained_columns(const DataRequest& request, const std::string& field) {
  static const std::vector<Column> none;
  const Field* found = find_field(request.schema, field);
  return found != nullptr ? found->columns : none;
}

Names names_of(const std::vector<Column>& columns) {
  Names names(columns.size());
  std::ranges::transform(columns, names.begin(), &Column::name);
  return std::ranges::all_of(names, &std::string::empty) ? Names() : names;
}

Names label_names(const DataRequest& request) {
  const Names& given = request.recipe.reading.label_columns;
  return given.empty() ? usual_labels : given;
}

std::set<int64_t> listed_columns(const ParsedTable& table, const std::string& option,
                                 const Names& entries, const DataRequest& request) {
  std::set<int64_t> columns;
  for (const std::string& entry : entries) {
    if (const int64_t column = find_column(table, entry); column >= 0) {
      columns.insert(column);
    } else if (request.is_for_training()) {
      refuse("--{} {} is not one column of {}, which has {}", option, excerpt(entry), table.path,
             table.columns_text());
    }
  }
  return columns;
}

ColumnIndices match_names(const Names& wanted, const Names& names,
                          const ColumnIndices& candidates) {
  ColumnIndices found(wanted.size(), -1);
  std::set<int64_t> unpaired(candidates.begin(), candidates.end());
  for (const bool folds : {false, true}) {
    std::multimap<std::string, int64_t> columns;
    for (const int64_t column : unpaired) {
      columns.emplace(folds ? folded_name(names[column]) : names[column], column);
    }
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (found[i] >= 0) {
        continue;
      }
      const std::string key = folds ? folded_name(wanted[i]) : wanted[i];
      if (const auto entry = columns.lower_bound(key);
          entry != columns.end() && entry->first == key) {
        found[i] = entry->second;
        unpaired.erase(entry->second);
        columns.erase(entry);
      }
    }
  }
  return found;
}

Roles assign_roles(const ParsedTable& table, const DataRequest& request) {
  const ReadingOptions& options = request.recipe.reading;
  std::set<int64_t> unused =
      listed_columns(table, "ignore-columns", options.ignored_columns, request);
  Roles roles;
  const std::vector<Column>& trained = trained_columns(request, samples_field);
  // A position in the run's --ignore-columns describes the training file, so a feature's name
  // holds.
  if (!request.is_for_training() && !table.names.empty()) {
    std::erase_if(unused, [&](int64_t column) {
      return std::ranges::count(trained, table.names[column], &Column::name) > 0 &&
             std::ranges::count(table.names, table.names[column]) == 1;
    });
  }
  roles.has_row_index =
      !table.names.empty() && (table.names[0].empty() || table.names[0] == "Unnamed: 0") &&
      !listed_columns(table, "keep-columns", options.kept_columns, request).contains(0) &&
      (names_of(trained).empty() || trained[0].name != table.names[0]);
  if (roles.has_row_index) {
    unused.insert(0);
  }
  const int64_t weights = weights_column(table, request);
  if (weights >= 0) {
    unused.insert(weights);
  }
  FoundTargets targets =
      request.use == DataUse::prediction
          ? FoundTargets{unused_labels(table, table.width() - std::ssize(unused), request)}
          : find_targets(table, request);
  unused.insert(targets.columns.begin(), targets.columns.end());
  if (request.wants_targets()) {
    if (targets.columns.empty()) {
      refuse("{}", targets.error);
    }
    roles.targets = std::move(targets.columns);
    if (std::ranges::count(roles.targets, weights) == 0) {
      roles.weights = weights;
    } else if (request.is_for_training()) {
      refuse("--sample-weights names the column of the targets in {}; name another", table.path);
    }
    roles.has_row_index = roles.has_row_index && std::ranges::count(roles.targets, 0) == 0;
  }
  roles.features = all_columns(table);
  std::erase_if(roles.features, [&](int64_t column) { return unused.contains(column); });
  return roles;
}

}  // namespace lockstep::data
