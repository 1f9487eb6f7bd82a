// sort and topk. Equal elements keep their order, and NaN is the largest.

#include "import/aten/sort_ops.hpp"

#include <cmath>

#include "import/aten/lines.hpp"
#include "import/aten/picks.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// topk sorts a row whole unless the row is at least this many times longer than k.
constexpr int64_t topk_pruning_ratio = 32;

// The first k of each sorted row, and their places.
Results first_sorted(Call& c, const Proxy& rows, int64_t k, bool descending) {
  Results results;
  for (const ValueId id : c.builder.add_node(Sort{descending}, {c.value(rows)})) {
    results.push_back(sliced(c.proxy(id), 1, 0, k));
  }
  return results;
}

// x {R, length, ...} and places {R, k} -> {R, k, ...}
Proxy pick_in_rows(Call& c, const Proxy& x, const Proxy& places) {
  std::vector<Proxy> indices(x.rank());
  indices[0] = counting_index(c, x.shape[0], 1);
  indices[1] = places;
  return read_picks(c, x, trusted_picks(c, x.shape, indices));
}

// The best k elements lie in the k blocks with the best extremes, or in the rest after the last
// whole block. Only these candidates are sorted.
Results first_of_best_blocks(Call& c, const Proxy& rows, int64_t k, bool descending) {
  const int64_t count = rows.shape[0];
  const int64_t length = rows.shape[1];
  const auto width = static_cast<int64_t>(std::sqrt(length / k));
  const int64_t in_blocks = length / width * width;
  const Proxy blocks = c.reshape(sliced(rows, 1, 0, in_blocks), {count, -1, width});
  Proxy keys = blocks;
  if (!descending && is_float(rows.dtype)) {
    keys =
        c.where(c.equal(blocks, blocks), blocks, scalar(HUGE_VAL));  // a NaN would be the minimum
  }
  const Combine how = descending ? Combine::maximum : Combine::minimum;
  const Proxy extremes = c.reshape(reduce_with_places(c, how, keys, {2})[0], {count, -1});
  const Proxy best = first_sorted(c, extremes, k, descending)[1];
  const Proxy chosen = first_sorted(c, best, k, false)[0];  // rising, for the order of ties

  const Proxy starts = c.unsqueeze(c.scale(chosen, static_cast<double>(width)), 2);
  const Proxy inside = c.reshape(c.add(starts, counting_index(c, width)), {count, -1});
  const Proxy rest = c.shift(counting_index(c, length - in_blocks), static_cast<double>(in_blocks));
  const Proxy rests = broadcast(rest, {count, rest.size()});
  const Proxy candidates = c.concat({inside, rests}, 1);
  Results results = first_sorted(c, pick_in_rows(c, rows, candidates), k, descending);
  results[1] = pick_in_rows(c, candidates, results[1]);
  return results;
}

// The declared shape says how many elements of each line are kept.
Results sorted_lines(Call& c, int64_t dim, bool descending) {
  const Proxy x = scalar_as_vector(c, c.tensor(0));
  const int axis = x.axis(dim);
  const Proxy rows = c.as_rows(x, {axis});
  const int64_t k = x.size() == 0 ? 0 : element_count(c.shape()) / rows.shape[0];
  if (k < 1 || k > rows.shape[1]) {
    refuse("it keeps {} of {} elements", k, rows.shape[1]);
  }
  Results results;
  if (k == 1 && descending) {
    results = reduce_with_places(c, Combine::maximum, rows, {1});
  } else if (k * topk_pruning_ratio <= rows.shape[1]) {
    results = first_of_best_blocks(c, rows, k, descending);
  } else {
    results = first_sorted(c, rows, k, descending);
  }
  const Shape shape = with_extent(movedim(x, axis, -1).shape, x.rank() - 1, k);
  for (Proxy& result : results) {
    result = movedim(c.reshape(result, shape), -1, axis);
  }
  return results;
}

}  // namespace

Lowerings sort_lowerings() {
  return {
      {"sort.default", [](Call& c) { return sorted_lines(c, c.integer(1), c.flag(2)); }},
      {"sort.stable", [](Call& c) { return sorted_lines(c, c.integer(2), c.flag(3)); }},
      {"topk", [](Call& c) { return sorted_lines(c, c.integer(2), c.flag(3)); }},
  };
}

}  // namespace lockstep::aten
