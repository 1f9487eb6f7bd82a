#pragma once

#include <string>
#include <vector>

#include "data/readers/csv_records.hpp"
#include "lockstep/data/dataset.hpp"

namespace lockstep::data {

// Where the table lies in a CSV file, and what each column is. Columns count from 0.
struct Table {
  char delimiter = ',';
  int64_t first_line = 0;  // of the samples
  int64_t width = 0;
  std::vector<std::string> names;  // empty without a header
  std::vector<int64_t> features;
  std::vector<int64_t> targets;
  std::string missing_targets;  // the error to report if there are none
  std::vector<std::string> notes;

  // "3 ('petal')", counting from 1 as people do.
  std::string column_text(int64_t column) const;
  // In lower case; empty unless the header gives every feature a distinct name.
  std::vector<std::string> feature_names() const;
};

// Infers the delimiter, the header and the columns' roles from the first rows.
Table find_table(const Storage& text, const std::string& path, const DataRequest& request);

}  // namespace lockstep::data
