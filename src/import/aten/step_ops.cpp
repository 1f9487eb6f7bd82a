// The ops that depend on the step or the whole batch: random numbers, shares and assertions.

#include "import/aten/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

void require_row_for_each_sample(const Call& c) {
  if (c.shape().empty() || c.shape()[0] != c.rows) {
    refuse("its first axis is not the grain's");
  }
}

// (size, stream, per_sample)
Results draw_uniform(Call& c) {
  if (c.flag(2)) {
    require_row_for_each_sample(c);
  }
  return c.apply(Uniform{c.shape(), c.random_key(1), c.flag(2)}, {});
}

// (size, stream, p)
Results draw_dropout_mask(Call& c) {
  require_row_for_each_sample(c);
  return c.apply(DropoutMask{c.shape(), static_cast<float>(c.number(2)), c.random_key(1)}, {});
}

// (x, index). The counting pass has summed x.
Results share_of_batch(Call& c) {
  const Proxy sum = c.apply(BatchValue{static_cast<int>(c.integer(1) % BatchValue::count) + 1}, {});
  const Proxy samples = c.apply(BatchValue{0}, {});
  return c.divide(c.scale(sum, static_cast<double>(c.rows)), samples);
}

Results fraction_of_batch(Call& c) {
  return c.divide(importing::scalar(static_cast<double>(c.rows)), c.apply(BatchValue{0}, {}));
}

// (condition, message)
Results count_failures(Call& c) {
  if (!c.totals.assertions.contains(c.text(1))) {
    refuse("it has other arguments than a condition and a message");
  }
  const Proxy fails = c.cast(c.is_zero(c.reshape(c.tensor(0), {1})), DType::f32);
  if (importing::uniform(fails) != 0.0) {
    c.builder.add_node(AddTotal{c.totals.assertions.at(c.text(1))}, {c.value(fails)});
  }
  return {};
}

}  // namespace

Lowerings step_lowerings() {
  return {{"lockstep.uniform", draw_uniform},
          {"lockstep.dropout_mask", draw_dropout_mask},
          {"lockstep.batch_share", share_of_batch},
          {"lockstep.grain_fraction", fraction_of_batch},
          {"_assert_async.msg", count_failures}};
}

}  // namespace lockstep::aten
