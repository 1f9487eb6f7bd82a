// Gathering and scattering.

#include "import/aten/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

}  // namespace

Lowerings index_lowerings() {
  return {
      {"embedding", [](Call& c) { return c.take(c.tensor(0), c.tensor(0).axis(0), c.tensor(1)); }}};
}

}  // namespace lockstep::aten
