#pragma once

#include <string>
#include <string_view>

// Text encodings. Within the program all text is UTF-8.

namespace lockstep {

inline constexpr std::string_view utf8_mark = "\xEF\xBB\xBF";

// The length of the longest prefix that is valid UTF-8.
size_t utf8_length(std::string_view text);

inline bool is_utf8(std::string_view text) {
  return utf8_length(text) == text.size();
}

// True for each byte of a UTF-8 character but its first.
inline bool is_continuation_byte(char byte) {
  return (byte & 0xC0) == 0x80;
}

// Removes the first code point from `text` and returns it. Refuses invalid UTF-8.
char32_t take_character(std::string_view& text);
void append_character(std::string& text, char32_t character);

// For messages and file names: replaces whatever is not UTF-8 with U+FFFD.
std::string valid_utf8(std::string_view text);

// Strips whitespace, no-break spaces included, from both ends.
std::string_view without_blanks(std::string_view text);

// A user's text for a message: in quotes, on one line, and cut short.
std::string excerpt(std::string_view text);

}  // namespace lockstep
