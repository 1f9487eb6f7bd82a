// Ops that make, copy or rearrange a tensor.

#include "import/aten/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

Results same_elements(Call& c) {
  return c.tensor(0);
}

Lowering filled_with(size_t argument) {
  return [=](Call& c) { return broadcast(c.operand(argument), c.shape()); };
}

// (self, dim, start, end, step)
Results slice_of(Call& c) {
  const Proxy x = c.tensor(0);
  const int axis = x.axis(c.integer(1));
  const int64_t start = c.has(2) ? c.integer(2) : 0;
  const int64_t first = start < 0 ? std::max<int64_t>(start + x.shape[axis], 0) : start;
  return sliced(x, axis, first, Proxy{{c.shape()}}.extent(axis), c.integer(4));
}

// (self, dim, index)
Results select_of(Call& c) {
  const Proxy x = c.tensor(0);
  const int axis = x.axis(c.integer(1));
  return sliced(x, axis, c.integer(2) + (c.integer(2) < 0 ? x.shape[axis] : 0), 1);
}

}  // namespace

Lowerings view_lowerings() {
  return {
      {"view.default", same_elements},
      {"squeeze", same_elements},
      {"unsqueeze", same_elements},
      {"_to_copy", same_elements},
      {"lift_fresh_copy", same_elements},
      {"expand", filled_with(0)},
      {"scalar_tensor", filled_with(0)},
      {"full", filled_with(1)},
      {"full_like", filled_with(1)},
      {"copy", filled_with(1)},
      {"permute", [](Call& c) { return permute(c.tensor(0), c.tensor(0).axes(c.ints(1))); }},
      {"slice", slice_of},
      {"select", select_of},
      {"cat", [](Call& c) { return c.concat(c.tensors(0), c.integer(1)); }},
  };
}

}  // namespace lockstep::aten
