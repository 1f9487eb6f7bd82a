// Matrix products and the layers of networks.

#include "import/aten/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// (self, mat1, mat2, beta, alpha)
Results add_product(Call& c) {
  const Proxy product = c.scale(c.matmul(c.operand(1), c.operand(2)), c.number(4));
  return c.number(3) == 0 ? product : c.add(product, c.scale(c.operand(0), c.number(3)));
}

}  // namespace

Lowerings layer_lowerings() {
  return {
      {"mm", [](Call& c) { return c.matmul(c.operand(0), c.operand(1)); }},
      {"bmm", [](Call& c) { return c.matmul(c.operand(0), c.operand(1)); }},
      {"addmm", add_product},
  };
}

}  // namespace lockstep::aten
