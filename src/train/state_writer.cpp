#include "lockstep/train/state_writer.hpp"

#include <algorithm>

namespace lockstep {

StateWriter::StateWriter(Device& device, const TrainingPlan& plan) : device_(device), plan_(plan) {
  const ModelSpec& spec = plan.model.spec();
  for (const std::string& name : plan.model.traits().written) {
    auto found = std::ranges::find(spec.parameters, name, &TensorSpec::name);
    const bool is_trained = found != spec.parameters.end();
    found = is_trained ? found : std::ranges::find(spec.buffers, name, &TensorSpec::name);
    tensors_.push_back({{found->shape},
                        is_trained ? Region::parameters : Region::buffers,
                        found->offset * byte_size(DType::f32)});
  }
  if (!tensors_.empty()) {
    program(plan.batches.span(0, 0).samples);  // so that one which cannot fit is refused now
  }
}

Program& StateWriter::program(int64_t rows) {
  std::unique_ptr<Program>& compiled = programs_[rows];
  if (compiled == nullptr) {
    compiled = device_.compile(plan_.model.graph({rows}, Mode::write));
  }
  return *compiled;
}

void StateWriter::write(int64_t step) {
  if (tensors_.empty()) {
    return;
  }
  const GrainSpan span = plan_.batches.span(step, 0);
  const Grain grain = plan_.model.traits().writes_read_data ? plan_.data->read(span) : Grain{span};
  device_.assign({&program(span.samples), &grain}, tensors_);
}

}  // namespace lockstep
