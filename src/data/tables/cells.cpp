#include "data/tables/cells.hpp"

#include <unicode/uchar.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>

#include "data/unicode_forms.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

constexpr size_t nowhere = std::string_view::npos;

std::optional<double> plain_number(std::string_view text) {
  double value = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, value);
  if (rest != end || error == std::errc::invalid_argument) {
    return std::nullopt;
  }
  if (error == std::errc::result_out_of_range) {
    return text.find('-', 1) == nowhere ? INFINITY : 0;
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

// `text` has a space for each blank or apostrophe.
std::optional<Number> number_with_mark(std::string text, char decimal) {
  const bool is_point = decimal == '.';
  const size_t decimal_at = text.find(decimal);
  Marks marks = decimal_at == nowhere ? Marks::none
                : is_grouped(text, decimal)
                    ? (is_point ? Marks::unclear_point : Marks::unclear_comma)
                    : (is_point ? Marks::point : Marks::comma);
  const char separator = text.find(' ') != nowhere ? ' ' : is_point ? ',' : '.';
  if (text.find(separator) != nowhere) {
    if (text.rfind(separator) > decimal_at ||
        !is_grouped(std::string_view(text).substr(0, decimal_at), separator)) {
      return std::nullopt;
    }
    if (separator != ' ') {
      marks = is_point ? Marks::grouped_point : Marks::grouped_comma;
    }
    std::erase(text, separator);
  }
  std::ranges::replace(text, decimal, '.');
  const std::optional<double> value = plain_number(text);
  return value ? std::optional(Number{*value, marks}) : std::nullopt;
}

// Removes `prefix` and then `digits` digits from the text, and returns their value; or else -1.
int take_field(std::string_view& text, std::string_view prefix, size_t digits) {
  const std::string_view field = text.substr(std::min(prefix.size(), text.size()), digits);
  if (!text.starts_with(prefix) || field.size() < digits ||
      field.find_first_not_of("0123456789") != nowhere) {
    return -1;
  }
  text.remove_prefix(prefix.size() + digits);
  return std::stoi(std::string(field));
}

// Seconds after midnight in UTC, from " 09:30", "T09:30:05.25Z" or " 09:30:05+01:00".
std::optional<double> time_of_day(std::string_view text) {
  const int hours = take_field(text, text.starts_with('T') ? "T" : " ", 2);
  const int minutes = take_field(text, ":", 2);
  double seconds = 3600 * hours + 60 * minutes;
  if (text.starts_with(':')) {
    const size_t end = std::min(text.find_first_not_of("0123456789.", 1), text.size());
    seconds += plain_number(text.substr(1, end - 1)).value_or(NAN);
    text.remove_prefix(end);
  }
  const int sign = text.starts_with('-') ? -1 : 1;
  if (const int zone = take_field(text, sign < 0 ? "-" : "+", 2); zone >= 0) {
    const int zone_minutes = take_field(text, text.starts_with(':') ? ":" : "", 2);
    seconds -= sign * (3600 * zone + 60 * std::max(zone_minutes, 0));
  }
  const bool is_valid = hours >= 0 && minutes >= 0 && !std::isnan(seconds) &&
                        (text.empty() || text == "Z" || text == " UTC");
  return is_valid ? std::optional(seconds) : std::nullopt;
}

std::optional<Number> parse_date(std::string_view text) {
  const int year = take_field(text, "", 4);
  const std::string_view separator = text.starts_with('/') ? "/" : "-";
  const int month = take_field(text, separator, 2);
  const int day = take_field(text, separator, 2);
  const std::chrono::year_month_day date = std::chrono::year(year) / month / day;
  if (year < 0 || month < 0 || day < 0 || !date.ok()) {
    return std::nullopt;
  }
  const std::optional<double> time = text.empty() ? 0 : time_of_day(text);
  const auto days = static_cast<double>(std::chrono::sys_days(date).time_since_epoch().count());
  return time ? std::optional(date_number(86'400 * days + *time)) : std::nullopt;
}

std::optional<Number> parse_amount(std::string_view cell, DecimalMark mark) {
  constexpr std::pair<std::string_view, Unit> signs[] = {{"%", Unit::percent},
                                                         {"$", Unit::dollar},
                                                         {"\u20AC", Unit::euro},
                                                         {"\u00A3", Unit::pound},
                                                         {"\u00A5", Unit::yen}};
  for (const auto& [sign, unit] : signs) {
    const size_t at = cell.find(sign);
    const bool leads = at == (cell.starts_with('-') ? 1 : 0) && unit != Unit::percent;
    if (!leads && !cell.ends_with(sign)) {
      continue;
    }
    std::string digits(without_blanks(cell.substr(0, at)));
    digits += without_blanks(cell.substr(at + sign.size()));
    std::optional<Number> number = parse_number(digits, mark);
    if (number) {
      number->value /= unit == Unit::percent ? 100 : 1;
      number->unit = unit;
    }
    return number;
  }
  return std::nullopt;
}

std::string normalized(std::string_view text, bool folds_case) {
  const icu::UnicodeString given =
      icu::UnicodeString::fromUTF8({text.data(), static_cast<int32_t>(text.size())});
  icu::UnicodeString spaced;
  for (int32_t at = 0; at < given.length(); ++at) {
    if (!u_isUWhiteSpace(given[at])) {
      spaced.append(given[at]);
    } else if (at + 1 < given.length() && !u_isUWhiteSpace(given[at + 1])) {
      spaced.append(u' ');
    }
  }
  std::string plain;
  spaced.toUTF8String(plain);
  return folds_case ? case_folded(plain) : composed(plain);
}

}  // namespace

std::optional<Number> parse_number(std::string_view cell, DecimalMark mark) {
  if (mark != DecimalMark::comma) {
    if (const std::optional<double> value = plain_number(cell)) {
      return Number{*value, cell.find('.') == nowhere ? Marks::none
                            : is_grouped(cell, '.')   ? Marks::unclear_point
                                                      : Marks::point};
    }
  }
  std::string text(cell.substr(cell.starts_with('+') && !cell.starts_with("+-") ? 1 : 0));
  constexpr std::pair<std::string_view, const char*> typeset[] = {{"\u2212", "-"}, {"\u00A0", " "},
                                                                  {"\u202F", " "}, {"\u2009", " "},
                                                                  {"\u2019", " "}, {"'", " "}};
  if (text.size() > 400) {  // no number is longer, and the replacements take quadratic time
    return std::nullopt;
  }
  if (text.find_first_not_of("0123456789,.-") != nowhere) {
    for (const auto& [sign, plain] : typeset) {
      for (size_t at = text.find(sign); at != nowhere; at = text.find(sign, at)) {
        text.replace(at, sign.size(), plain);
      }
    }
  }
  if (mark != DecimalMark::automatic) {
    return number_with_mark(text, mark == DecimalMark::comma ? ',' : '.');
  }
  const bool has_comma = text.find(',') != nowhere;
  const std::optional<Number> number = number_with_mark(text, has_comma ? ',' : '.');
  return number ? number : number_with_mark(text, has_comma ? '.' : ',');
}

std::optional<Number> parse_cell(std::string_view cell, DecimalMark mark) {
  if (const std::optional<Number> number = parse_number(cell, mark)) {
    return number;
  }
  if (const std::string word = lower_case(cell.substr(0, 6)); word == "true" || word == "false") {
    return Number{word == "true" ? 1.0 : 0.0, Marks::none, Unit::boolean};
  }
  const std::optional<Number> date = parse_date(cell);
  return date ? date : parse_amount(cell, mark);
}

Number date_number(double seconds) {
  constexpr double start_of_2000 = 946'684'800;
  constexpr double mean_year = 31'556'952;
  return {(seconds - start_of_2000) / mean_year, Marks::none, Unit::date};
}

bool is_gap_mark(std::string_view cell) {
  constexpr std::string_view marks[] = {"",    "NA",  "N/A", "n/a",  "#N/A", "<NA>", "NaN",
                                        "nan", "NAN", "NaT", "NULL", "null", "\\N",  "?"};
  return std::ranges::count(marks, cell) > 0;
}

bool is_gap_among_numbers(std::string_view cell) {
  constexpr std::string_view marks[] = {"na",     "n/a",    "n.a.",    "nan",     "-nan", "none",
                                        "null",   ".",      "..",      "missing", "-",    "--",
                                        "\u2013", "\u2014", "#div/0!", "#value!", "#num!"};
  return is_gap_mark(cell) || std::ranges::count(marks, lower_case(cell)) > 0;
}

std::string normal_form(std::string_view text) {
  return normalized(text, false);
}

std::string folded_form(std::string_view text) {
  const std::string folded = normalized(text, true);
  const size_t last = folded.find_last_not_of('.');
  return last == nowhere ? folded : folded.substr(0, last + 1);
}

std::string folded_name(std::string_view name) {
  std::string folded = normalized(name, true);
  std::ranges::replace_if(
      folded, [](char c) { return c == '_' || c == '-' || c == '.'; }, ' ');
  return normal_form(folded);
}

}  // namespace lockstep::data
