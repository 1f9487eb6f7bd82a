// CSV and TSV. The text is parsed once, at start-up, into arrays.

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "data/limits.hpp"
#include "data/part.hpp"
#include "data/readers/csv_table.hpp"
#include "data/spool.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// Reads the numbers of one file, and sees to it that they all use one decimal mark.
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
                             : number->may_be_grouped ? doubtful_
                                                      : comma_;
      if (example.empty()) {
        example = fmt::format("{} on line {}", excerpt(cell), record.line);
      }
    }
    return number->value;
  }

  // Whether the decimal mark was the comma.
  bool finish() const {
    const std::string& comma = comma_.empty() ? doubtful_ : comma_;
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
  // The first of each kind of number.
  std::string point_;
  std::string comma_;
  std::string doubtful_;
};

// A column of classes. Only its end shows whether they are numbers or names, so each row gets the
// index of its spelling first.
class ClassColumn {
 public:
  explicit ClassColumn(const std::string& path)
      : path_(path), indices_(std::make_shared<Spool>(path)) {}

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

  void finish(const DataRequest& request, Part& part) const {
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
    const std::set known(request.class_names.begin(), request.class_names.end());
    const bool are_known = std::all_of(spellings_.begin(), spellings_.end(),
                                       [&](const auto& name) { return known.contains(name); });
    if (!are_known && numbers.size() >= 2 && numbers.size() + 1 == spellings_.size()) {
      refuse(
          "{}, line {}: the label {} is text, but all others are numbers; correct it or remove the "
          "row",
          path_, first_lines_[last_name], excerpt(spellings_[last_name]));
    }
    if (are_known || numbers.size() < spellings_.size()) {
      check_for_slips();
      part.class_names = spellings_;
      part.targets = raw_array({path_, DType::i32, {rows}}, indices_, 0);
      return;
    }
    const auto labels = std::make_shared<Spool>(path_);
    std::vector<int32_t> piece;
    for (int64_t first = 0; first < rows; first += std::ssize(piece)) {
      piece.resize(std::min<int64_t>(rows - first, 1 << 16));
      indices_->read(4 * first, std::as_writable_bytes(std::span(piece)));
      for (const int32_t index : piece) {
        labels->append(std::as_bytes(std::span(&numbers[index], 1)));
      }
    }
    part.targets = raw_array({path_, DType::f64, {rows}}, labels, 0);
  }

 private:
  // "Setosa" beside "setosa." is a slip, but "A" beside "a" is a letter to tell apart.
  void check_for_slips() const {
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
  std::shared_ptr<Spool> indices_;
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
    if (record.line >= table.first_line && !table.is_comment(record) && !visit(record)) {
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

// Only a message needs a sample's line, so it is found by reading the text again.
std::function<std::string(int64_t)> line_finder(StoragePointer text, Table table,
                                                std::string path) {
  return [text = std::move(text), table = std::move(table), path = std::move(path)](int64_t row) {
    int64_t line = 0;
    for_each_sample(*text, table, path, [&](const Record& record) {
      line = record.line;
      return row-- > 0;
    });
    return fmt::format("{}, line {}", path, line);
  };
}

}  // namespace

bool is_text(const Storage& storage) {
  const std::string start = storage.text(0, 4096);
  const auto is_binary = [](unsigned char letter) { return letter < '\t'; };
  return !start.empty() &&
         (utf16_encoding(start) != nullptr || std::none_of(start.begin(), start.end(), is_binary));
}

Part read_csv(StoragePointer storage, const std::string& path, const DataRequest& request) {
  storage = as_utf8(std::move(storage), path);
  Table table = find_table(*storage, path, request);
  if (request.use == DataUse::prediction) {
    table.targets.clear();
  }
  Part part = {.format = table.delimiter == '\t' ? "TSV" : "CSV",
               .missing_targets = table.missing_targets,
               .axes = Axes::settled,
               .feature_names = table.feature_names(),
               .remarks = table.remarks};
  const bool has_classes = request.targets == TargetKind::classes && table.targets.size() == 1;

  NumberReader numbers(table, path, request.recipe.reading.decimal_mark);
  ClassColumn classes(path);
  const auto features = std::make_shared<Spool>(path);
  const auto values = std::make_shared<Spool>(path);
  std::vector<float> row;
  const auto append = [&](const Record& record, const std::vector<int64_t>& columns, Spool& spool) {
    row.clear();
    for (const int64_t column : columns) {
      row.push_back(static_cast<float>(numbers.read(record, column)));
    }
    spool.append(std::as_bytes(std::span(row)));
  };
  int64_t samples = 0;
  try {
    for_each_sample(*storage, table, path, [&](const Record& record) {
      check_width(record, table, path);
      append(record, table.features, *features);
      if (has_classes) {
        classes.add(numbers.filled_cell(record, table.targets[0]), record.line);
      } else {
        append(record, table.targets, *values);
      }
      ++samples;
      return true;
    });
  } catch (const Error&) {
    // Class names in a column that was not recognised read as bad numbers.
    if (samples > 0 || table.missing_targets.empty() || request.use == DataUse::prediction) {
      throw;
    }
    refuse("{}", table.missing_targets);
  }
  if (numbers.finish()) {
    part.remarks.emplace_back("decimal commas");
  }

  part.inputs = raw_array({path, DType::f32, {samples, std::ssize(table.features)}}, features, 0);
  if (has_classes) {
    classes.finish(request, part);
  } else if (!table.targets.empty()) {
    part.targets = raw_array({path, DType::f32, {samples, std::ssize(table.targets)}}, values, 0);
  }
  if (table.targets.size() == 1) {
    part.remarks.push_back("targets in column " + table.column_text(table.targets[0]));
  }
  part.row_name = line_finder(std::move(storage), std::move(table), path);
  return part;
}

}  // namespace lockstep::data
