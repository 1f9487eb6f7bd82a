#include "data/tables/column_kinds.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t max_inferred_categories = 1000;
constexpr int64_t sampled_rows = 4096;

// The cells of a column over all its files. Words are the text cells that cannot mark a gap.
struct Census {
  int64_t rows = 0;
  int64_t numbers = 0;
  int64_t words = 0;
  int64_t word_bytes = 0;
  int64_t weak_gaps = 0;  // "None" and the like
  std::set<std::string_view> spellings;
  bool is_whole = true;
  bool overflows = false;
  Unit unit = Unit::none;

  int64_t filled() const { return numbers + words; }
};

Census census_of(const Parts& parts, bool has_usual_gaps) {
  Census census;
  for (const Part& part : parts) {
    const ColumnProfile& profile = part.profile();
    census.rows += part.table->rows;
    census.numbers += profile.numbers;
    census.is_whole = census.is_whole && profile.is_whole;
    census.overflows = census.overflows || profile.overflow_line != 0;
    census.unit = std::max(census.unit, profile.unit);
    for (const Spelling& spelling : profile.spellings) {
      if (spelling.text.empty() || (has_usual_gaps && is_gap_among_numbers(spelling.text))) {
        census.weak_gaps += is_gap_mark(spelling.text) ? 0 : spelling.count;
        continue;
      }
      census.words += spelling.count;
      census.word_bytes += spelling.count * std::ssize(spelling.text);
      census.spellings.insert(spelling.text);
    }
  }
  return census;
}

struct Distinct {
  int64_t values = 0;
  int64_t numbers = 0;
};

// Among the first rows.
Distinct distinct_numbers(const Parts& parts) {
  std::set<double> values;
  int64_t numbers = 0;
  int64_t rows = 0;
  for (const Part& part : parts) {
    for (int64_t row = 0; row < part.table->rows && rows < sampled_rows; ++row, ++rows) {
      if (const Cell cell = part.table->cell(row, part.column); !cell.is_text()) {
        values.insert(cell.number);
        ++numbers;
      }
    }
  }
  return {std::ssize(values), numbers};
}

// 0, 1, 2, ... or 1, 2, 3, ..., which may start again in each file.
bool counts_rows(const Parts& parts) {
  double next = -1;
  for (const Part& part : parts) {
    const ColumnProfile& profile = part.profile();
    const bool starts =
        (profile.first == 0 || profile.first == 1) && (next < 0 || profile.numbers > 2);
    if (!profile.counts_up || profile.numbers != part.table->rows ||
        !(starts || (next >= 0 && profile.first == next))) {
      return false;
    }
    next = profile.first + static_cast<double>(profile.numbers);
  }
  return true;
}

enum class Naming {
  plain,
  suggestive,  // "No", "sample number", "userid"
  key,         // "user_id", "PassengerId"
  identifier,  // "id", "index"
};

Naming naming_of(const Part& part) {
  if (part.table->names.empty()) {
    return Naming::plain;
  }
  const std::string& spelled = part.table->names[part.column];
  const std::string name = folded_name(spelled);
  const auto is_among = [](const std::string& word, const Names& words) {
    return std::ranges::count(words, word) > 0;
  };
  if (name.starts_with("unnamed:") ||
      is_among(name, {"id", "idx", "index", "level 0", "rowid", "rownames", "uuid", "guid"})) {
    return Naming::identifier;
  }
  const std::string last = name.substr(name.rfind(' ') + 1);
  const bool is_camel = spelled.size() > 2 &&
                        (spelled.ends_with("Id") || spelled.ends_with("ID")) &&
                        lower_case(spelled)[spelled.size() - 3] == spelled[spelled.size() - 3];
  if (is_camel || name.starts_with("id ") || is_among(last, {"id", "uuid", "guid"})) {
    return Naming::key;
  }
  const bool is_suggestive =
      name.empty() || (name == last && name.size() > 5 && name.ends_with("id")) ||
      is_among(last, {"no", "nr", "number", "rownumber", "row", "#", "1", "key", "serial"}) ||
      is_among(name, {"sample", "obs", "observation", "case", "record", "sno"});
  return is_suggestive && (last != "1" || spelled == "...1") ? Naming::suggestive : Naming::plain;
}

