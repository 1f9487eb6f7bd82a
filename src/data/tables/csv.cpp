// CSV and TSV. The text is parsed at start-up.

#include "data/tables/csv.hpp"

#include <algorithm>
#include <optional>

#include "data/tables/parsed_table.hpp"
#include "data/utf8_storage.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/once.hpp"

namespace lockstep::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CsvLayout, delimiter, width, names, first_line, title_lines,
                                   starts_with_text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Parsing, mark, text_columns, skipped_lines)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Spelling, text, count, line)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ColumnProfile, spellings, overflow_line, numbers, first, largest,
                                   is_whole, counts_up, unit, other_unit_line, marks_lines)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ParsedTable, path, names, columns, rows, delimiter)

namespace {

void check_width(const Record& record, const CsvLayout& layout, const std::string& path) {
  const int64_t cells = std::ssize(record.cells);
  if (cells < layout.width || record.width() > layout.width) {
    const int64_t found = cells < layout.width ? cells : record.width();
    refuse("{}, line {}, column {}: the row has {}, but the table has {}{}", path, record.line,
           std::min(found, layout.width) + 1, counted(found, "cell"),
           counted(layout.width, "column"),
           found > layout.width && layout.delimiter == ',' ? "; a comma within a cell needs quotes"
                                                           : "");
  }
}

ParsedTable parse_csv(const Storage& text, const std::string& path, const CsvLayout& layout,
                      const Parsing& parsing, const Names& missing_values) {
  TableBuilder builder({.path = path, .names = layout.names, .delimiter = layout.delimiter},
                       layout.width, parsing, missing_values);
  RecordReader reader(text, layout.delimiter, path);
  const bool has_words = std::ranges::any_of(
      layout.names, [](const std::string& name) { return !name.empty() && !parse_cell(name); });
  for (Record record; reader.next(record);) {
    if (record.line < layout.first_line || layout.is_comment(record)) {
      continue;
    }
    check_width(record, layout, path);
    const std::span cells = std::span(record.cells).first(layout.width);
    // Files that were joined with cat repeat their header.
    if (!(has_words && std::ranges::equal(cells, layout.names)) && builder.begin_row(record.line)) {
      for (const std::string& cell : cells) {
        builder.add_text(cell);
      }
    }
  }
  return builder.finish();
}

// `open` gives the file as UTF-8. It is not called where another rank has parsed the file.
ParsedTable parse_csv_once(const std::function<StoragePointer()>& open, const std::string& path,
                           const CsvLayout& layout, const Parsing& parsing,
                           const Names& missing_values) {
  if (!is_work_shared()) {
    return parse_csv(*open(), path, layout, parsing, missing_values);
  }
  std::optional<ParsedTable> own;
  const auto parsed = [&]() -> const ParsedTable& {
    return own ? *own : own.emplace(parse_csv(*open(), path, layout, parsing, missing_values));
  };
  std::string what = "table ";
  nlohmann::json::to_msgpack(nlohmann::json::array({layout, parsing}), what);
  ParsedTable table = value_once(what, {path}, [&] { return parsed(); });
  table.cells = file_once(what, {path}, [&] { return parsed().cells; });
  // If the file changed between the two calls, one half came from elsewhere and may not fit.
  return own ? std::move(*own) : std::move(table);
}

}  // namespace

// UTF-16 and UTF-32 are full of zero bytes, so they are told by their byte-order mark.
bool is_text(const Storage& storage) {
  const std::string start = storage.text(0, 4096);
  const auto is_binary = [](unsigned char c) { return c < '\t'; };
  return start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF") ||
         (!start.empty() && std::ranges::none_of(start, is_binary));
}

FileContents read_csv(StoragePointer storage, const std::string& path, const DataRequest& request) {
  const ReadingOptions& options = request.recipe.reading;
  StoragePointer text;
  const auto open = [&] {
    return text ? text : text = as_utf8(std::move(storage), path, options.encoding);
  };
  const CsvLayout layout =
      value_once(fmt::format("header {}", static_cast<int>(request.use)), {path},
                 [&] { return find_header(find_delimiter(*open(), path), path, request); });
  auto table = std::make_shared<ParsedTable>(
      parse_csv_once(open, path, layout, {options.decimal_mark}, options.missing_values));
  if (table->rows == 0) {
    refuse("{} has no samples below its header", path);
  }
  table->parse = [path, layout, encoding = options.encoding,
                  missing = options.missing_values](const Parsing& parsing) {
    const auto reopen = [&] { return as_utf8(open_storage(path), path, encoding); };
    return parse_csv_once(reopen, path, layout, parsing, missing);
  };
  FileContents contents = {.format = layout.delimiter == '\t' ? "TSV" : "CSV",
                           .axes = Axes::model_order,
                           .table = std::move(table)};
  if (layout.title_lines > 0) {
    contents.notes.push_back(counted(layout.title_lines, "title line") + " skipped");
  }
  return contents;
}

}  // namespace lockstep::data
