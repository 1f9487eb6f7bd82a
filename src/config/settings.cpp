#include "lockstep/config/settings.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

std::string bounds_text(Bounds bounds, double value) {
  std::vector<std::string> limits;
  if (bounds.low > -no_limit || value < bounds.low) {
    limits.push_back((bounds.excludes_low ? "above " : "at least ") + number_text(bounds.low));
  }
  if (bounds.high < no_limit || value > bounds.high) {
    limits.push_back((bounds.excludes_high ? "below " : "at most ") + number_text(bounds.high));
  }
  return join(limits, " and ");
}

void check_bounds(const std::string& option, const std::string& text, double value, Bounds bounds) {
  if (!bounds.contains(value)) {
    refuse("--{} is {}, but must be {}", option, text, bounds_text(bounds, value));
  }
}

// Nothing unless all of the text is one number.
template <class Number>
std::optional<Number> read_number(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('+')) {
    text.remove_prefix(1);
  }
  Number value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    return std::nullopt;
  }
  return value;
}

// Lists may come in brackets, as Python prints them.
std::vector<std::string> list_items(std::string_view text) {
  text = trimmed(text);
  if ((text.starts_with('[') && text.ends_with(']')) ||
      (text.starts_with('(') && text.ends_with(')'))) {
    text = text.substr(1, text.size() - 2);
  }
  return split(text, ',');
}

template <class Item, class Parse, class Print>
Setting list_setting(std::string name, std::string value_name, std::vector<Item>& field,
                     std::string help, Parse parse_item, Print print_item) {
  const auto parse = [=, &field](const std::string& text) {
    field.clear();
    // Text items keep their brackets, which may belong to a glob pattern.
    const bool is_text = std::is_same_v<Item, std::string>;
    for (const std::string& item : is_text ? split(text, ',') : list_items(text)) {
      field.push_back(parse_item(item));
    }
  };
  const auto print = [=, &field] {
    std::vector<std::string> items(field.size());
    std::ranges::transform(field, items.begin(), print_item);
    return join(items, ",");
  };
  return {std::move(name), std::move(value_name), std::move(help), parse, print};
}

}  // namespace

bool Bounds::contains(double value) const {
  return (excludes_low ? value > low : value >= low) &&
         (excludes_high ? value < high : value <= high);
}

int64_t parse_integer(const std::string& option, const std::string& text, Bounds bounds) {
  std::optional<int64_t> value = read_number<int64_t>(text);
  const std::optional<double> number = read_number<double>(text);
  // "1e5" is a whole number, but "1.000" may be a thousand.
  const bool has_exponent = text.find_first_of("eE") != std::string::npos;
  if (!value && number && has_exponent && std::abs(*number) < 0x1p53 &&
      *number == std::trunc(*number)) {
    value = static_cast<int64_t>(*number);
  }
  if (!value) {
    refuse("--{} is '{}', but must be a whole number, written without separators", option, text);
  }
  check_bounds(option, text, static_cast<double>(*value), bounds);
  return *value;
}

double parse_number(const std::string& option, const std::string& text, Bounds bounds) {
  const std::optional<double> value = read_number<double>(text);
  if (!value || !std::isfinite(*value)) {
    const bool has_comma = text.find(',') != std::string::npos;
    refuse("--{} is '{}', but must be a number{}", option, text,
           has_comma ? " with a decimal point, not a comma" : ", such as 0.05 or 1e-4");
  }
  check_bounds(option, text, *value, bounds);
  return *value;
}

double parse_duration(const std::string& option, const std::string& text) {
  constexpr std::string_view units = "smhd";
  constexpr double seconds_in[] = {1, 60, 3600, 86400};
  std::string digits = lower_case(trimmed(text));
  double unit_seconds = 1;
  if (!digits.empty() && units.find(digits.back()) != units.npos) {
    unit_seconds = seconds_in[units.find(digits.back())];
    digits.pop_back();
  }
  // Slurm writes days as in 1-12:00:00.
  double days = 0;
  const size_t dash = digits.find('-');
  if (dash != std::string::npos && digits.find(':') != std::string::npos) {
    days = read_number<uint16_t>(digits.substr(0, dash)).value_or(0);
    digits.erase(0, days > 0 || digits.starts_with("0-") ? dash + 1 : 0);
  }
  // Two fields could be hours and minutes, or minutes and seconds.
  const std::vector<std::string> fields = split(digits, ':');
  bool valid = fields.size() == 1 || (fields.size() == 3 && unit_seconds == 1);
  double total = 0;
  for (const std::string& field : fields) {
    const double value = read_number<double>(field).value_or(-1);
    valid = valid && value >= 0 && value < 1e9;
    total = total * 60 + value;
  }
  if (!valid) {
    refuse("--{} is '{}', but must be a time such as 90s, 10m, 2h or 1:30:00", option, text);
  }
  return days * 86400 + total * unit_seconds;
}

