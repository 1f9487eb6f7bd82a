#include "data/tables/csv.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t csv_buffer_bytes = 1 << 16;

std::optional<double> plain_number(std::string_view text) {
  double value = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, value);
  if (rest != end || error == std::errc::invalid_argument) {
    return std::nullopt;
  }
  if (error == std::errc::result_out_of_range) {
    return text.find('-', 1) == std::string_view::npos ? INFINITY : 0;
  }
  return value;
}

// Whether the digits are as "1,234" or "-12,345,678".
bool is_grouped(std::string_view digits, char separator) {
  digits.remove_prefix(digits.starts_with('-') ? 1 : 0);
  if (digits.size() < 5 || digits.size() % 4 == 0 || digits[0] == '0') {
    return false;
  }
  for (size_t i = 0; i < digits.size(); ++i) {
    const bool is_digit = digits[i] >= '0' && digits[i] <= '9';
    if ((digits.size() - i) % 4 == 0 ? digits[i] != separator : !is_digit) {
      return false;
    }
  }
  return true;
}

}  // namespace

int64_t Record::width() const {
  return cells.rend() -
         std::find_if_not(cells.rbegin(), cells.rend(), std::mem_fn(&std::string::empty));
}

int64_t Record::count_numbers() const {
  return std::ranges::count_if(cells, [](const std::string& cell) {
    return parse_cell(cell, DecimalMark::point) || parse_cell(cell, DecimalMark::comma);
  });
}

// "#N/A,1,2" and "#ff0000,1,2" are samples.
bool Record::is_comment() const {
  const std::string& start = cells[0];
  return start.starts_with('#') && (start == "#" || start[1] == ' ' || count_numbers() == 0);
}

RecordReader::RecordReader(const Storage& text, char delimiter, std::string path)
    : text_(text), delimiter_(delimiter), path_(std::move(path)) {
  if (text.text(0, std::ssize(utf8_mark)) == utf8_mark) {
    buffer_end_ = std::ssize(utf8_mark);
  }
}

int RecordReader::peek() {
  if (at_ == buffer_.size()) {
    buffer_ = text_.text(buffer_end_, csv_buffer_bytes);
    buffer_end_ += std::ssize(buffer_);
    at_ = 0;
  }
  return buffer_.empty() ? end_of_text : static_cast<unsigned char>(buffer_[at_]);
}

// Every kind of line end comes out as one '\n'.
int RecordReader::take() {
  const int c = peek();
  if (c == end_of_text) {
    return c;
  }
  ++at_;
  if (++record_bytes_ > max_line_bytes) {
    refuse("{}, line {}: the row is longer than the limit of {}; is a quote left open?", path_,
           line_, bytes_text(max_line_bytes));
  }
  if (c != '\r' && c != '\n') {
    return c;
  }
  if (c == '\r' && peek() == '\n') {
    ++at_;
  }
  ++line_;
  return '\n';
}

// Returns the character that ended the cell: the delimiter, '\n' or end_of_text.
int RecordReader::read_cell(std::string& cell, const Record& record) {
  cell.clear();
  while (peek() == ' ' || (peek() == '\t' && delimiter_ != '\t')) {
    take();
  }
  if (peek() == '"') {
    take();
    // Within quotes, two quotes stand for one.
    for (int c = take(); c != '"' || peek() == '"'; c = take()) {
      if (c == end_of_text) {
        refuse("{}, line {}: a quote is never closed", path_, record.line);
      }
      cell += static_cast<char>(c == '"' ? take() : c);
    }
  }
  int c = take();
  for (; c != delimiter_ && c != '\n' && c != end_of_text; c = take()) {
    cell += static_cast<char>(c);
  }
  if (const std::string_view bare = without_blanks(cell); bare.size() != cell.size()) {
    cell = std::string(bare);
  }
  return c;
}

bool RecordReader::next(Record& record) {
  while (peek() != end_of_text) {
    record.line = line_;
    record_bytes_ = 0;
    size_t count = 0;
    do {
      if (count == max_columns) {
        refuse("{}, line {}: more than the limit of {} columns", path_, line_,
               count_text(max_columns));
      }
      record.cells.resize(std::max(record.cells.size(), ++count));
    } while (read_cell(record.cells[count - 1], record) == delimiter_);
    record.cells.resize(count);
    if (const int64_t width = record.width(); width > 0) {
      // Being invisible, this byte would make a class of its own, or a puzzling message.
      if (record.cells[0].starts_with('\x1A') || record.cells[width - 1].ends_with('\x1A')) {
        refuse("{}, line {} has the byte 0x1A (Ctrl-Z), an old end-of-file mark; remove it", path_,
               record.line);
      }
      return true;
    }
  }
  return false;
}

std::optional<Number> parse_cell(std::string_view cell, DecimalMark mark) {
  constexpr std::string_view typeset_minus = "\u2212";
  if (mark != DecimalMark::comma) {
    if (const std::optional<double> value = plain_number(cell)) {
      return Number{*value, cell.find('.') == std::string_view::npos ? '\0' : '.'};
    }
  }
  std::string text(cell.substr(cell.starts_with('+') && !cell.starts_with("+-") ? 1 : 0));
  if (text.starts_with(typeset_minus)) {
    text.replace(0, typeset_minus.size(), "-");
  }
  const bool has_comma = text.find(',') != std::string::npos;
  const char decimal =
      mark == DecimalMark::comma || (mark == DecimalMark::automatic && has_comma) ? ',' : '.';
  const char grouping = decimal == ',' ? '.' : ',';
  const size_t decimal_at = text.find(decimal);
  if (text.find(grouping) != std::string::npos) {
    if (mark == DecimalMark::automatic || text.rfind(grouping) > decimal_at ||
        !is_grouped(std::string_view(text).substr(0, decimal_at), grouping)) {
      return std::nullopt;
    }
    std::erase(text, grouping);
  }
  const bool may_be_grouped = is_grouped(text, ',');
  std::ranges::replace(text, ',', '.');
  const std::optional<double> value = plain_number(text);
  if (!value) {
    return std::nullopt;
  }
  return Number{*value, decimal_at == std::string::npos ? '\0' : decimal, may_be_grouped};
}

}  // namespace lockstep::data
