#pragma once

#include "data/tables/parsed_table.hpp"

namespace lockstep::data {

struct FoundMark {
  DecimalMark mark = DecimalMark::point;
  bool needs_parsing = false;  // a cell like "1,234" was read with the other mark
};

// The decimal mark that these columns of numbers use. Refuses a file that leaves it open.
FoundMark decimal_mark_of(const ParsedTable& table, const std::vector<int64_t>& columns);

}  // namespace lockstep::data
