#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lockstep/core/error.hpp"
#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

class FaultyHardware : public SharedError {
 public:
  FaultyHardware(const std::string& message, std::vector<std::string> nodes)
      : SharedError(ExitCode::faulty_hardware, message), nodes_(std::move(nodes)) {}

  // Those that the next job should do without, as Slurm names them.
  const std::vector<std::string>& nodes() const { return nodes_; }

 private:
  std::vector<std::string> nodes_;
};

// Whether this rank computes some results that are known beforehand. Not collective.
using KnownAnswerTest = std::function<bool()>;

// Finds a rank that computes wrongly, which equal weights cannot show. Every rank runs the same
// grain, and they compare the digests of its gradient. That takes no longer than if only two did,
// since the others would wait for them, and it gives the third opinion at once.
class SpotChecker {
 public:
  // `known_answers` may be empty.
  SpotChecker(const RankContext& context, const TrainingPlan& plan, GrainRunner& runner,
              KnownAnswerTest known_answers);

  // Runs the first grain of the constants' step, with the weights after `finished_steps`, unless
  // those have had their check. Collective. It throws FaultyHardware, and changes no state.
  void check(StepConstants constants, int64_t finished_steps);

 private:
  struct Opinion;
  enum class Verdict : char { sound = 's', undecided = 'u', faulty = 'f' };

  Opinion compute(StepConstants constants, const Grain& grain, int64_t copies);
  Verdict judge(const Opinion& own, const std::function<Opinion()>& compute_again);
  [[noreturn]] void name_culprits(Verdict own, int64_t finished_steps) const;

  RankContext context_;
  const TrainingPlan& plan_;
  GrainRunner& runner_;
  KnownAnswerTest known_answers_;
  int64_t clean_step_ = -1;
};

}  // namespace lockstep
