#include "lockstep/train/batch_loss.hpp"

#include <algorithm>

namespace lockstep {

BatchLoss::BatchLoss(const RankContext& context, const Model& model, const Dataset& data,
                     const Batches& batches, bool trains)
    : context_(context),
      model_(model),
      batches_(batches),
      summing_mode_(trains ? Mode::batch_train : Mode::batch_evaluate),
      runner_(context, model, trains ? Mode::embed_for_training : Mode::embed_for_evaluation, data,
              batches) {
  program(trains ? Mode::batch_gradient : summing_mode_, batches.samples_in(0));
}

Program& BatchLoss::program(Mode mode, int64_t rows) {
  std::unique_ptr<Program>& compiled = programs_[{mode, rows}];
  if (compiled == nullptr) {
    compiled = context_.device.compile(model_.graph({rows}, mode));
  }
  return *compiled;
}

void BatchLoss::run(Mode mode, std::vector<Tensor>* outputs) {
  const GrainJob job = {&program(mode, batch_.span.samples), &batch_, outputs};
  context_.device.run({&job, 1});
}

void BatchLoss::gather(int64_t step) {
  const bool trains = summing_mode_ == Mode::batch_train;
  if (step != prefetched_step_) {
    runner_.read_ahead(
        own_spans(context_.world, batches_, step, trains ? INT64_MAX : batches_.total_steps()));
  }
  prefetched_step_ = step + 1;
  GrainOutputs own;
  runner_.run(own_grains(context_.world, batches_, step).count, &own);

  batch_ = {batches_.span(step, 0)};
  batch_.span.samples = batches_.samples_in(step);
  for (const Field& output : model_.traits().batch_outputs) {
    batch_.inputs.push_back({output.dtype, batched(batch_.span.samples, output.shape)});
  }
  for (const std::vector<Tensor>& outputs : gather_outputs(context_.world, own)) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      std::vector<std::byte>& bytes = batch_.inputs[i].bytes;
      bytes.insert(bytes.end(), outputs[i].bytes.begin(), outputs[i].bytes.end());
    }
  }
}

void BatchLoss::differentiate() {
  run(Mode::batch_gradient, &gradients_);
}

void BatchLoss::add_to_sums() {
  if (context_.world.is_root()) {
    run(summing_mode_, nullptr);
  }
}

void BatchLoss::give_gradients(Grain& grain) const {
  auto rows = grain.inputs.end() - std::ssize(gradients_);
  for (const Tensor& gradient : gradients_) {
    const int64_t row_bytes = std::ssize(gradient.bytes) / batch_.span.samples;
    std::copy_n(gradient.bytes.begin() + grain.span.position * row_bytes,
                grain.span.samples * row_bytes, rows++->bytes.begin());
  }
}

}  // namespace lockstep
