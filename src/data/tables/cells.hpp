#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "lockstep/config/data_recipe.hpp"

// What the text of one cell can mean.

namespace lockstep::data {

// What a number's spelling says about the decimal mark of its file.
enum class Marks {
  none,
  point,          // 1.5
  comma,          // 1,5
  unclear_point,  // 1.234, read as a fraction
  unclear_comma,  // 1,234, likewise
  grouped_point,  // 1,234.5 and 1,234,567
  grouped_comma,  // 1.234,5 and 1.234.567
};
inline constexpr size_t marks_count = 7;

enum class Unit { none, boolean, date, percent, dollar, euro, pound, yen };

struct Number {
  double value = 0;
  Marks marks = Marks::none;
  Unit unit = Unit::none;
};

// Digits, perhaps with separators of thousands. The result may be infinite or NaN.
std::optional<Number> parse_number(std::string_view cell,
                                   DecimalMark mark = DecimalMark::automatic);

// Also true and false as 1 and 0, "45%" as 0.45, amounts of money, and ISO 8601 dates.
std::optional<Number> parse_cell(std::string_view cell, DecimalMark mark = DecimalMark::automatic);

// A date's number is in years since 2000, which is small enough to train on. `seconds` count from
// 1970.
Number date_number(double seconds);

// "NA", "?" and the like, which mark a gap in any column.
bool is_gap_mark(std::string_view cell);
// Also "None", "-" and the like, which could be categories among text.
bool is_gap_among_numbers(std::string_view cell);

// In Unicode's composed form (NFC), with one space for each run of blanks.
std::string normal_form(std::string_view text);
// Also with case and width folded (NFKC_Casefold), and without final full stops.
std::string folded_form(std::string_view text);
// For column names: also with spaces for the underscores, dashes and stops between words.
std::string folded_name(std::string_view name);

}  // namespace lockstep::data
