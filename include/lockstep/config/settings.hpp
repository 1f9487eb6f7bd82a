#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/core/shape.hpp"
#include "lockstep/core/text.hpp"

// Named options bound to typed fields. The command line, recipe files and checkpoints all go
// through these, so each option is parsed, checked and printed in one place.

namespace lockstep {

struct Setting {
  std::string name;
  std::string value_name;  // shown in help; empty for true/false, which may stand alone
  std::string help;
  std::function<void(const std::string&)> parse;  // refuses with the option's name and the fix
  std::function<std::string()> print;             // empty while the option is unset
};

// The accepted values of a number. A field whose value is outside its bounds counts as unset.
struct Bounds {
  double low;
  double high;
  bool excludes_low = false;
  bool excludes_high = false;

  bool contains(double value) const;
};

inline constexpr double no_limit = 1e18;
inline constexpr Bounds positive = {0, no_limit, true};
inline constexpr Bounds not_negative = {0, no_limit};
inline constexpr Bounds any_number = {-no_limit, no_limit};
inline constexpr Bounds below_one = {0, 1, false, true};

int64_t parse_integer(const std::string& option, const std::string& text, Bounds bounds);
double parse_number(const std::string& option, const std::string& text, Bounds bounds);
// Seconds from "90", "90s", "10m", "2h", "1d" or "1:30:00".
double parse_duration(const std::string& option, const std::string& text);
// The shortest text that reads back as the same number.
std::string number_text(double value);

// Each binds an option to `field`, which must outlive it.
Setting text_setting(std::string name, std::string value_name, std::string& field,
                     std::string help);
Setting flag_setting(std::string name, bool& field, std::string help);
Setting integer_setting(std::string name, int64_t& field, Bounds bounds, std::string help);
Setting number_setting(std::string name, double& field, Bounds bounds, std::string help);
Setting duration_setting(std::string name, double& seconds, std::string help);
Setting integer_list_setting(std::string name, std::vector<int64_t>& field, Bounds bounds,
                             std::string help);
Setting number_list_setting(std::string name, std::vector<double>& field, Bounds bounds,
                            std::string help);
Setting text_list_setting(std::string name, std::string value_name, std::vector<std::string>& field,
                          std::string help);
Setting shape_setting(std::string name, Shape& field, std::string help);  // "3x32x32"

// The index of `text` among `choices`, in any letter case.
int parse_choice(const std::string& option, const std::string& text,
                 const std::vector<std::string>& choices);

// A choice that is stored as text, so that it can be unset (empty).
Setting word_setting(const std::string& name, std::string& field,
                     const std::vector<std::string>& choices, const std::string& help);

// `choices` spells the enumerators, in their order.
template <class Enum>
Setting choice_setting(const std::string& name, Enum& field,
                       const std::vector<std::string>& choices, const std::string& help) {
  return {name, join(choices, "|"), help,
          [=, &field](const std::string& text) {
            field = static_cast<Enum>(parse_choice(name, text, choices));
          },
          [=, &field] { return choices.at(static_cast<size_t>(field)); }};
}

}  // namespace lockstep
