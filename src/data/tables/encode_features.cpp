// The categories and fills of a set's features, and the arrays that apply them.

#include <algorithm>

#include "data/tables/encoded_array.hpp"
#include "data/tables/spellings.hpp"
#include "data/tables/table_set.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

bool is_category_gap(const std::string& text, const TableSet& set) {
  return text.empty() || (set.has_usual_gaps() && is_gap_mark(text));
}

// Each column's mean, rounded if all its numbers are whole. The sums take the values as float32 and
// in the order of the rows, so that they do not depend on how the set is stored.
void compute_fills(const TableSet& set, std::vector<Column>& columns) {
  std::vector<double> sums(columns.size());
  for (const TableFile& file : set.files) {
    file.table->for_each_row(0, file.table->rows, [&](std::span<const Cell> cells) {
      for (size_t i = 0; i < sums.size(); ++i) {
        const Cell cell = cells[file.features[i]];
        sums[i] += cell.is_text() ? 0 : static_cast<float>(cell.number);
      }
    });
  }
  for (size_t i = 0; i < columns.size(); ++i) {
    int64_t count = 0;
    bool is_whole = true;
    for (const TableFile& file : set.files) {
      const ColumnProfile& profile = file.table->columns[file.features[i]];
      count += profile.numbers;
      is_whole = is_whole && profile.is_whole;
    }
    const double mean = count == 0 ? 0 : sums[i] / static_cast<double>(count);
    columns[i].fill = static_cast<float>(is_whole ? std::round(mean) : mean);
  }
}

// The unit of a file's feature, as Column::unit; nullopt if it has no numbers to show one.
std::optional<std::string> unit_of(const TableFile& file, size_t feature) {
  const int64_t column = file.features[feature];
  if (file.table->columns[column].numbers == 0) {
    return std::nullopt;
  }
  constexpr const char* signs[] = {"", "", "date", "%", "$", "\u20AC", "\u00A3", "\u00A5"};
  return file.is_packed ? file.contents->columns[column].unit
                        : signs[static_cast<size_t>(file.table->columns[column].unit)];
}

// An amount of money may lose its sign, but 45 could be 45% or a hundred times that.
void check_units(const Column& column, size_t feature, const TableSet& set) {
  const auto changes_scale = [](const std::string& unit) { return unit == "%" || unit == "date"; };
  for (const TableFile& file : set.files) {
    const std::string unit = unit_of(file, feature).value_or(column.unit);
    if (unit != column.unit && (changes_scale(unit) || changes_scale(column.unit) ||
                                (!unit.empty() && !column.unit.empty()))) {
      const auto text = [](const std::string& sign) {
        return sign.empty() ? "none" : excerpt(sign);
      };
      refuse("{}, column {} has the unit {}, but the training data has {}; write them alike",
             file.table->path, file.table->column_text(file.features[feature]), text(unit),
             text(column.unit));
    }
  }
}

std::vector<Column> new_columns(const TableSet& set) {
  std::vector<Column> columns(set.kinds.size());
  for (size_t i = 0; i < columns.size(); ++i) {
    const TableFile& first = set.files[0];
    const Part part = {first.table.get(), first.features[i]};
    Column& column = columns[i];
    column.name = part.table->names.empty() ? "" : part.table->names[part.column];
    const bool is_category = set.kinds[i] == ColumnKind::categories;
    bool is_literal = false;
    std::vector<Spelling> spellings;
    for (const TableFile& file : set.files) {
      column.unit = column.unit.empty() ? unit_of(file, i).value_or("") : column.unit;
      is_literal = is_literal || file.category_columns.contains(file.features[i]);
      for (const Spelling& spelling : file.table->columns[file.features[i]].spellings) {
        if (!is_category || is_category_gap(spelling.text, set)) {
          column.has_gaps = true;
        } else {
          spellings.push_back(spelling);
        }
      }
    }
    if (!spellings.empty()) {
      column.categories = distinct_names(
          spellings, set.request.recipe.path + ", column " + part.table->column_text(part.column),
          part.name(), is_literal);
    }
  }
  compute_fills(set, columns);
  return columns;
}

// The cells of later data that the training data had no like of.
struct Novelties {
  int64_t gaps = 0;
  int64_t categories = 0;
  std::string example;
};

ColumnCode code_of(const Part& part, const Column& column, const NameIndex& categories,
                   const TableSet& set, Novelties& novelties) {
  if (const int64_t line = part.profile().overflow_line; line != 0) {
    refuse("{}: beyond the limit of {} categories, each named in {} bytes", part.place(line),
           count_text(max_spellings), count_text(max_class_name_bytes));
  }
  ColumnCode code = {.column = part.column, .flag = column.has_gaps ? column.features() - 1 : -1};
  for (const Spelling& spelling : part.profile().spellings) {
    ColumnCode::Text text = {0, column.fill, true};
    if (!column.categories.empty()) {
      const bool is_gap = categories.find_exact(spelling.text) == NameIndex::none &&
                          is_category_gap(spelling.text, set);
      text = {is_gap ? -1 : categories.find(spelling.text), 1, is_gap};
    }
    if (text.is_gap) {
      novelties.gaps += column.has_gaps ? 0 : spelling.count;
    } else if (text.at < 0) {
      novelties.example = novelties.categories == 0 ? spelling.text : novelties.example;
      novelties.categories += spelling.count;
    }
    code.texts.push_back(text);
  }
  return code;
}