ColumnKind kind_of_numbers(const Parts& parts, const Census& census, const ColumnHints& hints) {
  if (hints.is_kept || hints.is_only_feature || !census.is_whole || census.unit != Unit::none) {
    return ColumnKind::numbers;
  }
  const Naming naming = naming_of(parts[0]);
  const bool is_counter = counts_rows(parts);
  if (naming == Naming::plain ? !is_counter || census.rows < 10 || hints.takes_integers
                              : hints.takes_integers && naming != Naming::identifier) {
    return ColumnKind::numbers;
  }
  const Distinct distinct = distinct_numbers(parts);
  const bool is_unique = 10 * distinct.values >= 9 * distinct.numbers;
  if (naming >= Naming::key ? is_unique || is_counter
                            : naming == Naming::suggestive && is_counter && census.rows > 2) {
    return ColumnKind::identifiers;
  }
  const bool is_doubtful = is_counter ? census.rows > 2
                           : naming >= Naming::key
                               ? distinct.values > 2 && !hints.takes_integers
                               : distinct.values == distinct.numbers && distinct.values >= 20;
  if (is_doubtful) {
    refuse(
        "{0}, column {1} {2}, so it could be an identifier or a quantity; give --ignore-columns "
        "{3} "
        "to leave it out, --keep-columns {3} to learn from its numbers, or --category-columns {3}",
        parts[0].table->path, parts[0].table->column_text(parts[0].column),
        is_counter ? "counts the rows" : "is named like a key", parts[0].name());
  }
  return ColumnKind::numbers;
}

// "12 kg", "<0.5", "(120)", "31/01/2024", "3 Jan 2024": a value, in a form that is not read.
bool is_unread_value(std::string_view text) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  const size_t first = text.find_first_of("0123456789");
  if (first == std::string_view::npos || text.size() > 24 ||
      std::ranges::count_if(text, is_letter) > 4) {
    return false;
  }
  const std::string_view digits = text.substr(first, text.find_last_of("0123456789") + 1 - first);
  const bool has_year =
      digits.size() >= 6 && digits.find_first_of("/.-: ") != std::string_view::npos;
  return std::ranges::none_of(text.substr(0, first), is_letter) &&
         (has_year || digits.find_first_not_of("0123456789.,:") == std::string_view::npos);
}

ColumnKind kind_of_text(const Parts& parts, const Census& census, int64_t distinct,
                        const ColumnHints& hints) {
  const Naming naming = naming_of(parts[0]);
  const bool is_mostly_unique = 2 * distinct > census.filled();
  const bool is_unique = distinct == census.filled() && distinct >= 4 && 2 * distinct > census.rows;
  const bool is_many = distinct > max_inferred_categories;
  if (hints.is_kept) {
    return ColumnKind::categories;
  }
  if (naming >= Naming::key && (is_mostly_unique || is_many)) {
    return ColumnKind::identifiers;
  }
  const Part& part = parts[0];
  if ((distinct > 20 || is_unique) &&
      2 * std::ranges::count_if(census.spellings, is_unread_value) > std::ssize(census.spellings)) {
    refuse(
        "{0}, column {1} has values like {2}, which are neither plain numbers nor dates like "
        "2024-01-31; rewrite them, or give --ignore-columns {3} or --category-columns {3}",
        part.table->path, part.table->column_text(part.column),
        excerpt(*std::ranges::find_if(census.spellings, is_unread_value)), part.name());
  }
  const bool is_long = census.word_bytes > 40 * census.words;
  if (is_unique || (is_mostly_unique && distinct > 20) || (is_many && is_long)) {
    return is_long ? ColumnKind::free_text : ColumnKind::identifiers;
  }
  if (is_many) {
    refuse(
        "{0}, column {1} has {2} different texts, which could be categories or identifiers; give "
        "--category-columns {3} or --ignore-columns {3}",
        part.table->path, part.table->column_text(part.column), count_text(distinct), part.name());
  }
  return ColumnKind::categories;
}

std::string fix_for(const Part& part, const std::string& text) {
  if (parse_cell(text, DecimalMark::point)) {
    return "to read it with a decimal point, pass --decimal point";
  }
  if (parse_cell(text, DecimalMark::comma)) {
    return "to read it with a decimal comma, pass --decimal comma";
  }
  return fmt::format(
      "correct it, list it in --missing-values, or give --ignore-columns {0} or "
      "--category-columns {0}",
      part.name());
}

}  // namespace

