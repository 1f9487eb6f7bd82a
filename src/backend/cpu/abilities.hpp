#pragma once

#include "lockstep/compiler/schedule.hpp"

namespace lockstep::cpu {

inline constexpr Abilities abilities = {
    .norm_ceiling = true,
    .norm_residual = true,
    .norm_pool = true,
    .matmul_bias = true,
    .gradient_rows = true,
    .gradient_product = true,
};

}  // namespace lockstep::cpu