void note_novelties(const Novelties& novelties, const Column& column, const Part& part,
                    int64_t rows, TableSet& set) {
  // So many are another coding of the column, such as "male" for "M".
  if (novelties.categories >= 10 && 10 * novelties.categories > 9 * rows) {
    refuse(
        "{}: nearly all of column {} is new to the model, such as {}; write its categories as "
        "training did ({}), or list the new ones in --missing-values",
        set.request.recipe.path, part.name(), excerpt(novelties.example),
        name_list(column.categories));
  }
  if (novelties.categories > 0) {
    set.notes.push_back(fmt::format("{} of {} in no trained category (such as {})",
                                    counted(novelties.categories, "cell"), part.name(),
                                    excerpt(novelties.example)));
  }
  if (novelties.gaps > 0) {
    set.notes.push_back(fmt::format("{} in {} filled from the training data",
                                    counted(novelties.gaps, "gap"), part.name()));
  }
}

// Arrays, and the checkpoints and packed files of formats 1 and 2, record no fills.
void check_fills(const std::vector<Column>& columns, const TableSet& set) {
  if (std::ranges::any_of(columns, [](const Column& column) {
        return column.fill != 0 || column.features() > 1 || !column.categories.empty();
      })) {
    return;
  }
  for (const TableFile& file : set.files) {
    for (const int64_t column : file.features) {
      if (const auto& gaps = file.table->columns[column].spellings; !gaps.empty()) {
        refuse("{}: the value is missing, and the model has none to put in its place; fill it in",
               file.table->place(gaps[0].line, column));
      }
    }
  }
}

Names column_notes(const std::vector<Column>& columns, const TableFile& file) {
  constexpr size_t max_listed = 100;
  Names numbers;
  Names categories;
  Names gaps;
  for (size_t i = 0; i < columns.size(); ++i) {
    const Column& column = columns[i];
    const std::string name = Part{file.table.get(), file.features[i]}.name();
    if (column.categories.empty()) {
      const bool is_date = file.table->columns[file.features[i]].unit == Unit::date;
      numbers.push_back(is_date ? name + " (years since 2000)" : name);
    } else {
      categories.push_back(fmt::format("{} ({})", name, column.categories.size()));
    }
    if (column.has_gaps) {
      gaps.push_back(name);
    }
  }
  Names notes;
  const auto add = [&](const char* what, const Names& names) {
    if (!names.empty()) {
      notes.push_back(fmt::format(
          "{}: {}", what,
          names.size() > max_listed ? counted(std::ssize(names), "column") : join(names, " ")));
    }
  };
  add("numbers", numbers);
  add("categories", categories);
  add("gaps filled and flagged", gaps);
  return notes;
}

}  // namespace

void encode_features(TableSet& set) {
  const bool is_new = set.request.schema.empty();
  const std::vector<Column>& trained = trained_columns(set.request, samples_field);
  std::vector<Column> columns = is_new ? new_columns(set) : trained;
  columns.resize(set.kinds.size());
  if (!is_new) {
    check_fills(columns, set);
  }
  int64_t rows = 0;
  for (const TableFile& file : set.files) {
    rows += file.table->rows;
  }
  std::vector<std::vector<ColumnCode>> codes(set.files.size());
  int64_t features = 0;
  for (size_t i = 0; i < columns.size(); ++i) {
    if (is_new || !trained.empty()) {
      check_units(columns[i], i, set);
    }
    const NameIndex categories(columns[i].categories);
    Novelties novelties;
    for (size_t k = 0; k < set.files.size(); ++k) {
      const Part part = {set.files[k].table.get(), set.files[k].features[i]};
      codes[k].push_back(code_of(part, columns[i], categories, set, novelties));
      codes[k].back().offset = features;
    }
    note_novelties(novelties, columns[i], {set.files[0].table.get(), set.files[0].features[i]},
                   rows, set);
    features += columns[i].features();
  }
  const Names notes = column_notes(columns, set.files[0]);
  set.notes.insert(set.notes.begin(), notes.begin(), notes.end());
  const DType dtype = exact_dtype(set, &TableFile::features);
  for (size_t k = 0; k < set.files.size(); ++k) {
    FileContents& contents = *set.files[k].contents;
    // A file that was packed with --sample-shape keeps that shape.
    Shape shape = {features};
    if (contents.inputs && contents.inputs->header.shape.size() > 2) {
      const Shape& packed = contents.inputs->header.shape;
      shape = element_count(packed) / packed[0] == features
                  ? Shape(packed.begin() + 1, packed.end())
                  : shape;
    }
    contents.inputs = encoded_array(set.files[k].table, std::move(codes[k]), shape, dtype);
    contents.columns.clear();
  }
  // Only the first file's columns reach the schema, and copies for each file would be large.
  set.files[0].contents->columns = is_new ? columns : trained;
}

}  // namespace lockstep::data
