#include "lockstep/backend/device.hpp"

namespace lockstep {
namespace {

// Calls copy(offset among the held floats, values) for those of the values that the rank holds.
template <class Float, class Copy>
void for_held_values(const StateLayout& layout, StateArray array, int64_t first,
                     std::span<Float> values, const Copy& copy) {
  int64_t offset = 0;
  for (const Range held : layout.held(array)) {
    if (const Range both = overlap(held, {first, std::ssize(values)}); both.count > 0) {
      copy(offset + both.first - held.first, values.subspan(both.first - first, both.count));
    }
    offset += held.count;
  }
}

}  // namespace

void Device::allocate(const ModelSpec& spec, const StateLayout& layout, ProgramOptions options) {
  layout_ = layout;
  make_room(spec, options);
}

void Device::read(StateArray array, int64_t first, std::span<float> values) {
  for_held_values(layout_, array, first, values,
                  [&](int64_t offset, std::span<float> held) { copy_out(array, offset, held); });
}

void Device::write(StateArray array, int64_t first, std::span<const float> values) {
  for_held_values(layout_, array, first, values, [&](int64_t offset, std::span<const float> held) {
    copy_in(array, offset, held);
  });
}

void Device::load(const ModelSpec& spec, const ModelState& state, ProgramOptions options) {
  allocate(spec, {spec, {state.slots.size(), !state.average.empty()}}, options);
  replace(state);
}

void Device::store(ModelState& state) {
  const auto fill = [&](StateArray array, std::vector<float>& values) {
    values.resize(layout_.floats(array));
    read(array, 0, values);
  };
  fill(StateArray::parameters, state.parameters);
  fill(StateArray::buffers, state.buffers);
  fill(StateArray::average, state.average);
  state.slots.resize(layout_.slots());
  for (size_t slot = 0; slot < state.slots.size(); ++slot) {
    fill(slot_array(slot), state.slots[slot]);
  }
}

void Device::replace(const ModelState& state) {
  for (const StateArray array : state_arrays) {
    write(array, 0, values_of(state, array));
  }
}

}  // namespace lockstep