std::string number_text(double value) {
  return fmt::format("{}", value);
}

Setting text_setting(std::string name, std::string value_name, std::string& field,
                     std::string help) {
  return {std::move(name), std::move(value_name), std::move(help),
          [&field](const std::string& text) { field = text; }, [&field] { return field; }};
}

Setting flag_setting(std::string name, bool& field, std::string help) {
  const auto parse = [name, &field](const std::string& text) {
    const std::string word = lower_case(trimmed(text));
    field = word == "true" || word == "yes" || word == "on" || word == "1";
    if (!field && word != "false" && word != "no" && word != "off" && word != "0") {
      refuse("--{} is '{}', but must be true or false", name, text);
    }
  };
  return {std::move(name), "", std::move(help), parse,
          [&field] { return std::string(field ? "true" : "false"); }};
}

Setting integer_setting(std::string name, int64_t& field, Bounds bounds, std::string help) {
  const auto parse = [=, &field](const std::string& text) {
    field = parse_integer(name, text, bounds);
  };
  const auto print = [=, &field] {
    return bounds.contains(static_cast<double>(field)) ? std::to_string(field) : "";
  };
  return {std::move(name), "N", std::move(help), parse, print};
}

Setting number_setting(std::string name, double& field, Bounds bounds, std::string help) {
  const auto parse = [=, &field](const std::string& text) {
    field = parse_number(name, text, bounds);
  };
  const auto print = [=, &field] { return bounds.contains(field) ? number_text(field) : ""; };
  return {std::move(name), "X", std::move(help), parse, print};
}

Setting duration_setting(std::string name, double& seconds, std::string help) {
  const auto parse = [=, &seconds](const std::string& text) {
    seconds = parse_duration(name, text);
  };
  const auto print = [&seconds] { return seconds > 0 ? number_text(seconds) + "s" : ""; };
  return {std::move(name), "TIME", std::move(help), parse, print};
}

Setting integer_list_setting(std::string name, std::vector<int64_t>& field, Bounds bounds,
                             std::string help) {
  const auto parse = [=](const std::string& item) { return parse_integer(name, item, bounds); };
  return list_setting(std::move(name), "N,...", field, std::move(help), parse,
                      [](int64_t item) { return std::to_string(item); });
}

Setting number_list_setting(std::string name, std::vector<double>& field, Bounds bounds,
                            std::string help) {
  const auto parse = [=](const std::string& item) { return parse_number(name, item, bounds); };
  return list_setting(std::move(name), "X,...", field, std::move(help), parse, number_text);
}

Setting text_list_setting(std::string name, std::string value_name, std::vector<std::string>& field,
                          std::string help) {
  const auto unchanged = [](const std::string& item) { return item; };
  return list_setting(std::move(name), std::move(value_name), field, std::move(help), unchanged,
                      unchanged);
}

Setting shape_setting(std::string name, Shape& field, std::string help) {
  const auto parse = [name, &field](const std::string& text) {
    constexpr double max_elements = 1 << 30;
    std::string commas = lower_case(text);
    std::ranges::replace(commas, 'x', ',');
    field.clear();
    double elements = 1;
    for (const std::string& item : list_items(commas)) {
      field.push_back(parse_integer(name, item, positive));
      elements *= static_cast<double>(field.back());
    }
    if (field.empty() || elements > max_elements) {
      refuse("--{} is '{}', but must be a shape such as 3x32x32, of at most 2^30 values", name,
             text);
    }
  };
  return {std::move(name), "CxHxW", std::move(help), parse,
          [&field] { return field.empty() ? "" : shape_text(field); }};
}

int parse_choice(const std::string& option, const std::string& text,
                 const std::vector<std::string>& choices) {
  const auto plain = [](std::string_view name) {
    std::string word = lower_case(trimmed(name));
    std::ranges::replace(word, '_', '-');
    return word;
  };
  const auto found = std::ranges::find(choices, plain(text), plain);
  if (found == choices.end()) {
    refuse("--{} is '{}', but must be one of: {}", option, text, join(choices, ", "));
  }
  return static_cast<int>(found - choices.begin());
}

Setting word_setting(const std::string& name, std::string& field,
                     const std::vector<std::string>& choices, const std::string& help) {
  const auto parse = [=, &field](const std::string& text) {
    field = choices[parse_choice(name, text, choices)];
  };
  return {name, join(choices, "|"), help, parse, [&field] { return field; }};
}

}  // namespace lockstep
