// Finds the header by comparing each of the first rows with the rows below it.

#include <algorithm>
#include <cmath>
#include <set>

#include "data/tables/csv.hpp"
#include "data/tables/roles.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

enum class RowKind {
  header,
  likely_header,   // the header, unless the next row is one too
  numeric_header,  // the header, unless an earlier row is one
  title,
  numbering,  // "0,1,2,3", which pandas writes for columns that have no names
  unclear,
  sample,
};

bool is_word(const std::string& cell) {
  return !is_gap_among_numbers(cell) && !parse_cell(cell);
}

// numpy.savetxt puts "# " before its header.
Names as_names(const Record& record, char delimiter) {
  Names names(record.cells.begin(), record.cells.begin() + record.width());
  if (names[0] == "#" && delimiter == ' ') {
    names.erase(names.begin());
  } else if (names[0].starts_with('#')) {
    names[0] = std::string(trimmed(names[0].substr(1)));
  }
  return names;
}

bool counts_from_zero(std::span<const std::string> names) {
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] != std::to_string(i)) {
      return false;
    }
  }
  return names.size() > 1;
}

// One column of the rows below a candidate for the header.
struct Below {
  std::multiset<std::string> words;
  std::set<double> values;
  int64_t numbers = 0;

  bool repeats() const {
    return words.size() >= 4 && 3 * std::set(words.begin(), words.end()).size() <= 2 * words.size();
  }
  bool is_far_from(double value) const {
    if (values.size() < 2) {
      return false;
    }
    const double span = *values.rbegin() - *values.begin();
    return value < *values.begin() - span || value > *values.rbegin() + span;
  }
};

// How a row differs from the rows below it.
struct Contrast {
  std::vector<double> numbers;  // in columns of numbers, as are the next two
  int64_t far_numbers = 0;
  int64_t words = 0;
  int64_t known_words = 0;  // in columns of text, as is the next
  int64_t new_words = 0;    // where the other words repeat
  int64_t rows_below = 0;
};

class HeaderFinder {
 public:
  HeaderFinder(const Preview& preview, const DataRequest& request)
      : preview_(preview), request_(request), is_numeric_(preview.width) {
    std::vector<const Record*> rows;
    for (const Record& record : preview.records) {
      if (fits(record) && !record.cells[0].starts_with('#')) {
        rows.push_back(&record);
      }
    }
    // The second half lies below any titles and header.
    rows.erase(rows.begin(), rows.begin() + std::ssize(rows) / 2);
    for (int64_t column = 0; column < preview.width; ++column) {
      int64_t balance = 0;
      for (const Record* row : rows) {
        const std::string& cell = row->cells[column];
        balance += is_gap_among_numbers(cell) ? 0 : parse_cell(cell) ? 3 : -2;
      }
      is_numeric_[column] = balance > 0;
    }
  }

  bool is_numeric(int64_t column) const { return is_numeric_[column]; }
  bool has_numbers() const { return std::ranges::count(is_numeric_, true) > 0; }

  RowKind classify(size_t row) const {
    const Record& record = preview_.records[row];
    const Names names = names_in(row);
    const int64_t width = preview_.width;
    const int64_t filled = std::ssize(names) - std::ranges::count(names, "");
    const int64_t numbers = record.count_numbers();
    // A class may be named "target" too, but then it recurs below.
    if (filled >= std::min<int64_t>(width, 2) && has_known_names(names) &&
        (numbers == 0 || !fits(record) || contrast(row, record.cells).known_words == 0)) {
      return RowKind::header;
    }
    const bool is_full = std::ssize(names) == width && filled >= width - 1 &&
                         (filled > 1 || width == 1 || names[0].empty());
    const bool is_remark =
        CsvLayout{.width = width, .starts_with_text = !is_numeric(0)}.is_comment(record);
    if (!is_full && (is_remark || (!fits(record) && numbers == 0) ||
                     (filled == 2 && numbers == 1 && width > 3 && is_word(record.cells[0]) &&
                      (!fits(record) || record.width() == 2)))) {  // "Date,2024"
      return RowKind::title;
    }
    if (!is_full && !fits(record)) {
      return RowKind::sample;
    }
    const Contrast found = contrast(row, is_full ? names : record.cells);
    if (!is_full) {
      const bool is_text = numbers == 0 && found.known_words == 0 && !record.cells[0].empty();
      return is_text && (found.words > 0 || filled == 1) ? RowKind::title : RowKind::sample;
    }
    if (!found.numbers.empty()) {
      return is_remark ? RowKind::title : classify_numbers(names, found);
    }
    if (has_numbers()) {
      return found.words > found.known_words || (found.words > 0 && row == 0)
                 ? RowKind::likely_header
                 : RowKind::sample;
    }
    if (found.known_words > found.new_words) {
      return RowKind::sample;
    }
    return found.known_words == 0 && found.new_words > 0 ? RowKind::header : RowKind::unclear;
  }

