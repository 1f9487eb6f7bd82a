#pragma once

#include <utility>

#include "import/aten/call.hpp"

// Reducing and scanning the lines of a tensor, which the kernels see as {outer, length, inner}.

namespace lockstep::aten {

// While it lives, new nodes stay fp32 under mixed precision.
class FullPrecisionScope {
 public:
  explicit FullPrecisionScope(Call& c)
      : graph_(c.builder.graph), before_(std::exchange(graph_.keeps_fp32, true)) {}
  FullPrecisionScope(const FullPrecisionScope&) = delete;
  FullPrecisionScope& operator=(const FullPrecisionScope&) = delete;
  ~FullPrecisionScope() { graph_.keeps_fp32 = before_; }

 private:
  Graph& graph_;
  bool before_;
};

// The shape as {outer, length, inner}, where the middle holds the axes [first, end).
Shape lines_shape(const Shape& shape, int first, int end);

// The product, maximum or minimum over sorted axes, and its first place among them. Both results
// keep the axes, with extent 1.
Results reduce_with_places(Call& c, Combine how, const Proxy& x, const Axes& axes);

Proxy scan_along(Call& c, Combine how, const Proxy& x, int axis);

}  // namespace lockstep::aten
