#include "lockstep/train/calibrate.hpp"

#include <algorithm>

#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep {

void calibrate(const RankContext& context, const TrainingPlan& plan,
               const std::vector<std::string>& wanted, ModelState& state) {
  const std::vector<std::string>& names = plan.model.traits().calibrated;
  if (names.empty()) {
    return;
  }
  std::vector<Tensor> values;
  std::unique_ptr<Program> program;
  context.device.begin({.sums_gradients = false});
  context.world.on_root([&] {
    const Grain grain = plan.data->read(plan.batches.span(0, 0));
    program = context.device.compile(plan.model.graph(grain.shape(), Mode::calibrate));
    const GrainJob first = {program.get(), &grain, &values};
    context.device.run({&first, 1});
  });
  context.device.finish();
  context.world.on_root([&] {
    for (size_t i = 0; i < names.size(); ++i) {
      if (std::ranges::count(wanted, names[i]) > 0) {
        std::ranges::copy(values[i].as<float>(),
                          tensor_in(state, plan.model.spec(), names[i]).begin());
      }
    }
    if (!is_finite(state)) {
      refuse(
          "the first grain gives this model first weights that are NaN or infinite; check the "
          "data");
    }
  });
  broadcast_state(context.world, plan.model.spec(), state.slots.size(), state);
  context.device.replace(state);
}

}  // namespace lockstep
