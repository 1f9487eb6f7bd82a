#pragma once

#include <string>
#include <string_view>

// Text encodings. Within the program all text is UTF-8.

namespace lockstep {

inline constexpr std::string_view utf8_mark = "\xEF\xBB\xBF";

bool is_utf8(std::string_view text);

// True for each byte of a UTF-8 character but its first.
inline bool is_continuation_byte(char byte) {
  return (byte & 0xC0) == 0x80;
}

// Removes the first code point from `text` and returns it. Refuses invalid UTF-8.
char32_t take_character(std::string_view& text);
void append_character(std::string& text, char32_t character);

// "UTF-16LE" or "UTF-16BE" for text that starts with such a byte-order mark; otherwise null.
const char* utf16_encoding(std::string_view start);

// Converts the longest prefix that is valid in `encoding`, and removes it from `bytes`.
std::string take_as_utf8(std::string_view& bytes, const char* encoding);

// The text itself if it is UTF-8; otherwise it is read as Windows-1252, as spreadsheets write.
std::string valid_utf8(std::string_view text);

// Strips whitespace, no-break spaces included, from both ends.
std::string_view without_blanks(std::string_view text);

// A user's text for a message: in quotes, on one line, and cut short.
std::string excerpt(std::string_view text);

}  // namespace lockstep
