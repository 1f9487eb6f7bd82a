#include "backend/cpu/simd.hpp"

#include <cstdlib>
#include <string_view>

#include "lockstep/core/error.hpp"

namespace lockstep::cpu {
namespace {

int64_t lanes_of_processor() {
#ifdef LOCKSTEP_WIDE_VECTORS
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef LOCKSTEP_EMULATE_16_LANES
    return 16;
#endif
    const bool has_avx512 = __builtin_cpu_supports("avx512dq") &&
                            __builtin_cpu_supports("avx512vl") &&
                            __builtin_cpu_supports("avx512bw");
    return has_avx512 ? 16 : 8;
  }
#endif
  return 4;
}

}  // namespace

int64_t choose_simd_lanes() {
  const char* setting = std::getenv("LOCKSTEP_MAX_LANES");
  const std::string_view limit = setting == nullptr || *setting == '\0' ? "16" : setting;
  for (const int64_t lanes : {4, 8, 16}) {
    if (limit == std::to_string(lanes)) {
      return std::min(lanes, lanes_of_processor());
    }
  }
  refuse("LOCKSTEP_MAX_LANES is '{}'; set it to 4, 8 or 16, or unset it", limit);
}

}  // namespace lockstep::cpu
