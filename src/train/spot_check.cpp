#include "lockstep/train/spot_check.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "lockstep/core/numerics.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

// Equal for two ranks if they owe each other equal bits from this program.
uint64_t kind_of(const Device& device, const Program& program) {
  uint64_t kind = random_key(numerics_version(), device.info().fingerprint);
  for (size_t at = 0; at < program.schedule().instructions.size(); ++at) {
    for (const KernelPlan& plan : program.plans(at)) {
      kind = random_key(kind, plan.plan);
    }
  }
  return kind;
}

std::string slurm_node_name() {
  const char* name = std::getenv("SLURMD_NODENAME");
  return name != nullptr ? name : host_name();
}

}  // namespace

struct SpotChecker::Opinion {
  uint64_t kind;
  uint64_t
      digest;  // of the sum of the copies; 0 if it is not finite, since NaNs differ in their bits
  uint64_t copies;

  bool agrees_with(const Opinion& other) const {
    return kind == other.kind && digest * other.copies == other.digest * copies;
  }
};

SpotChecker::SpotChecker(const RankContext& context, const TrainingPlan& plan, GrainRunner& runner,
                         KnownAnswerTest known_answers)
    : context_(context), plan_(plan), runner_(runner), known_answers_(std::move(known_answers)) {}

void SpotChecker::check(StepConstants constants, int64_t finished_steps) {
  if (finished_steps == clean_step_) {
    return;
  }
  constants.stats = StatsScope::off;
  constants.digests = true;
  Grain grain;
  context_.world.together([&] { grain = runner_.read(plan_.batches.span(constants.step, 0)); });
  // A copy for each team of threads, so that all the cores are tried.
  const int64_t copies = runner_.program(grain.shape()).grains_at_once(runner_.grains_in_flight());
  const Verdict verdict =
      judge(compute(constants, grain, copies), [&] { return compute(constants, grain, 1); });
  uint32_t has_failed = verdict == Verdict::sound ? 0 : 1;
  context_.world.max({&has_failed, 1});
  if (has_failed != 0) {
    name_culprits(verdict, finished_steps);
  }
  clean_step_ = finished_steps;
}

SpotChecker::Opinion SpotChecker::compute(StepConstants constants, const Grain& grain,
                                          int64_t copies) {
  Device& device = context_.device;
  Program& program = runner_.program(grain.shape());
  const auto digest = [&]() -> uint64_t {
    device.begin(constants);
    device.run(std::vector<GrainJob>(copies, {&program, &grain}));
    const StepSums sums = device.finish();
    const auto is_finite = [](float largest) { return std::isfinite(largest); };
    return sums.totals[not_finite_total] == 0 && std::ranges::all_of(sums.largest, is_finite)
               ? sums.digest
               : 0;
  };
  Opinion opinion = {kind_of(device, program), digest(), static_cast<uint64_t>(copies)};
  // An overflow, which is routine under fp16's loss scale, would leave nothing to compare.
  if (opinion.digest == 0) {
    constexpr float lower_scale = 0x1p-12F;
    constants.loss_seed *= lower_scale;
    for (double& quantum : constants.quantum_by_parameter) {
      quantum *= lower_scale;
    }
    opinion.digest = digest();
  }
  return opinion;
}

// Collective.
SpotChecker::Verdict SpotChecker::judge(const Opinion& own,
                                        const std::function<Opinion()>& compute_again) {
  std::vector<Opinion> peers;  // with this rank
  for (const std::string& bytes :
       context_.world.gather({reinterpret_cast<const char*>(&own), sizeof own})) {
    Opinion opinion = {};
    std::memcpy(&opinion, bytes.data(), sizeof opinion);
    if (opinion.kind == own.kind) {
      peers.push_back(opinion);
    }
  }
  if (peers.size() == 1) {
    return compute_again().agrees_with(own) ? Verdict::sound : Verdict::faulty;
  }
  const auto has_majority = [&](const Opinion& opinion) {
    const auto agrees = [&](const Opinion& other) { return other.agrees_with(opinion); };
    return 2 * std::ranges::count_if(peers, agrees) > std::ssize(peers);
  };
  if (has_majority(own)) {
    return Verdict::sound;
  }
  // In a tie, a rank may still contradict itself, or a known result.
  const bool is_wrong = std::ranges::any_of(peers, has_majority) ||
                        !compute_again().agrees_with(own) || (known_answers_ && !known_answers_());
  return is_wrong ? Verdict::faulty : Verdict::undecided;
}

void SpotChecker::name_culprits(Verdict own, int64_t finished_steps) const {
  World& world = context_.world;
  const std::string verdicts = join(world.gather({static_cast<char>(own)}), "");
  const std::vector<std::string> all_nodes = world.gather(slurm_node_name());
  const std::vector<std::string> places = world.gather(fmt::format(
      "rank {} on {} ({})", world.rank(), host_name(), context_.device.info().description));
  const bool is_decided = verdicts.find(static_cast<char>(Verdict::faulty)) != std::string::npos;
  std::vector<std::string> culprits;
  std::vector<std::string> nodes;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (verdicts[rank] == static_cast<char>(is_decided ? Verdict::faulty : Verdict::undecided)) {
      culprits.push_back(places[rank]);
      if (std::ranges::count(nodes, all_nodes[rank]) == 0) {
        nodes.push_back(all_nodes[rank]);
      }
    }
  }
  const std::string finding =
      is_decided ? fmt::format("{} computed a wrong gradient", join(culprits, " and "))
                 : fmt::format(
                       "{} computed different gradients, and no third rank can tell which is "
                       "wrong",
                       join(culprits, " and "));
  throw FaultyHardware(
      fmt::format("the spot check after step {} failed: {}. No update was made, and nothing was "
                  "saved since {}. Run the same command again without {} to resume",
                  finished_steps, finding,
                  clean_step_ < 0 ? "this job began"
                                  : fmt::format("the clean check after step {}", clean_step_),
                  join(nodes, " and ")),
      nodes);
}

}  // namespace lockstep
