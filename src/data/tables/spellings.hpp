#pragma once

#include <map>

#include "data/tables/parsed_table.hpp"

// Which spellings are one category or class.

namespace lockstep::data {

// The distinct names among these spellings, each as it is spelled most often. Spellings that differ
// in blanks, Unicode form, case or a final full stop are one name, unless `is_literal`. Refuses
// short codes like "Co" and "CO", which may be one name or two.
Names distinct_names(const std::vector<Spelling>& spellings, const std::string& place,
                     const std::string& column, bool is_literal);

// Finds the name that a spelling stands for.
class NameIndex {
 public:
  static constexpr int32_t none = -1;

  explicit NameIndex(const Names& names);

  int32_t find_exact(const std::string& text) const;
  int32_t find(const std::string& text) const;

 private:
  using Index = std::map<std::string, int32_t>;  // `none` for a key that two names share

  Index exact_;
  Index normal_;
  Index folded_;
};

}  // namespace lockstep::data
