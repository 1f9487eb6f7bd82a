#pragma once

#include "data/tables/parsed_table.hpp"

namespace lockstep::data {

// How the cells of one column become values of a row. A number is stored at `offset`.
struct ColumnCode {
  // A text cell sets one value, and perhaps a flag.
  struct Text {
    int64_t at = -1;  // from `offset`; -1 sets none
    double value = 1;
    bool is_gap = false;
  };

  int64_t column = 0;
  int64_t offset = 0;
  int64_t flag = -1;        // of gaps, from `offset`; -1 for none
  std::vector<Text> texts;  // by spelling
};

// {rows, values} of float32 or float64. One-hot rows are expanded as they are read.
ArrayPointer encoded_array(std::shared_ptr<const ParsedTable> table, std::vector<ColumnCode> codes,
                           const Shape& row_shape, DType dtype);

// The reverse, for a packed table.
std::shared_ptr<const ParsedTable> decoded_table(const FileContents& packed,
                                                 const Names& missing_values);

}  // namespace lockstep::data
