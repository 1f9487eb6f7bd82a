#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <memory>
#include <set>
#include <unordered_map>

#include "data/readers/readers.hpp"
#include "data/spooled_file.hpp"
#include "data/tables/cells.hpp"

// A table's cells as its reader found them, before any column has a role. Columns count from 0.

namespace lockstep::data {

inline constexpr int64_t max_spellings = 1 << 20;  // in one column of one file

// A finite number, or a NaN whose low bits index its column's spellings.
struct Cell {
  double number = 0;

  static Cell text(uint32_t index) { return {std::bit_cast<double>(0x7FF8ULL << 48 | index)}; }
  bool is_text() const { return std::isnan(number); }
  uint32_t spelling() const { return static_cast<uint32_t>(std::bit_cast<uint64_t>(number)); }
};

struct Spelling {
  std::string text;  // empty for an empty cell, and for those of --missing-values
  int64_t count = 0;
  int64_t line = 0;  // the first
};

// What one column holds. Each line is the first of its kind, or 0 for none.
struct ColumnProfile {
  std::vector<Spelling> spellings;  // of the cells that are not numbers
  int64_t overflow_line = 0;        // of text past a limit, which is stored as a gap
  int64_t numbers = 0;
  double first = 0;
  double largest = 0;  // in magnitude
  bool is_whole = true;
  bool counts_up = true;  // each number is one more than the last
  Unit unit = Unit::none;
  int64_t other_unit_line = 0;
  std::array<int64_t, marks_count> marks_lines = {};
};

// What only the whole set of files can tell about one of them.
struct Parsing {
  DecimalMark mark = DecimalMark::automatic;
  std::set<int64_t> text_columns;  // their numbers keep their spelling, as "007" must
  std::set<int64_t> skipped_lines;
};

struct ParsedTable {
  std::string path;
  Names names;  // empty without a header
  std::vector<ColumnProfile> columns;
  int64_t rows = 0;
  StoragePointer cells;   // {rows, width + 1} Cells; the last is the row's line
  char delimiter = '\0';  // none in a binary file, where line n is row n - 1
  // Reads the file again. No file stays open in between, as a set may have thousands.
  std::function<ParsedTable(const Parsing&)> parse;

  int64_t width() const { return std::ssize(columns); }
  Cell cell(int64_t row, int64_t column) const;
  int64_t line(int64_t row) const { return static_cast<int64_t>(cell(row, width()).number); }
  void for_each_row(int64_t first, int64_t count,
                    const std::function<void(std::span<const Cell>)>& visit) const;

  // For messages, which count columns from 1.
  std::string column_text(int64_t column) const;          // "3 ('petal')"
  std::string columns_text() const;                       // "the columns 'a', 'b'"
  std::string place(int64_t line) const;                  // "a.csv, line 7"
  std::string place(int64_t line, int64_t column) const;  // "a.csv, line 7, column 3 ('petal')"
};

// Takes each row's cells from left to right.
class TableBuilder {
 public:
  // `outline` has the path, names and delimiter.
  TableBuilder(ParsedTable outline, int64_t width, const Parsing& parsing,
               const Names& missing_values);

  // False for a skipped line, which takes no cells.
  bool begin_row(int64_t line);
  void add_text(const std::string& text);
  void add_number(const Number& number);  // NaN is a gap
  ParsedTable finish();

 private:
  bool is_missing(double value) const;
  void store_number(const Number& number);
  void store_text(const std::string& text);
  void store(Cell cell);

  ParsedTable table_;
  std::shared_ptr<SpooledFile> cells_;
  const Parsing& parsing_;
  const Names& missing_texts_;
  std::vector<double> missing_numbers_;
  std::vector<bool> is_text_;  // by column, as is the next
  std::vector<std::unordered_map<std::string, uint32_t>> indices_;
  std::vector<Cell> row_;
  size_t column_ = 0;
  int64_t line_ = 0;
};

// One column of a set, in one of its files.
struct Part {
  const ParsedTable* table = nullptr;
  int64_t column = 0;

  const ColumnProfile& profile() const { return table->columns[column]; }
  std::string place(int64_t line) const { return table->place(line, column); }
  // For an option's value: the name, or else the number.
  std::string name() const;
};
using Parts = std::vector<Part>;

}  // namespace lockstep::data
