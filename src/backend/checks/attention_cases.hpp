#pragma once

#include "lockstep/backend/checks/op_checks.hpp"

namespace lockstep {

// Attentions that a GPU fuses in half precision, one for each kind of graph that it gives to cuDNN.
void add_fused_attention_cases(Cases& cases);

}  // namespace lockstep
