#include "data/tables/csv.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <numeric>
#include <set>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// The first records of the file, parsed with one candidate delimiter.
struct Trial {
  char delimiter;
  std::vector<Record> records;
  int64_t numbers = 0;
  int64_t width = 0;  // the commonest among the rows that have a number
  std::string error;
};

Trial try_delimiter(const Storage& text, char delimiter, const std::string& path) {
  Trial trial = {delimiter};
  std::map<int64_t, int64_t> rows_by_width;
  try {
    RecordReader reader(text, delimiter, path);
    Record record;
    int64_t cells = 0;
    for (int64_t rows = 0; (rows < 3 || (rows < 100 && cells < 10'000)) &&
                           trial.records.size() < 1000 && reader.next(record);) {
      if (const int64_t numbers = record.count_numbers(); numbers > 0) {
        trial.numbers += numbers;
        ++rows_by_width[record.width()];
        ++rows;
      }
      cells += record.width();
      trial.records.push_back(record);
    }
  } catch (const Error& error) {
    trial.error = error.what();  // reported only if this delimiter is chosen
  }
  for (const auto& [width, rows] : rows_by_width) {
    trial.width = trial.width == 0 || rows >= rows_by_width[trial.width] ? width : trial.width;
  }
  return trial;
}

// The delimiter is the candidate that yields the most numeric cells.
Trial best_trial(const Storage& text, const std::string& path) {
  Trial best = try_delimiter(text, ',', path);
  for (const char delimiter : {';', '\t', '|'}) {
    Trial trial = try_delimiter(text, delimiter, path);
    // "1,5;2,5;a" may tie, because splitting at commas also yields numbers.
    const bool wins_tie = trial.width > 1 && best.delimiter == ',';
    if (trial.numbers > best.numbers || (trial.numbers == best.numbers && wins_tie)) {
      best = std::move(trial);
    }
  }
  // Spaces may just be padding around another delimiter, so they must yield twice as many.
  if (Trial trial = try_delimiter(text, ' ', path); trial.numbers > 2 * best.numbers) {
    best = std::move(trial);
  }
  if (!best.error.empty()) {
    refuse("{}", best.error);
  }
  if (best.numbers == 0) {
    refuse(
        "{} is text, but has no rows of numbers between commas, semicolons or tabs. To learn the "
        "text itself, use --model gpt, or an ONNX model with --context",
        path);
  }
  return best;
}

// Column names match regardless of case, and of spaces, dashes or underscores between words.
std::string plain_name(std::string_view name) {
  std::string plain = lower_case(valid_utf8(name));
  std::ranges::replace_if(
      plain, [](char c) { return c == '_' || c == '-'; }, ' ');
  return plain;
}

std::vector<int64_t> columns_named(const Names& names, const Names& wanted) {
  std::vector<int64_t> columns;
  for (int64_t column = 0; column < std::ssize(names); ++column) {
    if (std::ranges::count(wanted, plain_name(names[column]), plain_name) > 0) {
      columns.push_back(column);
    }
  }
  return columns;
}

// The names given with --label-column, or else the conventional ones.
Names label_names(const Names& given) {
  return given.empty() ? Names{"label", "class", "target", "labels", "targets"} : given;
}

// numpy.savetxt puts "# " before its header.
Names as_names(const Record& record, char delimiter) {
  Names names(record.cells.begin(), record.cells.begin() + record.width());
  if (names[0] == "#" && delimiter == ' ') {
    names.erase(names.begin());
  } else if (names[0].starts_with('#')) {
    names[0] = std::string(trimmed(names[0].substr(1)));
  }
  return names;
}

// pandas writes the header 0,1,2,... for columns that have no names.
bool only_counts_columns(const Record& record) {
  for (int64_t column = 0; column < record.width(); ++column) {
    if (record.cells[column] != std::to_string(column)) {
      return false;
    }
  }
  return record.width() > 3;
}

enum class RowKind {
  label_header,   // it names the label column, so it is the header
  text_header,    // text in every column: the header, unless a later row is
  title,          // other text, or a comment
  numeric_title,  // "Date,2024" or "0,1,2,3": a title above a header, but a sample below one
  sample,
};

RowKind classify_row(const Record& record, const Trial& trial, const Names& labels) {
  const Names names = as_names(record, trial.delimiter);
  const int64_t filled = std::ssize(names) - std::ranges::count(names, "");
  if (filled >= std::min<int64_t>(trial.width, 2) && !columns_named(names, labels).empty()) {
    return RowKind::label_header;
  }
  const int64_t numbers = record.count_numbers();
  if (numbers == 0 && std::ssize(names) == trial.width && filled >= trial.width - 1) {
    return RowKind::text_header;
  }
  if (numbers == 0 || record.is_comment()) {
    return RowKind::title;
  }
  const bool is_dated_title = filled == 2 && numbers == 1 && trial.width > 3;
  return is_dated_title || only_counts_columns(record) ? RowKind::numeric_title : RowKind::sample;
}

// Sets the table's names, width and first line. Titles and comments may precede the header.
void find_header(const Trial& trial, const Names& label_columns, Table& table) {
  Names labels = label_names(label_columns);
  std::erase_if(labels, [](const std::string& name) { return parse_cell(name).has_value(); });
  auto row = trial.records.begin();
  for (; row != trial.records.end(); ++row) {
    const RowKind kind = classify_row(*row, trial, labels);
    if (kind == RowKind::sample || (kind == RowKind::numeric_title && !table.names.empty())) {
      break;
    }
    if (kind == RowKind::label_header || kind == RowKind::text_header) {
      table.names = as_names(*row, trial.delimiter);
    }
    if (kind == RowKind::label_header) {
      row = std::ranges::find_if_not(row + 1, trial.records.end(), &Record::is_comment);
      break;
    }
  }
  table.first_line = row == trial.records.end() ? 0 : row->line;
  table.width = table.names.empty() ? trial.width : std::ssize(table.names);
  if (const int64_t titles = row - trial.records.begin() - (table.names.empty() ? 0 : 1);
      titles > 0) {
    table.notes.push_back(counted(titles, "title line") + " skipped");
  }
}

// By name, by number from 1, or as "first" or "last". -1 if there is no single such column.
int64_t find_column(const Table& table, const std::string& wanted) {
  if (const std::vector<int64_t> named = columns_named(table.names, {wanted}); !named.empty()) {
    return named.size() == 1 ? named[0] : -1;
  }
  if (lower_case(wanted) == "first" || lower_case(wanted) == "last") {
    return lower_case(wanted) == "first" ? 0 : table.width - 1;
  }
  int64_t number = 0;
  const char* end = wanted.data() + wanted.size();
  const bool is_number = std::from_chars(wanted.data(), end, number).ptr == end;
  return is_number && number >= 1 && number <= table.width ? number - 1 : -1;
}

std::string columns_text(const Table& table) {
  return table.names.empty() ? counted(table.width, "column") + " and no header"
                             : "the columns " + name_list(table.names);
}

void find_targets(const Names& wanted, const std::string& path, Table& table) {
  if (wanted.empty()) {
    table.targets = columns_named(table.names, label_names({}));
    if (table.targets.size() != 1) {
      table.targets.clear();
      table.missing_targets = fmt::format(
          "{} has {}, so not one column named label, class or target; give --label-column a name, "
          "a number from 1, first or last",
          path, columns_text(table));
    }
  }
  for (const std::string& name : wanted) {
    table.targets.push_back(find_column(table, name));
    if (table.targets.back() < 0) {
      table.targets.clear();
      table.missing_targets = fmt::format("--label-column {} is not one column of {}, which has {}",
                                          excerpt(name), path, columns_text(table));
      return;
    }
  }
}

// All columns except those of --ignore-columns, and pandas' row index.
std::vector<int64_t> used_columns(const std::string& path, const DataRequest& request,
                                  Table& table) {
  std::set<int64_t> ignored;
  for (const std::string& name : request.recipe.reading.ignored_columns) {
    const int64_t column = find_column(table, name);
    if (column < 0 && request.is_for_training()) {
      refuse("--ignore-columns {} is not one column of {}, which has {}", excerpt(name), path,
             columns_text(table));
    }
    ignored.insert(column);
  }
  if (!table.names.empty() && (table.names[0].empty() || table.names[0] == "Unnamed: 0")) {
    ignored.insert(0);
    table.notes.emplace_back("unnamed first column skipped as a row index");
  }
  std::vector<int64_t> columns(table.width);
  std::iota(columns.begin(), columns.end(), 0);
  std::erase_if(columns, [&](int64_t column) { return ignored.contains(column); });
  return columns;
}

// A later file may order its columns differently, or have more of them.
void match_features(const Names& wanted, const std::string& path, Table& table) {
  std::map<std::string, int64_t> columns;
  for (const int64_t column : table.features) {
    columns.emplace(plain_name(table.names[column]), column);
  }
  table.features.clear();
  for (const std::string& name : wanted) {
    if (!columns.contains(name)) {
      refuse("{} lacks the feature {} of the training data; it has {}", path, excerpt(name),
             columns_text(table));
    }
    table.features.push_back(columns[name]);
  }
}

void assign_columns(const std::string& path, const DataRequest& request, Table& table) {
  table.features = used_columns(path, request, table);
  const Names& label_columns = request.recipe.reading.label_columns;
  // A file for prediction that has exactly the model's number of features has no label column.
  const bool lacks_labels = request.use == DataUse::prediction && !request.input_shape.empty() &&
                            std::ssize(table.features) == element_count(request.input_shape) &&
                            columns_named(table.names, label_names(label_columns)).empty();
  Names trained;
  for (size_t i = 0; !request.schema.empty() && i < request.schema[0].columns.size(); ++i) {
    trained.push_back(request.schema[0].columns[i].name);
  }
  const bool goes_by_name = !table.names.empty() && !trained.empty();
  if (request.use != DataUse::prediction || !(lacks_labels || goes_by_name)) {
    find_targets(label_columns, path, table);
  }
  const std::set<int64_t> targets(table.targets.begin(), table.targets.end());
  std::erase_if(table.features, [&](int64_t column) { return targets.contains(column); });
  if (goes_by_name) {
    match_features(trained, path, table);
  }
  if (table.features.empty()) {
    refuse("{} has {}, which leaves none for the features", path, columns_text(table));
  }
}

}  // namespace

std::string Table::column_text(int64_t column) const {
  return std::to_string(column + 1) + (names.empty() ? "" : " (" + excerpt(names[column]) + ")");
}

Names Table::feature_names() const {
  Names plain;
  for (size_t i = 0; i < features.size() && !names.empty(); ++i) {
    plain.push_back(plain_name(names[features[i]]));
  }
  return std::set(plain.begin(), plain.end()).size() == plain.size() ? plain : Names();
}

Table find_table(const Storage& text, const std::string& path, const DataRequest& request) {
  const Trial trial = best_trial(text, path);
  Table table = {.delimiter = trial.delimiter};
  find_header(trial, request.recipe.reading.label_columns, table);
  if (table.first_line == 0) {
    refuse("{} has no samples below its header", path);
  }
  assign_columns(path, request, table);
  return table;
}

}  // namespace lockstep::data
