#include "lockstep/core/numerics.hpp"

#include <cfenv>

namespace lockstep {

int numerics_version() {
  return 1;
}

void use_default_float_environment() {
  std::fesetenv(FE_DFL_ENV);
}

}  // namespace lockstep
