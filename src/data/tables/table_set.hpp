#pragma once

#include "data/tables/column_kinds.hpp"
#include "data/tables/roles.hpp"

// encode_tables() takes three steps. It chooses the columns and their kinds, parses a file again if
// those choices change how its cells read, and then collects the categories, fills and classes and
// makes the arrays.

namespace lockstep::data {

struct TableFile {
  FileContents* contents = nullptr;
  std::shared_ptr<const ParsedTable> table;
  bool is_packed = false;  // then its targets are already an array
  ColumnIndices features;  // in the order of the set's columns
  ColumnIndices targets;
  int64_t weights = -1;
  std::set<int64_t> category_columns;  // those that an option or a packed file names
  std::set<int64_t> kept_columns;
  Parsing parsing;
  ColumnIndices number_columns;
};

struct TableSet {
  const DataRequest& request;
  std::vector<TableFile> files;
  std::vector<ColumnKind> kinds;  // of the features
  bool has_class_names = false;
  Names classes;  // of the parsed files, for a model that has none yet
  Names notes;

  bool has_usual_gaps() const { return request.recipe.reading.missing_values.empty(); }
};

void choose_features(TableSet& set);
void encode_features(TableSet& set);

// Also marks the rows that have no target as skipped.
void choose_targets(TableSet& set);
void encode_targets(TableSet& set);

// float32 would round whole numbers above 2^24.
DType exact_dtype(const TableSet& set, const ColumnIndices TableFile::*columns);

}  // namespace lockstep::data
