#include "lockstep/checkpoint/state.hpp"

#include <algorithm>
#include <cmath>

#include "checkpoint/state_dict.hpp"

namespace lockstep {
namespace {

constexpr int64_t float_bytes = sizeof(float);

// A tensor of a state, as a file names it.
struct StateTensor {
  std::string name;
  StateArray array;
  TensorSpec place;
};

std::vector<StateTensor> state_tensors(const ModelSpec& spec, const std::vector<SlotSpec>& slots,
                                       bool has_average) {
  std::vector<StateTensor> tensors;
  for (const TensorSpec& tensor : spec.parameters) {
    tensors.push_back({model_prefix + tensor.name, StateArray::parameters, tensor});
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      tensors.push_back(
          {"optimizer/" + tensor.name + "." + slots[slot].name, slot_array(slot), tensor});
    }
  }
  for (const TensorSpec& tensor : spec.buffers) {
    tensors.push_back({model_prefix + tensor.name, StateArray::buffers, tensor});
  }
  for (const TensorSpec& tensor :
       has_average ? spec.averaged_tensors() : std::vector<TensorSpec>()) {
    tensors.push_back({average_prefix + tensor.name, StateArray::average, tensor});
  }
  return tensors;
}

// One of a state's arrays, put together from named tensors.
class ArraySource {
 public:
  ArraySource(const std::vector<StateTensor>& wanted, StateArray array, float initial,
              const std::vector<LazyTensor>& tensors)
      : initial_(initial) {
    std::map<std::string, const LazyTensor*> by_name;
    for (const LazyTensor& tensor : tensors) {
      by_name[tensor.name] = &tensor;
    }
    for (const auto& [name, its_array, place] : wanted) {
      const LazyTensor* found = by_name[name];
      if (found == nullptr && array == StateArray::average) {
        found = by_name[model_prefix + place.name];
      }
      if (its_array == array && found != nullptr && found->shape == place.shape &&
          found->dtype == DType::f32) {
        places_.emplace_back(Range{place.offset, place.size()}, found);
      }
    }
  }

  void read(int64_t first, std::span<float> values) const {
    std::ranges::fill(values, initial_);
    for (const auto& [place, tensor] : places_) {
      if (const Range both = overlap(place, {first, std::ssize(values)}); both.count > 0) {
        tensor->read((both.first - place.first) * float_bytes,
                     std::as_writable_bytes(values.subspan(both.first - first, both.count)));
      }
    }
  }

 private:
  float initial_;
  std::vector<std::pair<Range, const LazyTensor*>> places_;
};

}  // namespace

bool is_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

bool is_finite(const ModelState& state) {
  return is_finite(state.parameters) && is_finite(state.buffers);
}

std::vector<LazyTensor> name_tensors(const ModelSpec& spec, const std::vector<SlotSpec>& slots,
                                     bool has_average, int64_t step, const StateReader& read) {
  std::vector<LazyTensor> tensors;
  for (const StateTensor& tensor : state_tensors(spec, slots, has_average)) {
    const auto read_floats = [read, array = tensor.array, offset = tensor.place.offset](
                                 int64_t first, std::span<std::byte> out) {
      read(array, offset + first / float_bytes,
           {reinterpret_cast<float*>(out.data()), out.size() / float_bytes});
    };
    tensors.push_back({tensor.name, DType::f32, tensor.place.shape, read_floats});
  }
  const auto read_step = [step](int64_t /*first*/, std::span<std::byte> out) {
    std::ranges::copy(std::as_bytes(std::span(&step, 1)), out.begin());
  };
  for (const std::string& name : spec.step_counters) {
    tensors.push_back({model_prefix + name, DType::i64, {}, read_step});
  }
  return tensors;
}

std::vector<LazyTensor> name_weights(const ModelSpec& spec, const ModelState& state) {
  const auto read = [&state](StateArray array, int64_t first, std::span<float> values) {
    std::ranges::copy(values_of(state, array).subspan(first, values.size()), values.begin());
  };
  return name_tensors(spec, {}, false, 0, read);
}

void check_fits(const Model& model, const Checkpoint& checkpoint) {
  StateDict tensors;
  for (const LazyTensor& tensor : model_tensors(checkpoint)) {
    tensors[tensor.name] = {tensor.name, tensor.dtype, tensor.shape};
  }
  Mismatches mismatches;
  match_state_dict(model.spec(), std::move(tensors), {}, mismatches);
  refuse_mismatches(checkpoint.path, mismatches, mismatch_advice(model));
}

void load_state(World& world, Device& device, const ModelSpec& spec,
                const std::vector<SlotSpec>& slots, const std::vector<LazyTensor>& tensors) {
  constexpr int64_t piece_floats = 1 << 20;
  const StateLayout& layout = device.layout();
  const std::vector<StateTensor> wanted = state_tensors(spec, slots, layout.has_average());
  std::vector<float> piece;
  for (const StateArray array : state_arrays) {
    float initial = 0;
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      initial = array == slot_array(slot) ? slots[slot].initial : initial;
    }
    const ArraySource source(wanted, array, initial, tensors);
    for (int64_t first = 0; first < layout.floats(array); first += piece_floats) {
      piece.resize(std::min(piece_floats, layout.floats(array) - first));
      if (world.is_root()) {
        source.read(first, piece);
      }
      world.broadcast(std::as_writable_bytes(std::span(piece)));
      device.write(array, first, piece);
    }
  }
}

void use_average(Checkpoint& checkpoint) {
  std::map<std::string, LazyTensor::Reader> averages;
  for (const LazyTensor& tensor : checkpoint.state) {
    if (tensor.name.starts_with(average_prefix)) {
      averages[model_prefix + tensor.name.substr(average_prefix.size())] = tensor.read;
    }
  }
  for (LazyTensor& tensor : checkpoint.state) {
    if (const auto found = averages.find(tensor.name); found != averages.end()) {
      tensor.read = found->second;
    }
  }
}

std::vector<LazyTensor> model_tensors(const Checkpoint& checkpoint) {
  std::vector<LazyTensor> tensors;
  for (const LazyTensor& tensor : checkpoint.state) {
    if (tensor.name.starts_with(model_prefix)) {
      tensors.push_back(tensor);
      tensors.back().name.erase(0, model_prefix.size());
    }
  }
  return tensors;
}

}  // namespace lockstep
