#include "lockstep/formats/encoding.hpp"

#include <utf8.h>

#include <algorithm>
#include <cstring>
#include <iterator>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {

// Most text is ASCII, which is skipped eight bytes at a time.
size_t utf8_length(std::string_view text) {
  const char* at = text.data();
  const char* const end = at + text.size();
  while (end - at >= 8) {
    uint64_t bytes = 0;
    std::memcpy(&bytes, at, 8);
    const char* next = at + 8;
    if ((bytes & 0x8080808080808080) != 0) {
      next = at + std::min<ptrdiff_t>(end - at, 64);
      while (next != end && is_continuation_byte(*next)) {
        ++next;
      }
      if (!utf8::is_valid(at, next)) {
        break;
      }
    }
    at = next;
  }
  return utf8::find_invalid(at, end) - text.data();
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

std::string valid_utf8(std::string_view text) {
  std::string valid;
  utf8::replace_invalid(text.begin(), text.end(), std::back_inserter(valid));
  return valid;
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
