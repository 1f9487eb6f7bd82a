#pragma once

#include "data/tables/parsed_table.hpp"

// Which columns of a table are the targets, and which are the features.

namespace lockstep::data {

using ColumnIndices = std::vector<int64_t>;

// The columns of a field in the request's schema; none if there is no such field.
const std::vector<Column>& trained_columns(const DataRequest& request, const std::string& field);

// None for the columns of a table without a header.
Names names_of(const std::vector<Column>& columns);

// The names that the label column may have.
Names label_names(const DataRequest& request);

// The columns that an option lists. In data to learn from, each entry must be one column.
std::set<int64_t> listed_columns(const ParsedTable& table, const std::string& option,
                                 const Names& entries, const DataRequest& request);

// For each wanted name, its column among the candidates, or -1. The same spelling goes first, and
// then the same folded_name(). Columns of one name are paired in their order.
ColumnIndices match_names(const Names& wanted, const Names& names, const ColumnIndices& candidates);

struct Roles {
  ColumnIndices targets;   // none unless the request wants them
  ColumnIndices features;  // all others but those of --ignore-columns and a row index
  bool has_row_index = false;
  int64_t weights = -1;  // the column of --sample-weights, if the request wants targets
};

Roles assign_roles(const ParsedTable& table, const DataRequest& request);

}  // namespace lockstep::data
