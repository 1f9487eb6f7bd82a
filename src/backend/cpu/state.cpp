#include "backend/cpu/state.hpp"

#include <algorithm>
#include <limits>

#include "backend/cpu/accumulator.hpp"
#include "backend/cpu/simd.hpp"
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

ResidentState::ResidentState(const ModelSpec& spec, const StateLayout& layout, World& world,
                             Workers& workers)
    : spec_(spec),
      layout_(layout),
      world_(world),
      workers_(workers),
      chunks_(parameter_chunks(spec)),
      moments_(layout.held_moments(spec)) {
  for (const StateArray array : state_arrays) {
    arrays_[static_cast<int>(array)] = AlignedArray<float>(layout.held_floats(array));
  }
}

std::byte* ResidentState::start_of(Region region) const {
  const StateArray array = region == Region::parameters ? StateArray::parameters
                           : region == Region::buffers  ? StateArray::buffers
                                                        : StateArray::second_slot;
  return reinterpret_cast<std::byte*>(data(array));
}

void ResidentState::for_each_own_chunk(
    const std::function<void(const OwnChunk&, int64_t index)>& body) const {
  const Range own = layout_.own_chunks(chunks_);
  workers_.for_each(own.count, [&](int64_t item, int /*worker*/) {
    const auto [range, parameter] = chunks_[own.first + item];
    body({{range.first - layout_.own().first, range.count}, parameter, range.first},
         own.first + item);
  });
}

// A tensor's chunks are added first to last, whichever ranks and workers summed them.
std::vector<ResidentState::TwoSums> ResidentState::sum_by_parameter(
    const std::function<TwoSums(const OwnChunk&)>& sums) const {
  std::vector<TwoSums> by_chunk(chunks_.size());
  for_each_own_chunk([&](const OwnChunk& chunk, int64_t index) { by_chunk[index] = sums(chunk); });
  if (layout_.is_sharded()) {
    merge_across_ranks(world_, by_chunk);
  }
  std::vector<TwoSums> by_parameter(spec_.parameters.size());
  for (size_t index = 0; index < chunks_.size(); ++index) {
    by_parameter[chunks_[index].parameter][0] += by_chunk[index][0];
    by_parameter[chunks_[index].parameter][1] += by_chunk[index][1];
  }
  return by_parameter;
}

// By parameter.
std::vector<float> ResidentState::trust_ratios(const Update& update, const float* gradient) const {
  std::vector<float> ratios(spec_.parameters.size(), 1);
  if (std::ranges::none_of(update.runs, is_layerwise)) {
    return ratios;
  }
  const float* weights = own_parameters();
  const float* first = data(StateArray::first_slot);
  const float* second = data(StateArray::second_slot);
  // The squares of the weights, and of what the rule measures.
  const std::vector<TwoSums> squares = sum_by_parameter([&](const OwnChunk& chunk) {
    const Range range = chunk.range;
    TwoSums sums = {};
    visit_rule(update, chunk.element, [&]<class Rule>(Rule rule) {
      if constexpr (Layerwise<Rule>) {
        std::vector<float> measured(range.count);
        vectorised([&] {
          for (int64_t i = range.first; i < range.end(); ++i) {
            measured[i - range.first] =
                rule.measure(weights[i], gradient[i] * update.gradient_scale, update.weight_decay,
                             first[i], Rule::slots > 1 ? second[i] : 0);
          }
        });
        sums = {lockstep::sum_of_squares({weights + range.first, measured.size()}),
                lockstep::sum_of_squares(measured)};
      }
    });
    return sums;
  });
  for (size_t i = 0; i < ratios.size(); ++i) {
    const TensorSpec& tensor = spec_.parameters[i];
    visit_rule(update, tensor.offset, [&]<class Rule>(Rule rule) {
      if constexpr (Layerwise<Rule>) {
        ratios[i] =
            trust_ratio(rule, squares[i][0], squares[i][1], tensor.decays, update.weight_decay);
      }
    });
  }
  return ratios;
}

void ResidentState::update(const Update& update, const float* gradient, const uint64_t* totals) {
  const std::vector<float> trust = trust_ratios(update, gradient);
  const float share = update.average_share;
  float* weights = own_parameters();
  float* buffers = data(StateArray::buffers);
  float* averages = data(StateArray::average);
  for_each_own_chunk([&](const OwnChunk& chunk, int64_t /*index*/) {
    const float decay = spec_.parameters[chunk.parameter].decays ? update.weight_decay : 0;
    visit_rule(update, chunk.element, [&](auto rule) {
      vectorised([&] {
        update_weights(rule, update.gradient_scale, decay, trust[chunk.parameter], gradient,
                       weights, data(StateArray::first_slot), data(StateArray::second_slot),
                       chunk.range);
      });
    });
    if (share > 0) {
      vectorised([&] { move_average(weights, averages, share, chunk.range); });
    }
  });
  if (!update.ends_step) {
    return;
  }
  for (const RunningMoments& moments : moments_) {
    for (int64_t channel = 0; channel < moments.channels; ++channel) {
      move_running_moments(moments, channel, totals, buffers);
      if (share > 0) {
        visit_averaged_moments(
            moments, channel, buffers, averages,
            [=](float value, float& average) { average = moved_average(average, value, share); });
      }
    }
  }
  gather_weights();
}

void ResidentState::swap_average() {
  float* averages = data(StateArray::average);
  std::swap_ranges(own_parameters(), own_parameters() + layout_.own().count, averages);
  for (const RunningMoments& moments : moments_) {
    for (int64_t channel = 0; channel < moments.channels; ++channel) {
      visit_averaged_moments(moments, channel, data(StateArray::buffers), averages,
                             [](float& value, float& average) { std::swap(value, average); });
    }
  }
  gather_weights();
}

void ResidentState::gather_weights() {
  if (!layout_.is_sharded()) {
    return;
  }
  const std::span<float> weights = arrays_[static_cast<int>(StateArray::parameters)].span();
  for (const auto [range, owner] :
       layout_.parts(StateArray::parameters, {0, std::ssize(weights)})) {
    world_.broadcast(std::as_writable_bytes(weights.subspan(range.first, range.count)), owner);
  }
}

std::vector<ParameterStatistics> ResidentState::changes_from(const float* before) const {
  const auto measure = [&](const OwnChunk& chunk) -> TwoSums {
    const std::span old(before + chunk.range.first, chunk.range.count);
    return {lockstep::sum_of_squares(old),
            squared_distance({own_parameters() + chunk.range.first, old.size()}, old)};
  };
  std::vector<ParameterStatistics> statistics;
  for (const auto [squares, change] : sum_by_parameter(measure)) {
    statistics.push_back({squares, change});
  }
  return statistics;
}

}  // namespace lockstep::cpu