  // R's write.table gives the column of row names no cell in the header.
  Names names_in(size_t row) const {
    Names names = as_names(preview_.records[row], preview_.delimiter);
    if (std::ssize(names) + 1 == preview_.width && !names.empty() && !names[0].empty() &&
        preview_.records[row].cells == names && preview_.records[row].count_numbers() == 0 &&
        (names.size() > 1 || has_known_names(names)) && has_row_names(row + 1)) {
      names.insert(names.begin(), "");
    }
    return names;
  }

 private:
  bool fits(const Record& record) const {
    return std::ssize(record.cells) >= preview_.width && record.width() <= preview_.width;
  }

  bool has_row_names(size_t first) const {
    std::set<std::string> seen;
    for (size_t row = first; row < preview_.records.size(); ++row) {
      const std::string& cell = preview_.records[row].cells[0];
      const std::optional<Number> number = parse_number(cell);
      if (!seen.insert(cell).second || (number && number->marks != Marks::none)) {
        return false;
      }
    }
    return first < preview_.records.size() &&
           preview_.records[first].count_numbers() + (has_numbers() ? 0 : 1) > 0;
  }

  // Whether the row names the label column, or all the columns that the model was trained on.
  bool has_known_names(const Names& names) const {
    std::set<std::string> folded;
    for (const std::string& name : names) {
      folded.insert(folded_name(name));
    }
    const auto is_named = [&](const std::string& name) {
      return folded.contains(folded_name(name));
    };
    for (const std::string& label : label_names(request_)) {
      if (!parse_cell(label) && label != "first" && label != "last" && is_named(label)) {
        return true;
      }
    }
    const Names trained = names_of(trained_columns(request_, samples_field));
    return !trained.empty() && std::ranges::all_of(trained, is_named);
  }

  Contrast contrast(size_t row, const Names& cells) const {
    Contrast found;
    std::set<std::string> categories;
    for (const Column& column : trained_columns(request_, samples_field)) {
      categories.insert(column.categories.begin(), column.categories.end());
    }
    for (int64_t column = 0; column < preview_.width; ++column) {
      const std::string& cell = cells[column];
      const std::optional<Number> number = parse_cell(cell);
      if (is_gap_among_numbers(cell) || (is_numeric(column) && !number)) {
        found.words += is_word(cell) ? 1 : 0;
        continue;
      }
      const Below below = column_below(row, column);
      found.rows_below = std::max(found.rows_below, below.numbers);
      if (is_numeric(column) && number) {
        found.numbers.push_back(number->value);
        found.far_numbers += below.is_far_from(number->value) ? 1 : 0;
      } else if (below.words.contains(cell) || categories.contains(cell)) {
        ++found.known_words;
      } else if (below.repeats()) {
        ++found.new_words;
      }
    }
    return found;
  }

  Below column_below(size_t row, int64_t column) const {
    Below below;
    for (const Record& record : std::span(preview_.records).subspan(row + 1)) {
      if (!fits(record)) {
        continue;
      }
      const std::string& cell = record.cells[column];
      if (!is_numeric(column)) {
        below.words.insert(cell);
      } else if (const auto number = parse_cell(cell); number && std::isfinite(number->value)) {
        below.values.insert(number->value);
        ++below.numbers;
      }
    }
    return below;
  }

