#include "data/tokenizers/gpt2_words.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <new>
#include <string>

#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

// PCRE2 10.42 has Unicode 14, and Hugging Face's tokenizers Unicode 16. The ranges after \p are the
// letters and numbers that were added between them.
constexpr const char* unicode_letters =
    R"(\p{L}\x{1C89}-\x{1C8A}\x{A7CB}-\x{A7CD}\x{A7DA}-\x{A7DC}\x{105C0}-\x{105F3})"
    R"(\x{10D4A}-\x{10D65}\x{10D6F}-\x{10D85}\x{10EC2}-\x{10EC4}\x{1123F}-\x{11240})"
    R"(\x{11380}-\x{11389}\x{1138B}\x{1138E}\x{11390}-\x{113B5}\x{113B7}\x{113D1}\x{113D3})"
    R"(\x{11BC0}-\x{11BE0}\x{11F02}\x{11F04}-\x{11F10}\x{11F12}-\x{11F33}\x{1342F})"
    R"(\x{13441}-\x{13446}\x{13460}-\x{143FA}\x{16100}-\x{1611D}\x{16D40}-\x{16D6C}\x{18CFF})"
    R"(\x{1B132}\x{1B155}\x{1DF25}-\x{1DF2A}\x{1E030}-\x{1E06D}\x{1E4D0}-\x{1E4EB})"
    R"(\x{1E5D0}-\x{1E5ED}\x{1E5F0}\x{2B739}\x{2EBF0}-\x{2EE5D}\x{31350}-\x{323AF})";
constexpr const char* unicode_numbers =
    R"(\p{N}\x{10D40}-\x{10D49}\x{116D0}-\x{116E3}\x{11BF0}-\x{11BF9}\x{11F50}-\x{11F59})"
    R"(\x{16130}-\x{16139}\x{16D70}-\x{16D79}\x{1CCF0}-\x{1CCF9}\x{1D2C0}-\x{1D2D3})"
    R"(\x{1E4F0}-\x{1E4F9}\x{1E5F1}-\x{1E5FA})";
// Unicode's White_Space. PCRE2's \s also matches U+180E.
constexpr const char* unicode_spaces = R"(\t-\r\x{85}\p{Z})";

// 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
pcre2_code* compile_gpt2_pattern() {
  const std::string pattern = fmt::format(
      "'s|'t|'re|'ve|'m|'ll|'d| ?[{0}]++| ?[{1}]++| ?[^{2}{0}{1}]++|[{2}]+(?![^{2}])|[{2}]++",
      unicode_letters, unicode_numbers, unicode_spaces);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_ANCHORED, &error, &offset, nullptr);
  if (code == nullptr) {
    fail("PCRE2 cannot compile GPT-2's pattern (error {}); it needs Unicode support", error);
  }
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // if this fails, pcre2_match() interprets
  return code;
}

}  // namespace

Gpt2Words::Gpt2Words() : match_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free) {
  if (!match_) {
    throw std::bad_alloc();
  }
}

std::string_view Gpt2Words::first(std::string_view text) {
  static const std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code(compile_gpt2_pattern(),
                                                                       pcre2_code_free);
  // PCRE2's own check would read all of `text` again for each word.
  const int status = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                                 0, PCRE2_NO_UTF_CHECK, match_.get(), nullptr);
  if (status < 0) {
    fail("PCRE2 cannot split the text into words (error {})", status);
  }
  return text.substr(0, pcre2_get_ovector_pointer(match_.get())[1]);
}

}  // namespace lockstep::data
