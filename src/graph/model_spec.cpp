#include "lockstep/graph/model_spec.hpp"

#include <algorithm>
#include <utility>

#include "lockstep/core/error.hpp"

namespace lockstep {
namespace {

const TensorSpec& place(std::vector<TensorSpec>& tensors, int64_t& floats, std::string name,
                        Shape shape) {
  tensors.push_back({std::move(name), std::move(shape), floats});
  floats += round_up(tensors.back().size(), alignment_bytes / sizeof(float));
  return tensors.back();
}

}  // namespace

const TensorSpec& ModelSpec::add_parameter(std::string name, Shape shape) {
  return place(parameters, parameter_floats, std::move(name), std::move(shape));
}

const TensorSpec& ModelSpec::add_buffer(std::string name, Shape shape) {
  return place(buffers, buffer_floats, std::move(name), std::move(shape));
}

int64_t ModelSpec::frozen_count() const {
  int64_t count = 0;
  for (const TensorSpec& buffer : buffers) {
    count += buffer.frozen ? buffer.size() : 0;
  }
  return count;
}

int64_t ModelSpec::parameter_count() const {
  int64_t count = frozen_count();
  for (const TensorSpec& parameter : parameters) {
    count += parameter.size();
  }
  return count;
}

std::vector<TensorSpec> ModelSpec::averaged_tensors() const {
  if (average_floats == 0) {
    return {};
  }
  std::vector<TensorSpec> tensors = parameters;
  for (const RunningMoments& layer : moments) {
    int64_t offset = layer.average_offset;
    for (const int64_t source : {layer.mean_offset, layer.variance_offset}) {
      tensors.push_back(*std::ranges::find(buffers, source, &TensorSpec::offset));
      tensors.back().offset = std::exchange(offset, offset + layer.channels);
    }
  }
  return tensors;
}

std::span<float> tensor_in(ModelState& state, const ModelSpec& spec, const std::string& name) {
  for (const bool is_buffer : {false, true}) {
    for (const TensorSpec& tensor : is_buffer ? spec.buffers : spec.parameters) {
      if (tensor.name == name) {
        return std::span(is_buffer ? state.buffers : state.parameters)
            .subspan(tensor.offset, tensor.size());
      }
    }
  }
  fail("the model has no tensor {}", name);
}

}  // namespace lockstep
