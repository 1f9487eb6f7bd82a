#include "support/random_graphs.hpp"

#include <utility>

#include "lockstep/core/random.hpp"

namespace lockstep::test {

OpCase random_view_chain(int seed) {
  RandomSequence random(random_key(seed, "view chain"));
  OpCaseBuilder b("view chain " + std::to_string(seed));
  const auto extent = [&] { return 1 + random.below(8); };
  const ValueId input = b.input({extent(), extent(), extent(), 4 * (1 + random.below(2))});
  ValueId x = seed % 3 == 0 ? b.parameter(b.shape(input)) : input;
  for (int link = 0; link < 7; ++link) {
    const Shape shape = b.shape(x);
    const int axis = static_cast<int>(random.below(4));
    const int64_t step = 1 + random.below(2);
    const int64_t first = random.below(shape[axis]);
    std::vector<int> axes = {0, 1, 2, 3};
    std::swap(axes[axis], axes[random.below(4)]);
    switch (random.below(9)) {
      case 0:
        x = b.transpose(x, axes);
        break;
      case 1:
        x = b.slice(x, axis, first, ceil_div(shape[axis] - first, step), step);
        break;
      case 2:
        x = b.slice(x, axis, first, first / step + 1, -step);
        break;
      case 3:
        x = b.reshape(x, {shape[0], shape[2], shape[1], shape[3]});
        break;
      case 4:
        x = b.apply(MaxPool{}, {x});  // of one pixel: it only makes the maps channels-last
        break;
      case 5:
        x = b.multiply(x, b.slice(x, axis, first, 1));
        break;
      case 6:
        x = b.concat({b.slice(x, axis, first, 1), x}, axis);
        break;
      case 7:
        x = b.pad(x, axis, first % 3, step);
        break;
      default:
        x = b.add(x, b.mean(x, axis, axis + 1));
    }
  }
  return b.finish(b.checked(Elementwise{Tanh{}}, {x}));
}

}  // namespace lockstep::test
