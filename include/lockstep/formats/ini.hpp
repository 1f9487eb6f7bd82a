#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

struct IniLine {
  std::string name;  // lower case, with dashes for underscores and without a leading "--"
  std::string value;
  int number = 0;  // from 1
};

// `name = value` lines as people type and save them. `origin` names the text in messages.
std::vector<IniLine> parse_ini(std::string_view text, const std::string& origin);
// Refuses a file that is not UTF-8.
std::vector<IniLine> read_ini(const std::string& path);

// One line, with its newline, that parse_ini reads back as exactly this value.
std::string ini_line(const std::string& name, const std::string& value);

}  // namespace lockstep
