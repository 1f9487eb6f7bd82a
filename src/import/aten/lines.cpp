#include "import/aten/lines.hpp"

#include <cmath>

#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// The GPU scans a line with one thread, so few long lines are cut into blocks.
constexpr int64_t max_whole_scan = 1 << 10;
constexpr int64_t enough_scans = 1 << 12;

Proxy scan_constant(Call& c, Combine how, const Proxy& lines) {
  std::vector<double> all = c.values(lines);
  const int64_t inner = lines.shape[2];
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    if (i / inner % lines.shape[1] > 0) {
      all[i] = combined(how, all[i - inner], all[i]);
    }
  }
  return make_constant(lines.dtype, lines.shape, std::move(all));
}

// Scans each block, and then joins it with the scan of the earlier blocks' last elements.
Proxy scan_in_blocks(Call& c, Combine how, const Proxy& lines) {
  const int64_t outer = lines.shape[0];
  const int64_t length = lines.shape[1];
  const int64_t inner = lines.shape[2];
  const auto block = static_cast<int64_t>(std::sqrt(length));
  const int64_t blocks = ceil_div(length, block);
  const Proxy padded = c.pad(lines, 1, 0, blocks * block - length, scalar(0));
  const Proxy scanned = c.apply(Scan{how}, {c.reshape(padded, {outer * blocks, block, inner})});
  const Proxy within = c.reshape(scanned, {outer, blocks, block, inner});
  const Proxy ends = sliced(sliced(within, 2, block - 1, 1), 1, 0, blocks - 1);
  const Proxy carried = scan_along(c, how, ends, 1);
  const Proxy first = sliced(within, 1, 0, 1);
  Proxy later = sliced(within, 1, 1, blocks - 1);
  if (how == Combine::add) {
    later = c.add(later, carried);
  } else {
    later = how == Combine::maximum ? c.maximum(later, carried) : c.minimum(later, carried);
  }
  return sliced(c.reshape(c.concat({first, later}, 1), padded.shape), 1, 0, length);
}

}  // namespace

Shape lines_shape(const Shape& shape, int first, int end) {
  const auto at = shape.begin();
  return {element_count({at, at + first}), element_count({at + first, at + end}),
          element_count({at + end, shape.end()})};
}

Results reduce_with_places(Call& c, Combine how, const Proxy& x, const Axes& axes) {
  const bool is_one_run = !axes.empty() && axes.back() - axes.front() + 1 == std::ssize(axes);
  const Proxy lines = is_one_run ? c.reshape(x, lines_shape(x.shape, axes.front(), axes.back() + 1))
                                 : c.unsqueeze(c.as_rows(x, axes), 2);
  Results results;
  for (const ValueId id : c.builder.add_node(Reduce{how}, {c.value(lines)})) {
    results.push_back(c.reshape(c.proxy(id), with_ones_at(x.shape, axes)));
  }
  return results;
}

Proxy scan_along(Call& c, Combine how, const Proxy& x, int axis) {
  const Proxy lines = c.reshape(x, lines_shape(x.shape, axis, axis + 1));
  if (x.constant) {
    return c.reshape(scan_constant(c, how, lines), x.shape);
  }
  // A block's product could overflow where the whole line's does not.
  const bool is_cut = how != Combine::multiply && lines.shape[1] > max_whole_scan &&
                      lines.shape[0] * lines.shape[2] < enough_scans;
  return c.reshape(is_cut ? scan_in_blocks(c, how, lines) : c.apply(Scan{how}, {lines}), x.shape);
}

}  // namespace lockstep::aten
