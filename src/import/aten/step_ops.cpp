// The ops that depend on the step or the whole batch: random numbers, shares and assertions.

#include "import/aten/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

}  // namespace

Lowerings step_lowerings() {
  return {};
}

}  // namespace lockstep::aten
