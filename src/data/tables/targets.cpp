// The labels or values that a set's target columns hold.

#include <algorithm>

#include "data/tables/encoded_array.hpp"
#include "data/tables/spellings.hpp"
#include "data/tables/table_set.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// Among class names, "NA" may be North America and "?" a sign.
void check_class_names(const Part& part, const TableFile& file, const TableSet& set,
                       const NameIndex& trained) {
  if (const int64_t line = part.profile().overflow_line; line != 0) {
    refuse("{}: beyond the limit of {} classes, each named in {} bytes", part.table->place(line),
           count_text(max_spellings), count_text(max_class_name_bytes));
  }
  for (const Spelling& spelling : part.profile().spellings) {
    if (!spelling.text.empty() && set.has_usual_gaps() && is_gap_mark(spelling.text) &&
        !file.category_columns.contains(part.column) &&
        trained.find_exact(spelling.text) == NameIndex::none) {
      refuse(
          "{0}: the label {1} could be missing or a class; give --missing-values {1} to leave such "
          "rows out, or --category-columns {2} to keep them",
          part.table->place(spelling.line), excerpt(spelling.text), part.name());
    }
  }
}

void skip_rows_without_targets(TableFile& file, bool has_class_names) {
  const ParsedTable& table = *file.table;
  const auto has_text = [&](int64_t column) { return !table.columns[column].spellings.empty(); };
  if (std::ranges::none_of(file.targets, has_text)) {
    return;
  }
  table.for_each_row(0, table.rows, [&](std::span<const Cell> cells) {
    for (const int64_t column : file.targets) {
      const Cell cell = cells[column];
      if (cell.is_text() &&
          (!has_class_names || table.columns[column].spellings[cell.spelling()].text.empty())) {
        file.parsing.skipped_lines.insert(static_cast<int64_t>(cells.back().number));
      }
    }
  });
  if (std::ssize(file.parsing.skipped_lines) == table.rows) {
    refuse("{} has no row with a target in column {}", table.path,
           table.column_text(file.targets[0]));
  }
}

}  // namespace

void choose_targets(TableSet& set) {
  Parts labels;
  ColumnHints hints = {.has_usual_gaps = set.has_usual_gaps()};
  for (const TableFile& file : set.files) {
    if (set.request.targets == TargetKind::classes && file.targets.size() == 1) {
      labels.push_back({file.table.get(), file.targets[0]});
      hints.is_category = hints.is_category || file.category_columns.contains(file.targets[0]);
    }
  }
  const Names trained = class_names(set.request.schema);
  const NameIndex trained_index(trained);
  set.has_class_names = !labels.empty() && are_class_names(labels, hints, trained);
  int64_t skipped = 0;
  for (TableFile& file : set.files) {
    for (const int64_t column : file.targets) {
      if (set.has_class_names) {
        check_class_names({file.table.get(), column}, file, set, trained_index);
        file.parsing.text_columns.insert(column);
      } else {
        check_numbers({file.table.get(), column}, set.has_usual_gaps());
        file.number_columns.push_back(column);
      }
    }
    skip_rows_without_targets(file, set.has_class_names);
    skipped += std::ssize(file.parsing.skipped_lines);
  }
  if (skipped > 0) {
    set.notes.push_back(counted(skipped, "row") + " without a target left out");
  }
}

void encode_targets(TableSet& set) {
  const bool has_labels = set.request.targets == TargetKind::classes;
  const DType dtype = has_labels ? DType::f64 : exact_dtype(set, &TableFile::targets);
  std::vector<Spelling> spellings;
  const TableFile* first = nullptr;
  for (const TableFile& file : set.files) {
    if (file.targets.empty()) {
      continue;
    }
    first = first != nullptr ? first : &file;
    FileContents& contents = *file.contents;
    std::vector<ColumnCode> codes;
    for (const int64_t column : file.targets) {
      ColumnCode code = {.column = column, .offset = std::ssize(codes)};
      // With the gaps skipped, only class names are left as text.
      for (const Spelling& spelling : file.table->columns[column].spellings) {
        code.texts.push_back({0, static_cast<double>(code.texts.size())});
        contents.class_names.push_back(spelling.text);
        spellings.push_back(spelling);
      }
      codes.push_back(std::move(code));
      contents.target_columns.push_back(
          {file.table->names.empty() ? "" : file.table->names[column]});
    }
    const Shape shape = has_labels && codes.size() == 1 ? Shape() : Shape{std::ssize(codes)};
    contents.targets = encoded_array(file.table, std::move(codes), shape, dtype);
  }
  if (first == nullptr) {
    return;
  }
  Names columns;
  for (const int64_t column : first->targets) {
    columns.push_back(first->table->column_text(column));
  }
  set.notes.push_back(columns.size() > 12 ? "targets in " + counted(std::ssize(columns), "column")
                                          : "targets in column " + join(columns, " and "));
  if (set.has_class_names && class_names(set.request.schema).empty()) {
    const Part part = {first->table.get(), first->targets[0]};
    set.classes = distinct_names(spellings, set.request.recipe.path, part.name(),
                                 first->category_columns.contains(part.column));
  }
}

}  // namespace lockstep::data
