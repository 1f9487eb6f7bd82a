#include "lockstep/formats/encoding.hpp"

#include <iconv.h>
#include <utf8.h>

#include <algorithm>
#include <iterator>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {

bool is_utf8(std::string_view text) {
  return utf8::is_valid(text.begin(), text.end());
}

char32_t take_character(std::string_view& text) {
  auto next = text.begin();
  try {
    const char32_t character = utf8::next(next, text.end());
    text.remove_prefix(next - text.begin());
    return character;
  } catch (const utf8::exception&) {
    refuse("{} is not valid UTF-8", excerpt(text));
  }
}

void append_character(std::string& text, char32_t character) {
  utf8::append(character, std::back_inserter(text));
}

const char* utf16_encoding(std::string_view start) {
  if (start.starts_with("\xFF\xFE")) {
    return "UTF-16LE";
  }
  return start.starts_with("\xFE\xFF") ? "UTF-16BE" : nullptr;
}

std::string take_as_utf8(std::string_view& bytes, const char* encoding) {
  std::string converted(3 * bytes.size(), '\0');
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    refuse("this system cannot convert text from {}; save the file as UTF-8", encoding);
  }
  char* in = const_cast<char*>(bytes.data());
  size_t in_left = bytes.size();
  char* out = converted.data();
  size_t out_left = converted.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  bytes.remove_prefix(bytes.size() - in_left);
  converted.resize(converted.size() - out_left);
  return converted;
}

std::string valid_utf8(std::string_view text) {
  if (is_utf8(text)) {
    return std::string(text);
  }
  std::string converted = take_as_utf8(text, "WINDOWS-1252");
  // Five bytes have no meaning in Windows-1252; Latin-1 has one for every byte.
  return converted + take_as_utf8(text, "ISO-8859-1");
}

std::string_view without_blanks(std::string_view text) {
  constexpr std::string_view no_break_space = "\xC2\xA0";
  text = trimmed(text);
  while (text.starts_with(no_break_space)) {
    text = trimmed(text.substr(no_break_space.size()));
  }
  while (text.ends_with(no_break_space)) {
    text = trimmed(text.substr(0, text.size() - no_break_space.size()));
  }
  return text;
}

std::string excerpt(std::string_view text) {
  size_t length = std::min<size_t>(text.size(), 60);
  while (length > 56 && length < text.size() && is_continuation_byte(text[length])) {
    --length;
  }
  std::string shown = valid_utf8(text.substr(0, length));
  std::ranges::replace_if(
      shown, [](unsigned char c) { return c < ' '; }, '?');
  return fmt::format("'{}{}'", shown, length < text.size() ? "..." : "");
}

}  // namespace lockstep
