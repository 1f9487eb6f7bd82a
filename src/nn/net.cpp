#include "lockstep/nn/net.hpp"

#include <algorithm>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

DType dtype_of(Precision precision) {
  if (precision == Precision::bf16) {
    return DType::bf16;
  }
  return precision == Precision::fp16 ? DType::f16 : DType::f32;
}

}  // namespace

Net::Net(const Model& of, GrainShape grain_shape, Mode for_mode)
    : Net(std::make_unique<Graph>(), of, std::move(grain_shape), for_mode) {}

Net::Net(std::unique_ptr<Graph> target, const Model& of, GrainShape grain_shape, Mode for_mode)
    : Builder(*target, "input"),
      model(of),
      grain(std::move(grain_shape)),
      mode(for_mode == Mode::score ? Mode::evaluate : for_mode),
      gives_scores(for_mode == Mode::score),
      graph_(std::move(target)) {
  graph.autocast_dtype = mode == Mode::calibrate ? DType::f32 : dtype_of(model.recipe().precision);
}

ValueId Net::add_forward(const Architecture& architecture) {
  const ValueId output = architecture.build(*this);
  if (has_loss() && !counts_targets_) {
    add_recipe_loss(output);
  }
  return output;
}

ValueId Net::samples() {
  return graph.add_input(batched(grain.rows, shapes.input), DType::f32);
}

ValueId Net::images(int64_t min_edge) {
  const Shape& sample = shapes.input;
  if (sample.size() != 3 || std::min(sample[1], sample[2]) < min_edge) {
    refuse(
        "{0} takes images of channels x height x width, at least {1}x{1}, but a sample is {2}; use "
        "--model mlp",
        recipe.name, min_edge, shape_text(sample));
  }
  return samples();
}

ValueId Net::parameter(const std::string& name, const Shape& shape, WeightInit init) {
  const auto matches = [&](const std::string& pattern) { return glob_matches(pattern, name); };
  if (std::ranges::none_of(recipe.freeze, matches)) {
    return tensor(name, shape, std::move(init), Region::parameters);
  }
  const ValueId frozen = buffer(name, shape, std::move(init));
  std::ranges::find(spec.buffers, name, &TensorSpec::name)->frozen = true;
  return frozen;
}

ValueId Net::buffer(const std::string& name, const Shape& shape, WeightInit init) {
  return tensor(name, shape, std::move(init), Region::buffers);
}

ValueId Net::tensor(const std::string& name, const Shape& shape, WeightInit init, Region region) {
  const bool is_parameter = region == Region::parameters;
  const std::vector<TensorSpec>& known = is_parameter ? spec.parameters : spec.buffers;
  const auto found = std::ranges::find(known, name, &TensorSpec::name);
  const TensorSpec& entry = found != known.end() ? *found
                            : is_parameter       ? spec.add_parameter(name, shape)
                                                 : spec.add_buffer(name, shape);
  if (entry.shape != shape) {
    fail("{} is asked for as {} and as {}", name, shape_text(entry.shape), shape_text(shape));
  }
  if (!tensors_.contains(name)) {
    tensors_[name] = graph.add_weights(shape, region, entry.offset);
    initializers_[name] = std::move(init);
  }
  return tensors_[name];
}

void Net::record_stats(const std::string& name, const std::vector<ValueId>& operands,
                       float epsilon) {
  if (training()) {
    stats.push_back(graph.apply(ActivationStats{epsilon}, operands, name));
    traits.monitored_layers.push_back(name);
  }
}

int64_t Net::add_totals(ValueId x, int64_t count) {
  add_node(AddTotal{reported_totals_, count}, {x});
  return reserve_totals(count);
}

}  // namespace lockstep