  // Wavelengths or years as names are in order, and unlike the values below them.
  static RowKind classify_numbers(const Names& names, const Contrast& found) {
    if (counts_from_zero(names) && names.size() > 3) {
      return RowKind::numbering;
    }
    if (names[0].empty() && counts_from_zero(std::span(names).subspan(1))) {
      return RowKind::header;
    }
    const std::vector<double>& numbers = found.numbers;
    const int64_t count = std::ssize(numbers);
    const bool is_ordered =
        std::ranges::adjacent_find(numbers, std::greater_equal()) == numbers.end() ||
        std::ranges::adjacent_find(numbers, std::less_equal()) == numbers.end();
    bool is_even = count >= 3 && is_ordered;
    for (int64_t i = 2; i < count && is_even; ++i) {
      is_even = std::abs((numbers[i] - numbers[i - 1]) / (numbers[1] - numbers[0]) - 1) < 1e-3;
    }
    const bool is_far = found.far_numbers == count && found.rows_below >= 4;
    if (found.known_words > 0) {
      return RowKind::sample;
    }
    if (found.words + found.new_words == 0) {
      const bool is_odd =
          (is_far && is_ordered && count > 1) || (counts_from_zero(names) && found.far_numbers > 0);
      return is_odd && found.rows_below >= 8 ? RowKind::unclear : RowKind::sample;
    }
    if (is_even || (is_far && is_ordered) || found.words > count) {
      return RowKind::numeric_header;
    }
    const bool is_odd =
        is_far || found.words > 0 || found.new_words > 1 || (is_ordered && count > 3);
    return is_odd ? RowKind::unclear : RowKind::sample;
  }

  const Preview& preview_;
  const DataRequest& request_;
  std::vector<bool> is_numeric_;
};

}  // namespace

// "#N/A,1,2" and "#ff0000,1,2" are samples, and so is "#,1,2" where the first column is text.
bool CsvLayout::is_comment(const Record& record) const {
  const std::string& start = record.cells[0];
  if (!start.starts_with('#')) {
    return false;
  }
  const bool fits = std::ssize(record.cells) >= width && record.width() <= width &&
                    (record.width() > 1 || width == 1);
  return start.starts_with("# ") ||
         (!(fits && starts_with_text) && (start == "#" || record.count_numbers() == 0));
}

CsvLayout find_header(const Preview& preview, const std::string& path, const DataRequest& request) {
  const HeaderFinder finder(preview, request);
  const std::string& stated = request.recipe.reading.header;
  const std::vector<Record>& records = preview.records;
  CsvLayout layout = {preview.delimiter, preview.width};
  layout.starts_with_text = !finder.is_numeric(0);
  std::optional<size_t> header;
  size_t row = 0;
  for (; row < records.size(); ++row) {
    RowKind kind = finder.classify(row);
    if (layout.is_comment(records[row]) && (kind == RowKind::unclear || stated == "false")) {
      kind = RowKind::title;
    }
    if (kind == RowKind::title || (kind == RowKind::numbering && !header && stated != "false")) {
      continue;
    }
    const bool is_header = kind == RowKind::header || kind == RowKind::likely_header;
    if (stated == "false" ||
        (!is_header && (header || (stated.empty() && kind == RowKind::sample)))) {
      break;
    }
    if (kind == RowKind::unclear && stated.empty()) {
      if (!finder.has_numbers() &&
          (preview.width == 1 || preview.delimiter == ' ' || row + 1 == records.size())) {
        refuse("{}", not_a_table(path));
      }
      refuse("{}, line {} could be a header or a sample; give --header true or --header false",
             path, records[row].line);
    }
    header = row;
    if (kind != RowKind::likely_header) {
      break;
    }
  }
  if (header) {
    layout.names = finder.names_in(*header);
    layout.width = std::ssize(layout.names);
  }
  layout.title_lines = static_cast<int64_t>(header.value_or(row));
  const size_t first = header ? *header + 1 : row;
  if (first == records.size()) {
    refuse("{}", header && layout.width > 1 ? path + " has no samples below its header"
                                            : not_a_table(path));
  }
  layout.first_line = records[first].line;
  return layout;
}

}  // namespace lockstep::data
