#pragma once

#include "lockstep/backend/device.hpp"

// The words of a replay's report.

namespace lockstep {

// "matmul of layer fc1, in the forward pass"
std::string op_text(const Instruction& instruction, bool is_backward);

// "32x10, from -3.1 to 2e+38, with 4 NaN"
std::string operand_text(const Operand& operand, std::span<const float> values);

// One line for each input.
std::string inputs_text(const Instruction& instruction, const ModelSpec& spec,
                        const OperandReader& read);

// A sentence if the instruction was given a token or label that it has no row for; else empty.
std::string bad_index_text(const Instruction& instruction, const OperandReader& read);

// Of a parameter or buffer; empty for any other operand.
std::string tensor_name(const ModelSpec& spec, const Operand& operand);

// Names the `bad` rows of a grain, or all of them if there are none. `places` has one for each row.
std::string rows_text(const Grain& grain, const std::vector<std::string>& places,
                      const std::vector<int64_t>& bad);

}  // namespace lockstep
