#include "backend/cpu/state.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "backend/cpu/accumulator.hpp"
#include "backend/cpu/simd.hpp"
#include "lockstep/backend/statistics.hpp"
#include "lockstep/backend/sums.hpp"

namespace lockstep::cpu {
namespace {

// A value that only decays would end among the subnormal numbers, and stay there by rounding. Many
// processors are slow on those.
float normal_or_zero(float value) {
  return std::fabs(value) < std::numeric_limits<float>::min() ? 0.0F : value;
}

template <class Rule>
void update_weights(Rule rule, float scale, float decay, float trust,
                    const float* __restrict gradient, float* __restrict weights,
                    float* __restrict first, float* __restrict second, Range range) {
  for (int64_t i = range.first; i < range.first + range.count; ++i) {
    float weight = weights[i];
    float slots[2] = {Rule::slots > 0 ? first[i] : 0, Rule::slots > 1 ? second[i] : 0};
    if constexpr (Layerwise<Rule>) {
      rule(weight, gradient[i] * scale, decay, slots[0], slots[1], trust);
    } else {
      rule(weight, gradient[i] * scale, decay, slots[0], slots[1]);
    }
    weights[i] = normal_or_zero(weight);
    if constexpr (Rule::slots > 0) {
      first[i] = normal_or_zero(slots[0]);
    }
    if constexpr (Rule::slots > 1) {
      second[i] = normal_or_zero(slots[1]);
    }
  }
}

void move_average(const float* __restrict weights, float* __restrict average, float share,
                  Range range) {
  for (int64_t i = range.first; i < range.first + range.count; ++i) {
    average[i] = normal_or_zero(moved_average(average[i], weights[i], share));
  }
}

// Calls `visit` with the rule for this element of the parameters, if the update has one.
template <class Visit>
void visit_rule(const Update& update, int64_t element, const Visit& visit) {
  const auto run = std::ranges::find_if(
      update.runs, [&](const ParamGroup& group) { return element < group.end; });
  if (run != update.runs.end() && run->first <= element) {
    std::visit(visit, run->rule);
  }
}

}  // namespace

ResidentState::ResidentState(const ModelSpec& spec, const ModelState& state, Workers& workers)
    : spec_(spec),
      workers_(workers),
      parameters_(std::ssize(state.parameters)),
      buffers_(std::ssize(state.buffers)),
      slot_count_(state.slots.size()),
      average_(std::ssize(state.average)) {
  for (size_t slot = 0; slot < slot_count_; ++slot) {
    slots_[slot] = AlignedArray<float>(std::ssize(state.slots[slot]));
  }
  for (size_t i = 0; i < spec.parameters.size(); ++i) {
    const TensorSpec& tensor = spec.parameters[i];
    for (int64_t done = 0; done < tensor.size(); done += Accumulator::chunk_floats) {
      const int64_t count = std::min(Accumulator::chunk_floats, tensor.size() - done);
      chunks_.push_back({{tensor.offset + done, count}, i});
    }
  }
  replace(state);
}

std::byte* ResidentState::start_of(Region region) const {
  const AlignedArray<float>& flat = region == Region::parameters ? parameters_
                                    : region == Region::buffers  ? buffers_
                                                                 : slots_[1];
  return reinterpret_cast<std::byte*>(flat.data());
}

void ResidentState::store(ModelState& state) const {
  const auto copy = [](const AlignedArray<float>& from, std::vector<float>& to) {
    to.assign(from.data(), from.data() + from.size());
  };
  copy(parameters_, state.parameters);
  copy(buffers_, state.buffers);
  copy(average_, state.average);
  state.slots.resize(slot_count_);
  for (size_t slot = 0; slot < slot_count_; ++slot) {
    copy(slots_[slot], state.slots[slot]);
  }
}

void ResidentState::replace(const ModelState& state) {
  std::ranges::copy(state.parameters, parameters_.data());
  std::ranges::copy(state.buffers, buffers_.data());
  std::ranges::copy(state.average, average_.data());
  for (size_t slot = 0; slot < slot_count_; ++slot) {
    std::ranges::copy(state.slots[slot], slots_[slot].data());
  }
}

// By parameter. A tensor's chunks are added first to last, whichever workers summed them.
std::vector<float> ResidentState::trust_ratios(const Update& update, const float* gradient) const {
  std::vector<float> ratios(spec_.parameters.size(), 1);
  if (std::ranges::none_of(update.runs, is_layerwise)) {
    return ratios;
  }
  using Squares = std::array<double, 2>;  // of the weights, and of what the rule measures
  std::vector<Squares> by_chunk(chunks_.size());
  workers_.for_each(std::ssize(chunks_), [&](int64_t index, int /*worker*/) {
    const Range range = chunks_[index].range;
    visit_rule(update, range.first, [&]<class Rule>(Rule rule) {
      if constexpr (Layerwise<Rule>) {
        std::vector<float> measured(range.count);
        vectorised([&] {
          for (int64_t i = range.first; i < range.first + range.count; ++i) {
            measured[i - range.first] = rule.measure(
                parameters_.data()[i], gradient[i] * update.gradient_scale, update.weight_decay,
                slots_[0].data()[i], Rule::slots > 1 ? slots_[1].data()[i] : 0);
          }
        });
        by_chunk[index] = {
            lockstep::sum_of_squares({parameters_.data() + range.first, measured.size()}),
            lockstep::sum_of_squares(measured)};
      }
    });
  });
  std::vector<Squares> by_tensor(ratios.size());
  for (size_t index = 0; index < chunks_.size(); ++index) {
    by_tensor[chunks_[index].parameter][0] += by_chunk[index][0];
    by_tensor[chunks_[index].parameter][1] += by_chunk[index][1];
  }
  for (size_t i = 0; i < ratios.size(); ++i) {
    const TensorSpec& tensor = spec_.parameters[i];
    visit_rule(update, tensor.offset, [&]<class Rule>(Rule rule) {
      if constexpr (Layerwise<Rule>) {
        ratios[i] =
            trust_ratio(rule, by_tensor[i][0], by_tensor[i][1], tensor.decays, update.weight_decay);
      }
    });
  }
  return ratios;
}

void ResidentState::update(const Update& update, const float* gradient, const uint64_t* totals) {
  const std::vector<float> trust = trust_ratios(update, gradient);
  const float share = update.average_share;
  workers_.for_each(std::ssize(chunks_), [&](int64_t index, int /*worker*/) {
    const Chunk& chunk = chunks_[index];
    const float decay = spec_.parameters[chunk.parameter].decays ? update.weight_decay : 0;
    visit_rule(update, chunk.range.first, [&](auto rule) {
      vectorised([&] {
        update_weights(rule, update.gradient_scale, decay, trust[chunk.parameter], gradient,
                       parameters_.data(), slots_[0].data(), slots_[1].data(), chunk.range);
      });
    });
    if (share > 0) {
      vectorised([&] { move_average(parameters_.data(), average_.data(), share, chunk.range); });
    }
  });
  if (!update.ends_step) {
    return;
  }
  for (const RunningMoments& moments : spec_.moments) {
    for (int64_t channel = 0; channel < moments.channels; ++channel) {
      move_running_moments(moments, channel, totals, buffers_.data());
      if (share > 0) {
        visit_averaged_moments(
            moments, channel, buffers_.data(), average_.data(),
            [=](float value, float& average) { average = moved_average(average, value, share); });
      }
    }
  }
}

void ResidentState::swap_average() {
  std::swap_ranges(parameters_.data(), parameters_.data() + parameters_.size(), average_.data());
  for (const RunningMoments& moments : spec_.moments) {
    for (int64_t channel = 0; channel < moments.channels; ++channel) {
      visit_averaged_moments(moments, channel, buffers_.data(), average_.data(),
                             [](float& value, float& average) { std::swap(value, average); });
    }
  }
}

}  // namespace lockstep::cpu
