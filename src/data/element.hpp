#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "lockstep/core/dtype.hpp"

namespace lockstep::data {

// From NumPy's letter for the kind (b, u, i or f) and the size. Refuses any other, naming `place`.
DType element_of(char kind, int64_t bytes, const std::string& place);

// `stored` is in the machine's byte order, and need not be aligned.
void decode(DType element, const std::byte* stored, std::span<float> out);
void decode(DType element, const std::byte* stored, std::span<double> out);

}  // namespace lockstep::data
