#include "backend/cpu/simd.hpp"

#include <cstdlib>
#include <string_view>

#include "lockstep/core/error.hpp"

namespace lockstep::cpu {
namespace {

int64_t lanes_of_processor() {
#ifdef LOCKSTEP_WIDE_VECTORS
  if (vector_width() != VectorWidth::base && __builtin_cpu_supports("fma")) {
    return vector_width() == VectorWidth::avx512 ? 16 : 8;
  }
#endif
  return 4;
}

}  // namespace

int64_t choose_simd_lanes() {
  const char* setting = std::getenv("LOCKSTEP_MAX_LANES");
  const std::string_view most = setting == nullptr || *setting == '\0' ? "16" : setting;
  for (const int64_t lanes : {4, 8, 16}) {
    if (most == std::to_string(lanes)) {
      return std::min(lanes, lanes_of_processor());
    }
  }
  refuse("LOCKSTEP_MAX_LANES is '{}'; set it to 4, 8 or 16, or unset it", most);
}

}  // namespace lockstep::cpu
