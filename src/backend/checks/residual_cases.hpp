#pragma once

#include "lockstep/backend/checks/op_checks.hpp"

namespace lockstep {

// Two residual blocks with layer norms, as in a transformer, whose inner values a GPU can fuse.
struct ResidualStack {
  Shape shape;  // {N, ..., width}
  bool post_norm = false;
  bool has_bias = true;
  float dropout = 0;
};

OpCase residual_case(const ResidualStack& stack);

void add_residual_cases(Cases& cases);

}  // namespace lockstep
