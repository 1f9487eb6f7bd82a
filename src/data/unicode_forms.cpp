#include "data/unicode_forms.hpp"

#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>

#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

using UnicodeForm = const icu::Normalizer2* (*)(UErrorCode&);

std::string in_form(const std::string& text, UnicodeForm form) {
  UErrorCode status = U_ZERO_ERROR;
  const icu::Normalizer2* normalizer = form(status);
  if (normalizer == nullptr) {
    fail("ICU lacks its Unicode data: {}", u_errorName(status));
  }
  std::string result;
  icu::StringByteSink<std::string> sink(&result);
  normalizer->normalizeUTF8(0, text, sink, nullptr, status);
  return result;
}

}  // namespace

std::string composed(const std::string& text) {
  return in_form(text, icu::Normalizer2::getNFCInstance);
}

std::string case_folded(const std::string& text) {
  return in_form(text, icu::Normalizer2::getNFKCCasefoldInstance);
}

}  // namespace lockstep::data
