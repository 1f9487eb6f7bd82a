#include "data/tables/csv.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t csv_buffer_bytes = 1 << 16;

}  // namespace

int64_t Record::width() const {
  return cells.rend() -
         std::find_if_not(cells.rbegin(), cells.rend(), std::mem_fn(&std::string::empty));
}

int64_t Record::count_numbers() const {
  return std::ranges::count_if(
      cells, [](const std::string& cell) { return parse_cell(cell).has_value(); });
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
  // For speed, a cell of plain ASCII that ends within the buffer is copied at once.
  const char delimiter = delimiter_;
  const char* start = buffer_.data() + at_;
  const char* end = start;
  while (*end > '"' && *end < '\x7F' && *end != delimiter) {  // the buffer's final NUL stops this
    ++end;
  }
  if (*end == delimiter && end > start && record_bytes_ < max_line_bytes) {
    cell.assign(start, end);
    at_ += cell.size() + 1;
    record_bytes_ += std::ssize(cell) + 1;
    return delimiter;
  }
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

}  // namespace lockstep::data
