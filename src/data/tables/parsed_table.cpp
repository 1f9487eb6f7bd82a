#include "data/tables/parsed_table.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t cell_bytes = sizeof(Cell);

bool fits_float(double value) {
  return std::isfinite(static_cast<float>(value));
}

// "$5" and "TRUE" may stand beside plain numbers, but "5%" and a date may not.
bool can_mix(Unit a, Unit b) {
  const Unit other = a == Unit::none ? b : a;
  return a == b ||
         ((a == Unit::none || b == Unit::none) && other != Unit::percent && other != Unit::date);
}

}  // namespace

Cell ParsedTable::cell(int64_t row, int64_t column) const {
  Cell found;
  cells->read((row * (width() + 1) + column) * cell_bytes,
              std::as_writable_bytes(std::span(&found, 1)));
  return found;
}

void ParsedTable::for_each_row(int64_t first, int64_t count,
                               const std::function<void(std::span<const Cell>)>& visit) const {
  const int64_t stride = width() + 1;
  const int64_t chunk_rows = ceil_div(1 << 13, stride);
  std::vector<Cell> chunk;
  for (int64_t done = 0; done < count; done += chunk_rows) {
    chunk.resize(std::min(chunk_rows, count - done) * stride);
    cells->read((first + done) * stride * cell_bytes, std::as_writable_bytes(std::span(chunk)));
    for (size_t at = 0; at < chunk.size(); at += stride) {
      visit(std::span(chunk).subspan(at, stride));
    }
  }
}

std::string ParsedTable::column_text(int64_t column) const {
  return std::to_string(column + 1) + (names.empty() ? "" : " (" + excerpt(names[column]) + ")");
}

std::string ParsedTable::columns_text() const {
  return names.empty() ? counted(width(), "column") + " and no header"
                       : "the columns " + name_list(names);
}

std::string ParsedTable::place(int64_t line) const {
  return delimiter != '\0' ? fmt::format("{}, line {}", path, line)
                           : fmt::format("{}, row {}", path, line - 1);
}

std::string ParsedTable::place(int64_t line, int64_t column) const {
  return place(line) + ", column " + column_text(column);
}

TableBuilder::TableBuilder(ParsedTable outline, int64_t width, const Parsing& parsing,
                           const Names& missing_values)
    : table_(std::move(outline)),
      parsing_(parsing),
      missing_texts_(missing_values),
      is_text_(width),
      indices_(width),
      row_(width + 1) {
  table_.columns.resize(width);
  table_.cells = cells_ = std::make_shared<SpooledFile>(table_.path);
  for (const int64_t column : parsing.text_columns) {
    is_text_.at(column) = true;
  }
  for (const std::string& text : missing_values) {
    if (const std::optional<Number> number = parse_number(text)) {
      missing_numbers_.push_back(number->value);
    }
  }
}

ParsedTable TableBuilder::finish() {
  cells_->finish();
  return std::move(table_);
}

bool TableBuilder::begin_row(int64_t line) {
  line_ = line;
  column_ = 0;
  row_.back() = {static_cast<double>(line)};
  return !parsing_.skipped_lines.contains(line);
}

// The second comparison finds -999.9 in a file of float32.
bool TableBuilder::is_missing(double value) const {
  return std::ranges::any_of(missing_numbers_, [&](double missing) {
    return value == missing || value == static_cast<float>(missing);
  });
}

void TableBuilder::add_text(const std::string& text) {
  const std::optional<Number> number = parse_cell(text, parsing_.mark);
  if ((number && is_missing(number->value)) || std::ranges::count(missing_texts_, text) > 0) {
    store_text("");
  } else if (number && fits_float(number->value) && !is_text_[column_]) {
    store_number(*number);
  } else {
    store_text(text);
  }
}

void TableBuilder::add_number(const Number& number) {
  if (std::isnan(number.value) || is_missing(number.value)) {
    store_text("");
  } else if (fits_float(number.value) && !is_text_[column_]) {
    store_number(number);
  } else {
    store_text(fmt::format("{}", number.value));
  }
}

void TableBuilder::store_number(const Number& number) {
  ColumnProfile& column = table_.columns[column_];
  const double value = number.value;
  if (column.numbers == 0) {
    column.first = value;
    column.unit = number.unit;
  }
  if (number.unit != column.unit) {
    if (!can_mix(column.unit, number.unit) && column.other_unit_line == 0) {
      column.other_unit_line = line_;
    }
    column.unit = std::max(column.unit, number.unit);
  }
  column.counts_up =
      column.counts_up && value == column.first + static_cast<double>(column.numbers);
  column.is_whole = column.is_whole && value == std::trunc(value);
  column.largest = std::max(column.largest, std::abs(value));
  ++column.numbers;
  if (int64_t& line = column.marks_lines[static_cast<size_t>(number.marks)]; line == 0) {
    line = line_;
  }
  store({value});
}

void TableBuilder::store_text(const std::string& text) {
  ColumnProfile& column = table_.columns[column_];
  auto& indices = indices_[column_];
  const bool overflows =
      std::ssize(text) > max_class_name_bytes ||
      (std::ssize(indices) >= max_spellings && !text.empty() && !indices.contains(text));
  if (overflows && column.overflow_line == 0) {
    column.overflow_line = line_;
  }
  const auto [entry, is_new] =
      indices.try_emplace(overflows ? "" : text, static_cast<uint32_t>(indices.size()));
  if (is_new) {
    column.spellings.push_back({entry->first, 0, line_});
  }
  ++column.spellings[entry->second].count;
  store(Cell::text(entry->second));
}

void TableBuilder::store(Cell cell) {
  row_[column_++] = cell;
  if (column_ + 1 == row_.size()) {
    cells_->append(std::as_bytes(std::span(row_)));
    ++table_.rows;
  }
}

std::string Part::name() const {
  const bool has_name = !table->names.empty() && !table->names[column].empty();
  return has_name ? excerpt(table->names[column]) : std::to_string(column + 1);
}

}  // namespace lockstep::data
