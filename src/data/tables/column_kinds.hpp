#pragma once

#include "data/tables/parsed_table.hpp"

// What a column is, judged over all files of a set.

namespace lockstep::data {

enum class ColumnKind { numbers, categories, identifiers, free_text, empty };

// What the options and the model say about one column.
struct ColumnHints {
  bool is_kept = false;         // --keep-columns
  bool is_category = false;     // --category-columns
  bool has_usual_gaps = true;   // no --missing-values
  bool takes_integers = false;  // the model may look ids up in an embedding
  bool is_only_feature = false;
};

// Refuses a column that has two readings. A column of numbers may still fail check_numbers().
ColumnKind feature_kind(const Parts& parts, const ColumnHints& hints);

// Whether class labels are names rather than numbers. `trained` are the model's class names.
bool are_class_names(const Parts& parts, const ColumnHints& hints, const Names& trained);

// Refuses a column that holds anything but numbers and gaps.
void check_numbers(const Part& part, bool has_usual_gaps);

// Refuses a last row that sums up the others.
void check_no_total(const ParsedTable& table);

}  // namespace lockstep::data
