#pragma once

#include <functional>
#include <optional>

#include "lockstep/report/events.hpp"
#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/train/batch_counter.hpp"

namespace lockstep {

// Loss and accuracy of the model that the device holds, with each sample counted once.
class Evaluator {
 public:
  Evaluator(const RankContext& context, const Model& model, const Dataset& data, int64_t grain);

  // Collective. If `interrupted` turns true on any rank, every rank gets nullopt.
  std::optional<Evaluation> run(const std::function<bool()>& interrupted = {});

 private:
  RankContext context_;
  const Model& model_;
  Batches pass_;
  GrainRunner runner_;
  BatchCounter counter_;
};

}  // namespace lockstep