ColumnKind feature_kind(const Parts& parts, const ColumnHints& hints) {
  if (hints.is_category) {
    return ColumnKind::categories;
  }
  const Census census = census_of(parts, hints.has_usual_gaps);
  if (census.overflows && census.numbers <= census.words && !hints.is_kept) {
    return ColumnKind::free_text;
  }
  if (census.filled() == 0 && census.weak_gaps == 0) {
    return hints.is_kept ? ColumnKind::numbers : ColumnKind::empty;
  }
  // Such as "inf", or "1.5" under --decimal comma.
  const auto is_bad_number = [](std::string_view text) {
    return parse_cell(text, DecimalMark::point) || parse_cell(text, DecimalMark::comma);
  };
  if (census.words > 0 && std::ranges::all_of(census.spellings, is_bad_number)) {
    return ColumnKind::numbers;
  }
  if (census.numbers == 0) {
    return kind_of_text(parts, census, std::ssize(census.spellings), hints);
  }
  if (census.words == 0) {
    return kind_of_numbers(parts, census, hints);
  }
  // Text among numbers is a mistake, unless it is common and the numbers are codes, as in "2, 3, 4,
  // more" or in ticket numbers.
  const Distinct distinct = distinct_numbers(parts);
  const int64_t spellings = std::ssize(census.spellings);
  const bool is_common = census.words > 1 && 10 * census.words >= census.filled();
  const bool are_levels = distinct.values <= 12 && (2 * distinct.values <= distinct.numbers ||
                                                    census.numbers < census.words);
  const bool are_codes = census.is_whole && spellings >= 10 && 10 * spellings >= distinct.values;
  if (is_common && (are_levels || are_codes)) {
    const int64_t numbers = distinct.numbers == 0 || are_levels
                                ? distinct.values
                                : distinct.values * census.numbers / distinct.numbers;
    return kind_of_text(parts, census, spellings + numbers, hints);
  }
  return ColumnKind::numbers;
}

bool are_class_names(const Parts& parts, const ColumnHints& hints, const Names& trained) {
  const Census census = census_of(parts, hints.has_usual_gaps);
  if (hints.is_category || census.unit != Unit::none || census.numbers == 0) {
    return true;
  }
  const auto is_number = [](const std::string& name) { return parse_cell(name).has_value(); };
  if (std::ranges::any_of(trained, is_number)) {
    return true;
  }
  const bool is_stray = census.spellings.size() == 1 || 10 * census.words < census.filled();
  if (census.words > 0 && is_stray && distinct_numbers(parts).values >= 2) {
    for (const Part& part : parts) {
      for (const Spelling& spelling : part.profile().spellings) {
        if (census.spellings.contains(spelling.text)) {
          refuse(
              "{}: the label {} is text, but most others are numbers; correct it, list it in "
              "--missing-values, or give --category-columns {} to take all labels as names",
              part.table->place(spelling.line), excerpt(spelling.text), part.name());
        }
      }
    }
  }
  return census.words > 0;
}

void check_numbers(const Part& part, bool has_usual_gaps) {
  const ColumnProfile& profile = part.profile();
  for (const Spelling& spelling : profile.spellings) {
    const std::string& text = spelling.text;
    if (text.empty() || (has_usual_gaps && is_gap_among_numbers(text))) {
      continue;
    }
    if (const auto number = parse_cell(text);
        number && !std::isfinite(static_cast<float>(number->value))) {
      refuse("{}: {} is not a finite float32; replace it, or list it in --missing-values",
             part.place(spelling.line), excerpt(text));
    }
    refuse("{}: {} is not a number; {}", part.place(spelling.line), excerpt(text),
           fix_for(part, text));
  }
  if (const int64_t line = std::max(profile.other_unit_line, profile.overflow_line); line != 0) {
    refuse("{}: the cell is not of the kind or unit of those above it; write them alike",
           part.place(line));
  }
}

void check_no_total(const ParsedTable& table) {
  const Cell cell = table.cell(table.rows - 1, 0);
  if (!cell.is_text() || table.rows < 3) {
    return;
  }
  const Spelling& last = table.columns[0].spellings[cell.spelling()];
  const Names sums = {"total", "totals", "total:", "grand total", "sum"};
  if (last.count == 1 && std::ranges::count(sums, lower_case(last.text)) > 0) {
    refuse("{}: the last row is named {}, like a sum of the others; remove it, or else rename it",
           table.place(last.line), excerpt(last.text));
  }
}

}  // namespace lockstep::data
