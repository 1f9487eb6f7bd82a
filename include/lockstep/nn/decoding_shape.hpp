#pragma once

#include <cstdint>

namespace lockstep {

// Added to an attention score, it leaves that key a weight of exactly 0. It is finite in fp16 too.
inline constexpr float masked_score = -30000;

struct DecodingShape {
  int64_t rows = 0;
  int64_t tokens = 0;  // new ones, in each row
  int64_t past = 0;    // places for earlier ones; at least 1
};

}  // namespace lockstep
