#include <algorithm>
#include <cmath>

#include "data/tables/decimal_mark.hpp"
#include "data/tables/encoded_array.hpp"
#include "data/tables/spellings.hpp"
#include "data/tables/table_set.hpp"
#include "data/tables/tables.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

bool has_same_features(const Column& a, const Column& b) {
  return a.name == b.name && a.categories == b.categories && a.has_gaps == b.has_gaps &&
         a.unit == b.unit && (!a.has_gaps || a.fill == b.fill);
}

// Packed tables are read in place if they all have the features that are wanted.
bool keep_packed_tables(std::vector<FileContents>& files, const DataRequest& request) {
  const std::vector<Column>& trained = trained_columns(request, samples_field);
  const bool is_new = request.schema.empty();
  const std::vector<Column>* wanted = trained.empty() ? nullptr : &trained;
  for (const FileContents& file : files) {
    const Names& gap_marks = request.recipe.reading.missing_values;
    const bool has_other_marks = !file.columns.empty() && !gap_marks.empty() &&
                                 original_of(file, samples_field).missing_values != gap_marks;
    if (file.table || has_other_marks) {
      return false;
    }
    if (!file.columns.empty() && (is_new || !trained.empty())) {
      wanted = wanted != nullptr ? wanted : &file.columns;
      if (!std::ranges::equal(file.columns, *wanted, has_same_features)) {
        return false;
      }
    }
  }
  if (!is_new && !files[0].columns.empty()) {
    files[0].columns = trained;
  }
  return true;
}

TableFile table_file(FileContents& contents, const DataRequest& request) {
  const ReadingOptions& options = request.recipe.reading;
  TableFile file = {.contents = &contents, .table = std::move(contents.table)};
  if (!file.table) {
    file.table = decoded_table(contents, options.missing_values);
    file.is_packed = true;
    for (int64_t column = 0; column < file.table->width(); ++column) {
      file.features.push_back(column);
      if (!contents.columns[column].categories.empty()) {
        file.category_columns.insert(column);
      }
    }
    return file;
  }
  const ParsedTable& table = *file.table;
  Roles roles = assign_roles(table, request);
  check_no_total(table);
  file.features = std::move(roles.features);
  file.targets = std::move(roles.targets);
  file.weights = roles.weights;
  if (file.weights >= 0) {
    file.number_columns.push_back(file.weights);
  }
  file.category_columns =
      listed_columns(table, "category-columns", options.category_columns, request);
  file.kept_columns = listed_columns(table, "keep-columns", options.kept_columns, request);
  file.parsing.mark = options.decimal_mark;
  if (roles.has_row_index) {
    contents.notes.emplace_back("unnamed first column skipped as a row index");
  }
  return file;
}

// Checks the numbers, and parses the file again if its Parsing would give other cells.
void settle_cells(TableFile& file, bool has_usual_gaps) {
  const ParsedTable& table = *file.table;
  for (const int64_t column : file.number_columns) {
    check_numbers({&table, column}, has_usual_gaps);
  }
  bool differs = !file.parsing.skipped_lines.empty() ||
                 std::ranges::any_of(file.parsing.text_columns, [&](int64_t column) {
                   return table.columns[column].numbers > 0;
                 });
  if (file.parsing.mark == DecimalMark::automatic) {
    const FoundMark found = decimal_mark_of(table, file.number_columns);
    file.parsing.mark = found.mark;
    differs = differs || found.needs_parsing;
    if (found.mark == DecimalMark::comma) {
      file.contents->notes.emplace_back("decimal commas");
    }
  }
  if (!differs) {
    return;
  }
  auto again = std::make_shared<const ParsedTable>(table.parse(file.parsing));
  if (again->width() != table.width() ||
      again->rows + std::ssize(file.parsing.skipped_lines) != table.rows) {
    refuse("{} changed while it was read", table.path);
  }
  file.table = std::move(again);
  for (const int64_t column : file.number_columns) {
    check_numbers({file.table.get(), column}, has_usual_gaps);
  }
}

// A gap becomes NaN, which the start-up check refuses with its line.
void encode_weights(const TableFile& file) {
  if (file.weights >= 0) {
    ColumnCode code = {.column = file.weights};
    code.texts.assign(file.table->columns[file.weights].spellings.size(), {0, NAN});
    file.contents->weights = encoded_array(file.table, {code}, {}, DType::f32);
  }
}

// Gives each class one spelling in all tables: that of `known`, or else the first.
void unify_class_names(const std::vector<FileContents*>& tables, Names known) {
  NameIndex index(known);
  for (FileContents* contents : tables) {
    const size_t before = known.size();
    for (std::string& name : contents->class_names) {
      if (const int32_t found = index.find(name); found != NameIndex::none) {
        name = known[found];
      } else {
        known.push_back(name);
      }
    }
    if (known.size() > before) {
      index = NameIndex(known);
    }
  }
}

}  // namespace

DType exact_dtype(const TableSet& set, const ColumnIndices TableFile::*columns) {
  for (const TableFile& file : set.files) {
    for (const int64_t column : file.*columns) {
      if (file.table->columns[column].largest > 0x1p24) {
        return DType::f64;
      }
    }
  }
  return DType::f32;
}

void encode_tables(std::vector<FileContents>& files, const DataRequest& request) {
  std::vector<FileContents*> tables;
  for (FileContents& contents : files) {
    if (contents.table || !contents.columns.empty()) {
      tables.push_back(&contents);
    }
  }
  if (tables.empty()) {
    return;
  }
  TableSet set = {request};
  if (!keep_packed_tables(files, request)) {
    for (FileContents* contents : tables) {
      set.files.push_back(table_file(*contents, request));
    }
    choose_features(set);
    choose_targets(set);
    for (TableFile& file : set.files) {
      settle_cells(file, set.has_usual_gaps());
      if (!file.is_packed) {
        file.contents->row_name = [table = file.table](int64_t row) {
          return table->place(table->line(row));
        };
      }
    }
    encode_features(set);
    encode_targets(set);
    std::ranges::for_each(set.files, encode_weights);
    files[0].notes.insert(files[0].notes.end(), set.notes.begin(), set.notes.end());
  }
  const Names trained = class_names(request.schema);
  unify_class_names(tables, trained.empty() ? set.classes : trained);
}

}  // namespace lockstep::data
