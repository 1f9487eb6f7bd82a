#pragma once

#include <string>
#include <vector>

#include "lockstep/backend/checks/op_checks.hpp"

// More of the op suite, for the paths that only a GPU has.

namespace lockstep {

// Sizes at which a GPU splits an op among more threads, blocks or calls. They are too large to
// check by finite differences.
std::vector<OpCase> large_op_cases();

// The case with its products in `dtype`, and with about two in three of its leaves rounded to it,
// so that every op meets 16-bit and mixed operands. With an odd seed the products stay in fp32.
OpCase in_half_precision(OpCase op_case, DType dtype, uint64_t seed);

// Runs the case on both devices, each of a world of one. Returns what differs by more than a few
// roundings to the case's precision, or between two runs of `device`; empty if all is well.
std::string check_against_peer(Device& device, Device& peer, OpCase op_case);

}  // namespace lockstep
