#pragma once

#include <string>

// Unicode's normal forms of UTF-8 text, for comparing names.

namespace lockstep::data {

// NFC. macOS stores "é" as two characters, and other systems as one.
std::string composed(const std::string& text);

// NFKC_Casefold, which also ignores case and width.
std::string case_folded(const std::string& text);

}  // namespace lockstep::data
