#include "lockstep/core/version.hpp"

#include "lockstep/core/numerics.hpp"

namespace lockstep {

std::string version() {
  return LOCKSTEP_VERSION;
}

std::string build_description() {
  return "lockstep " + version() + " (build " LOCKSTEP_BUILD "), numerics " +
         std::to_string(numerics_version()) + ", compiler " __VERSION__;
}

}  // namespace lockstep
