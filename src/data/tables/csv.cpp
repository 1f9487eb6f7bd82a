// CSV and TSV. The text is parsed once, at start-up, into arrays.

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "data/spooled_file.hpp"
#include "data/tables/csv.hpp"
#include "data/utf8_storage.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// Parses the numbers of one file, and checks that they all use the same decimal mark.
class NumberReader {
 public:
  NumberReader(const Table& table, const std::string& path, DecimalMark stated)
      : table_(table), path_(path), stated_(stated) {}

  std::string place(const Record& record, int64_t column) const {
    return fmt::format("{}, line {}, column {}", path_, record.line, table_.column_text(column));
  }

  const std::string& filled_cell(const Record& record, int64_t column) const {
    if (record.cells[column].empty()) {
      refuse("{}: the cell is empty; fill it in or remove the row", place(record, column));
    }
    return record.cells[column];
  }

  // Appends one row of a {rows, columns} array.
  template <class Value>
  void append(const Record& record, const std::vector<int64_t>& columns, SpooledFile& out) {
    std::vector<Value> row(columns.size());
    std::ranges::transform(columns, row.begin(),
                           [&](int64_t column) { return read(record, column); });
    out.append(std::as_bytes(std::span(row)));
  }

  double read(const Record& record, int64_t column) {
    const std::string& cell = filled_cell(record, column);
    const std::optional<Number> number = parse_cell(cell, stated_);
    if (!number) {
      refuse("{}: {} is not a number; {}", place(record, column), excerpt(cell), fix_for(cell));
    }
    if (!std::isfinite(static_cast<float>(number->value))) {
      refuse("{}: {} is not a finite float32; replace it or remove the row", place(record, column),
             excerpt(cell));
    }
    if (number->mark != '\0') {
      std::string& example = number->mark == '.'      ? point_
                             : number->may_be_grouped ? ambiguous_
                                                      : comma_;
      if (example.empty()) {
        example = fmt::format("{} on line {}", excerpt(cell), record.line);
      }
    }
    return number->value;
  }

  // Refuses ambiguous commas. Returns whether the decimal mark was the comma.
  bool finish() const {
    const std::string& comma = comma_.empty() ? ambiguous_ : comma_;
    if (stated_ == DecimalMark::automatic && !comma.empty() &&
        (comma_.empty() || !point_.empty())) {
      refuse(
          "{} has {}{}, so a comma could mark decimals or thousands; pass --decimal comma or "
          "--decimal point",
          path_, comma, point_.empty() ? "" : " and " + point_);
    }
    return !comma.empty();
  }

 private:
  static std::string fix_for(const std::string& cell) {
    if (parse_cell(cell, DecimalMark::point)) {
      return "to read it with a decimal point, pass --decimal point";
    }
    return parse_cell(cell, DecimalMark::comma)
               ? "to read it with a decimal comma, pass --decimal comma"
               : "correct it, or leave the column out with --ignore-columns";
  }

  const Table& table_;
  const std::string& path_;
  DecimalMark stated_;
  // For messages: the first number with a decimal point, with a decimal comma, and with a comma
  // that could also separate thousands.
  std::string point_;
  std::string comma_;
  std::string ambiguous_;
};

// A column of class labels. Whether they are numbers or names is known only at the end, so each row
// first gets the index of its cell among the distinct spellings.
class ClassColumn {
 public:
  explicit ClassColumn(const std::string& path)
      : path_(path), indices_(std::make_shared<SpooledFile>(path)) {}

  void add(const std::string& cell, int64_t line) {
    if (std::ssize(cell) > max_class_name_bytes || std::ssize(spellings_) == max_classes) {
      refuse("{}, line {}: beyond the limit of {} classes, each named in {} bytes", path_, line,
             count_text(max_classes), count_text(max_class_name_bytes));
    }
    const auto [entry, is_new] = index_.try_emplace(cell, static_cast<int32_t>(spellings_.size()));
    if (is_new) {
      spellings_.push_back(valid_utf8(cell));
      first_lines_.push_back(line);
    }
    indices_->append(std::as_bytes(std::span(&entry->second, 1)));
  }

  void finish(const DataRequest& request, FileContents& contents) const {
    const int64_t rows = indices_->size() / 4;
    std::vector<double> numbers;
    size_t last_name = 0;
    for (size_t i = 0; i < spellings_.size(); ++i) {
      if (const auto number = parse_cell(spellings_[i], request.recipe.reading.decimal_mark)) {
        numbers.push_back(number->value);
      } else {
        last_name = i;
      }
    }
    const Names trained = class_names(request.schema);
    const std::set known(trained.begin(), trained.end());
    const bool are_known =
        std::ranges::all_of(spellings_, [&](const auto& name) { return known.contains(name); });
    if (!are_known && numbers.size() >= 2 && numbers.size() + 1 == spellings_.size()) {
      refuse(
          "{}, line {}: the label {} is text, but all others are numbers; correct it or remove the "
          "row",
          path_, first_lines_[last_name], excerpt(spellings_[last_name]));
    }
    if (are_known || numbers.size() < spellings_.size()) {
      check_for_typos();
      contents.class_names = spellings_;
      contents.targets = raw_array({path_, DType::i32, {rows}}, indices_, 0);
      return;
    }
    const auto labels = std::make_shared<SpooledFile>(path_);
    std::vector<int32_t> chunk;
    for (int64_t first = 0; first < rows; first += std::ssize(chunk)) {
      chunk.resize(std::min<int64_t>(rows - first, 1 << 16));
      indices_->read(4 * first, std::as_writable_bytes(std::span(chunk)));
      for (const int32_t index : chunk) {
        labels->append(std::as_bytes(std::span(&numbers[index], 1)));
      }
    }
    contents.targets = raw_array({path_, DType::f64, {rows}}, labels, 0);
  }

