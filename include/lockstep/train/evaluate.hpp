#pragma once

#include <functional>
#include <optional>

#include "lockstep/report/events.hpp"
#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/train/batch_counter.hpp"
#include "lockstep/train/batch_loss.hpp"
#include "lockstep/train/scorer.hpp"

namespace lockstep {

// Loss and metrics of the model that the device holds, with each sample counted once. The data is
// one batch, except for a loss of the whole batch, which gets batches of the recipe's size.
class Evaluator {
 public:
  // Refuses measures that the task cannot have.
  Evaluator(const RankContext& context, const Model& model, const Dataset& data,
            Measures measures = {});

  using Interrupted = std::function<bool()>;

  // Collective. If `interrupted` turns true on any rank, every rank gets nullopt.
  std::optional<Evaluation> run(const Interrupted& interrupted = {});

 private:
  // Both return whether this rank has done all its part.
  bool run_grains(const Interrupted& interrupted, std::optional<Scorer>& scorer);
  bool run_batches(const Interrupted& interrupted);
  bool holds_on_any_rank(bool holds);

  RankContext context_;
  const Model& model_;
  Measures measures_;
  Scoring scoring_;
  Batches pass_;
  BatchCounter counter_;
  std::optional<GrainRunner> runner_;  // one of these two
  std::optional<BatchLoss> batch_loss_;
};

// The numbers that an Evaluator gives for the model without any Measures.
std::vector<std::string> metric_names(const Model& model);

}  // namespace lockstep
