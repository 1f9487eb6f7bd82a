#pragma once

#include <map>
#include <memory>
#include <utility>

#include "lockstep/runtime/grain_runner.hpp"

namespace lockstep {

// A loss of the whole batch, such as a contrastive one. The grains first run forward, and every
// rank gathers their outputs and differentiates the loss. Each grain then runs again, backward too,
// from its rows of that gradient. The calls go between the device's begin() and finish().
class BatchLoss {
 public:
  // `batches` must outlive it. Refuses a batch that the loss cannot take, or that cannot fit.
  BatchLoss(const RankContext& context, const Model& model, const Dataset& data,
            const Batches& batches, bool trains);

  // Collective, and it adds to no gradient.
  void gather(int64_t step);
  // Of the gathered batch.
  void differentiate();
  // Rank 0 adds the gathered batch's loss and metrics to the sums, and in training the gradients of
  // the loss's own parameters.
  void add_to_sums();

  // Gives a grain of Mode::train its rows of differentiate()'s result.
  void give_gradients(Grain& grain) const;

  double take_data_wait() { return runner_.take_data_wait(); }

 private:
  Program& program(Mode mode, int64_t rows);
  void run(Mode mode, std::vector<Tensor>* outputs);

  RankContext context_;
  const Model& model_;
  const Batches& batches_;
  Mode summing_mode_;
  GrainRunner runner_;
  std::map<std::pair<Mode, int64_t>, std::unique_ptr<Program>> programs_;  // by mode and rows
  int64_t prefetched_step_ = -1;
  Grain batch_;
  std::vector<Tensor> gradients_;
};

}  // namespace lockstep
