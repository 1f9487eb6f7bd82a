#pragma once

#include <string>
#include <vector>

#include "data/tables/cells.hpp"
#include "data/tables/tables.hpp"

// csv_records.cpp splits text into records and cells. csv_delimiter.cpp and csv_header.cpp find the
// table in the first records, and csv.cpp parses it.

namespace lockstep::data {

struct Record {
  int64_t line = 0;                // where it starts, from 1
  std::vector<std::string> cells;  // without quotes or surrounding whitespace

  // The number of cells, not counting empty ones at the end.
  int64_t width() const;
  int64_t count_numbers() const;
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

// The first records of a file.
struct Preview {
  char delimiter = ',';
  std::vector<Record> records;
  int64_t width = 0;  // of the table, judged by the commonest number of cells
};

Preview find_delimiter(const Storage& text, const std::string& path);
// The refusal of prose.
std::string not_a_table(const std::string& path);

// Where the table lies in a CSV file.
struct CsvLayout {
  char delimiter = ',';
  int64_t width = 0;
  Names names;             // empty without a header
  int64_t first_line = 0;  // of the samples
  int64_t title_lines = 0;
  bool starts_with_text = false;  // the first column is text, so a sample may start with '#'

  bool is_comment(const Record& record) const;
};

CsvLayout find_header(const Preview& preview, const std::string& path, const DataRequest& request);

}  // namespace lockstep::data
