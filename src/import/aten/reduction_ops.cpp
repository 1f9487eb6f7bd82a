// Reductions, scans and sorting.

#include "import/aten/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// Sorted. An empty list stands for all axes.
Axes reduced_axes(const Proxy& x, const Ints& named) {
  Axes axes = named.empty() || x.rank() == 0 ? axes_from(0, x.rank()) : x.axes(named);
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  return axes;
}

}  // namespace

Lowerings reduction_lowerings() {
  return {
      {"sum.dim_IntList",
       [](Call& c) { return c.sum(c.operand(0), reduced_axes(c.tensor(0), c.ints(1))); }},
      {"mean.dim",
       [](Call& c) { return c.mean(c.operand(0), reduced_axes(c.tensor(0), c.ints(1))); }},
      {"mean.default", [](Call& c) { return c.mean(c.operand(0), reduced_axes(c.tensor(0), {})); }},
  };
}

}  // namespace lockstep::aten
