#include <cmath>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/core/elementary.hpp"
#include "lockstep/core/format.hpp"

namespace lockstep {
namespace {

ValueId looked_up(OpCaseBuilder& builder, const Shape& shape, int64_t table_rows) {
  std::vector<float> table(table_rows * Lookup::entries);
  for (size_t i = 0; i < table.size(); ++i) {
    table[i] = static_cast<float>(elementary::sin(static_cast<double>(i)));
  }
  const ValueId bytes = builder.integers(shape, DType::u8, 0, Lookup::entries);
  return builder.apply(Lookup{}, {bytes, builder.literal({table_rows, Lookup::entries}, table)});
}

void add_lookups(Cases& cases) {
  for (const Shape& shape : {Shape{4, 3, 5, 2}, {3, 3, 3, 5}}) {
    for (const int64_t rows : {1, 3}) {
      const std::string name = fmt::format("lookup of {} in {}x256", shape_text(shape), rows);
      OpCaseBuilder alone(name);
      const ValueId values = looked_up(alone, shape, rows);
      cases.push_back(
          alone.finish(alone.checked(Elementwise{Add{}}, {values, alone.input(shape)})));

      OpCaseBuilder conv(name + ", for a convolution");
      const ValueId x = looked_up(conv, shape, rows);
      cases.push_back(conv.finish(conv.checked(Conv{}, {x, conv.parameter({4, 3, 1, 1})})));
    }
  }
}

ValueId batch_normed(OpCaseBuilder& builder, ValueId x) {
  const int64_t channels = builder.shape(x)[1];
  return builder.apply(BatchNorm{},
                       {x, builder.parameter({channels}), builder.parameter({channels})});
}

// 72 channels fill one of a GPU's tiles and begin a second, and 140 rows make two chunks.
void add_resnet_patterns(Cases& cases) {
  OpCaseBuilder blocks("batch_norm, relu and residuals, in packs of channels");
  const Shape shape = {2, 72, 7, 10};
  const auto block = [&](ValueId x, ValueId residual) {
    const ValueId sum = blocks.map(Add{}, batch_normed(blocks, x), residual);
    return blocks.checked(Elementwise{Relu{}}, {sum});
  };
  const ValueId x = blocks.input(shape);
  const ValueId first = block(x, blocks.input(shape));
  cases.push_back(blocks.finish(block(first, first)));

  for (const Shape& maps : {Shape{2, 16, 9, 8}, {2, 5, 6, 7}}) {
    OpCaseBuilder stem("batch_norm, relu and a 3x3 max_pool of " + shape_text(maps));
    ValueId y = stem.map(Relu{}, batch_normed(stem, stem.input(maps)));
    y = stem.apply(MaxPool{{{3, 2, 1}, {3, 2, 1}}}, {y});
    cases.push_back(stem.finish(stem.checked(Elementwise{Scale{2}}, {y})));
  }
}

}  // namespace

void add_image_cases(Cases& cases) {
  add_lookups(cases);
  add_resnet_patterns(cases);
}

}  // namespace lockstep