 private:
  // "Setosa" and "setosa." are taken for a typo, but short names such as "A" and "a" may differ.
  void check_for_typos() const {
    std::map<std::string, size_t> seen;
    for (size_t i = 0; i < spellings_.size(); ++i) {
      const std::string& name = spellings_[i];
      const auto [entry, is_new] =
          seen.emplace(lower_case(name.substr(0, name.find_last_not_of('.') + 1)), i);
      if (!is_new && entry->first.size() > 2) {
        refuse("{} has the class {} on line {} and {} on line {}; spell them alike, or rename one",
               path_, excerpt(spellings_[entry->second]), first_lines_[entry->second],
               excerpt(name), first_lines_[i]);
      }
    }
  }

  const std::string& path_;
  std::shared_ptr<SpooledFile> indices_;
  std::map<std::string, int32_t> index_;
  std::vector<std::string> spellings_;
  std::vector<int64_t> first_lines_;
};

// Calls visit(record) for each sample, until it returns false.
template <class Visit>
void for_each_sample(const Storage& text, const Table& table, const std::string& path,
                     const Visit& visit) {
  RecordReader reader(text, table.delimiter, path);
  for (Record record; reader.next(record);) {
    if (record.line >= table.first_line && !record.is_comment() && !visit(record)) {
      return;
    }
  }
}

void check_width(const Record& record, const Table& table, const std::string& path) {
  const int64_t cells = std::ssize(record.cells);
  if (cells < table.width || record.width() > table.width) {
    const int64_t found = cells < table.width ? cells : record.width();
    refuse("{}, line {}, column {}: the row has {}, but the table has {}{}", path, record.line,
           std::min(found, table.width) + 1, counted(found, "cell"), counted(table.width, "column"),
           found > table.width && table.delimiter == ',' ? "; a comma within a cell needs quotes"
                                                         : "");
  }
}

}  // namespace

bool is_text(const Storage& storage) {
  const std::string start = storage.text(0, 4096);
  const auto is_binary = [](unsigned char c) { return c < '\t'; };
  return !start.empty() &&
         (utf16_encoding(start) != nullptr || std::ranges::none_of(start, is_binary));
}

FileContents read_csv(StoragePointer storage, const std::string& path, const DataRequest& request) {
  storage = as_utf8(std::move(storage), path, request.recipe.reading.encoding);
  Table table = find_table(*storage, path, request);
  if (!request.wants_targets()) {
    table.targets.clear();
  }
  FileContents contents = {.format = table.delimiter == '\t' ? "TSV" : "CSV",
                           .missing_targets = table.missing_targets,
                           .axes = Axes::model_order,
                           .notes = table.notes};
  for (const std::string& name : table.feature_names()) {
    contents.columns.push_back({name});
  }
  const bool has_classes = request.targets == TargetKind::classes && table.targets.size() == 1;

  NumberReader numbers(table, path, request.recipe.reading.decimal_mark);
  ClassColumn classes(path);
  const bool is_widened = is_integer(request.input_dtype);  // float32 would round ids above 2^24
  const auto features = std::make_shared<SpooledFile>(path);
  const auto values = std::make_shared<SpooledFile>(path);
  int64_t samples = 0;
  try {
    for_each_sample(*storage, table, path, [&](const Record& record) {
      check_width(record, table, path);
      if (is_widened) {
        numbers.append<double>(record, table.features, *features);
      } else {
        numbers.append<float>(record, table.features, *features);
      }
      if (has_classes) {
        classes.add(numbers.filled_cell(record, table.targets[0]), record.line);
      } else {
        numbers.append<float>(record, table.targets, *values);
      }
      ++samples;
      return true;
    });
  } catch (const Error&) {
    // If the label column was not found, its class names fail as bad numbers in the first row. The
    // missing label column is the better message then.
    if (samples > 0 || table.missing_targets.empty() || !request.wants_targets()) {
      throw;
    }
    refuse("{}", table.missing_targets);
  }
  if (numbers.finish()) {
    contents.notes.emplace_back("decimal commas");
  }

  const DType dtype = is_widened ? DType::f64 : DType::f32;
  contents.inputs = raw_array({path, dtype, {samples, std::ssize(table.features)}}, features, 0);
  if (has_classes) {
    classes.finish(request, contents);
  } else if (!table.targets.empty()) {
    contents.targets =
        raw_array({path, DType::f32, {samples, std::ssize(table.targets)}}, values, 0);
  }
  if (table.targets.size() == 1) {
    contents.notes.push_back("targets in column " + table.column_text(table.targets[0]));
  }
  // Only error messages need a sample's line number, so it is found by parsing the text again.
  contents.row_name = [storage, table, path](int64_t row) {
    int64_t line = 0;
    for_each_sample(*storage, table, path, [&](const Record& record) {
      line = record.line;
      return row-- > 0;
    });
    return fmt::format("{}, line {}", path, line);
  };
  return contents;
}

}  // namespace lockstep::data
