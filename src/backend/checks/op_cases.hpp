#pragma once

#include <vector>

#include "lockstep/backend/checks/op_checks.hpp"

namespace lockstep {

using Cases = std::vector<OpCase>;

// Convolutions, pools and batch norms.
void add_conv_cases(Cases& cases);

// Every element-wise function, and the ops that take integers and Booleans.
void add_elementwise_cases(Cases& cases);

// Layer norm, softmax, attention and the search for codes.
void add_row_cases(Cases& cases);

}  // namespace lockstep
