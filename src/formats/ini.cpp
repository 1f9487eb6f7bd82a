#include "lockstep/formats/ini.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <map>
#include <system_error>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep {
namespace {

constexpr size_t max_ini_bytes = 16 << 20;

// Word processors and chat programs replace straight quotes by the last two pairs.
constexpr std::pair<std::string_view, std::string_view> quote_pairs[] = {
    {"\"", "\""}, {"'", "'"}, {"\u201C", "\u201D"}, {"\u2018", "\u2019"}};

bool is_blank_or_comment(std::string_view text) {
  text = without_blanks(text);
  return text.empty() || text.starts_with('#') || text.starts_with(';');
}

// A comment after a value needs a blank before it, so that "run#2" stays whole.
std::string_view before_comment(std::string_view text) {
  for (size_t at = 1; at < text.size(); ++at) {
    if ((text[at] == '#' || text[at] == ';') && (text[at - 1] == ' ' || text[at - 1] == '\t')) {
      return without_blanks(text.substr(0, at));
    }
  }
  return without_blanks(text);
}

// Takes one character, or one of the escapes \\ \" and \xHH, from the front.
char take_escaped(std::string_view& text) {
  char c = text[0];
  size_t length = 1;
  if (text.starts_with("\\\\") || text.starts_with("\\\"")) {
    c = text[1];
    length = 2;
  } else if (text.starts_with("\\x") && text.size() >= 4) {
    unsigned char code = 0;
    if (std::from_chars(&text[2], text.data() + 4, code, 16).ptr == text.data() + 4) {
      c = static_cast<char>(code);
      length = 4;
    }
  }
  text.remove_prefix(length);
  return c;
}

std::string parse_value(std::string_view text, const std::string& place) {
  for (const auto& [opening, closing] : quote_pairs) {
    std::string_view rest = without_blanks(text);
    if (!rest.starts_with(opening)) {
      continue;
    }
    rest.remove_prefix(opening.size());
    std::string value;
    while (!rest.empty() && !rest.starts_with(closing)) {
      if (opening == "\"") {
        value += take_escaped(rest);
      } else {
        value += rest[0];
        rest.remove_prefix(1);
      }
    }
    if (rest.empty() || !is_blank_or_comment(rest.substr(closing.size()))) {
      refuse("{}: the quotes in {} must enclose the whole value", place, excerpt(trimmed(text)));
    }
    return value;
  }
  return std::string(before_comment(text));
}

bool is_name_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '-' || c == '.';
}

// "name = value", "name: value", and as on a command line "--name value" or "--flag".
IniLine parse_line(std::string_view line, const std::string& place) {
  const bool has_dashes = line.starts_with("--");
  const std::string_view text = line.substr(has_dashes ? 2 : 0);
  const size_t name_end = std::min(text.find_first_of(has_dashes ? "=: \t" : "=:"), text.size());
  std::string name = lower_case(without_blanks(text.substr(0, name_end)));
  std::ranges::replace(name, '_', '-');
  std::ranges::replace(name, ' ', '-');

  const std::string_view rest = text.substr(name_end);
  const std::string_view start = without_blanks(rest);
  const bool has_sign = start.starts_with('=') || start.starts_with(':');
  if (name.empty() || !std::ranges::all_of(name, is_name_character) || !(has_sign || has_dashes)) {
    refuse("{}: {} is not of the form 'name = value'; a comment starts with #", place,
           excerpt(line));
  }
  if (!has_sign && is_blank_or_comment(rest)) {
    return {name, "true"};
  }
  return {name, parse_value(has_sign ? start.substr(1) : rest, place)};
}

void check_is_utf8(std::string_view text, const std::string& path) {
  const size_t valid = utf8_length(text.substr(0, text.find('\0')));
  if (valid < text.size()) {
    refuse("{}, line {} is not UTF-8 text; save the recipe as UTF-8 (--encoding is only for data)",
           path, std::ranges::count(text.substr(0, valid), '\n') + 1);
  }
}

}  // namespace

std::vector<IniLine> parse_ini(std::string_view text, const std::string& origin) {
  std::vector<IniLine> lines;
  std::map<std::string, size_t> seen;  // by name, the index in `lines`
  std::string_view rest = text.substr(text.starts_with(utf8_mark) ? utf8_mark.size() : 0);
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view whole = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(whole.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<size_t>(1, rest.size()));
    const std::string_view content = without_blanks(whole);
    const bool is_section = content.starts_with('[') && before_comment(content).ends_with(']');
    if (is_blank_or_comment(content) || is_section) {
      continue;
    }
    const std::string place = fmt::format("{}, line {}", origin, number);
    IniLine line = parse_line(content, place);
    line.number = number;
    const auto [entry, is_new] = seen.emplace(line.name, lines.size());
    if (is_new) {
      lines.push_back(std::move(line));
    } else if (const IniLine& earlier = lines[entry->second]; earlier.value != line.value) {
      refuse("{}: {} is {} here and {} on line {}; keep one of them", place, line.name,
             excerpt(line.value), excerpt(earlier.value), earlier.number);
    }
  }
  return lines;
}

// Reads through a stream, not an InputFile, so that a shell's <(...) works.
std::vector<IniLine> read_ini(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  char chunk[4096];
  while (file && text.size() <= max_ini_bytes) {
    file.read(chunk, sizeof(chunk));
    text.append(chunk, file.gcount());
  }
  if (text.size() > max_ini_bytes) {
    refuse("{} is larger than {}, the limit for a recipe", path, bytes_text(max_ini_bytes));
  }
  if (!file.eof()) {
    refuse("cannot read {}: {}", path, std::generic_category().message(errno));
  }
  check_is_utf8(text, path);
  return parse_ini(text, path);
}

std::string ini_line(const std::string& name, const std::string& value) {
  // A path may hold any bytes, but a recipe file is UTF-8.
  const auto needs_escape = [is_text = is_utf8(value)](unsigned char c) {
    return c < ' ' || (c >= 0x80 && !is_text);
  };
  const auto opens_value = [&](const auto& pair) { return value.starts_with(pair.first); };
  const std::string spaced = " " + value;
  if (before_comment(spaced) == value && std::ranges::none_of(value, needs_escape) &&
      std::ranges::none_of(quote_pairs, opens_value)) {
    return name + " =" + (value.empty() ? "" : spaced) + "\n";
  }
  std::string escaped;
  for (const char c : value) {
    if (needs_escape(c)) {
      escaped += fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
    } else {
      escaped += c == '"' || c == '\\' ? "\\" : "";
      escaped += c;
    }
  }
  return fmt::format("{} = \"{}\"\n", name, escaped);
}

}  // namespace lockstep
