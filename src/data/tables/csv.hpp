#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/tables/tables.hpp"

// csv_records.cpp splits text into records, cells and numbers. csv_table.cpp finds the table in
// them.

namespace lockstep::data {

struct Record {
  int64_t line = 0;                // where it starts, from 1
  std::vector<std::string> cells;  // without quotes or surrounding whitespace

  // The number of cells, not counting empty ones at the end.
  int64_t width() const;
  // The cells that are numbers with either decimal mark.
  int64_t count_numbers() const;
  bool is_comment() const;
};

// Reads UTF-8 text record by record. If the delimiter is a space, a run of spaces counts as one.
class RecordReader {
 public:
  RecordReader(const Storage& text, char delimiter, std::string path);

  // Skips empty records. False at the end.
  bool next(Record& record);

 private:
  static constexpr int end_of_text = -1;

  int peek();
  int take();
  int read_cell(std::string& cell, const Record& record);

  const Storage& text_;
  char delimiter_;
  std::string path_;
  std::string buffer_;
  size_t at_ = 0;
  int64_t buffer_end_ = 0;  // in the text
  int64_t record_bytes_ = 0;
  int64_t line_ = 1;
};

struct Number {
  double value = 0;
  char mark = '\0';             // its decimal mark, if it has one
  bool may_be_grouped = false;  // as "1,234", whose comma could also separate thousands
};

// If the decimal mark is given, the other mark may separate thousands.
std::optional<Number> parse_cell(std::string_view cell, DecimalMark mark = DecimalMark::automatic);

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
