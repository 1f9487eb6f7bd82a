#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "lockstep/checkpoint/data_files.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/config/validation.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/archive.hpp"
#include "lockstep/monitor/alerts.hpp"
#include "lockstep/nn/model.hpp"
#include "lockstep/optim/loss_scale.hpp"
#include "lockstep/optim/optimizer.hpp"
#include "lockstep/optim/parameter_state.hpp"

// docs/checkpoints.md describes the file. It holds nothing about the layout.

namespace lockstep {

inline constexpr int64_t checkpoint_format = 4;

// A reason why, from `step` on, the run may differ from an uninterrupted run of its recipe.
struct Departure {
  int64_t step = 0;
  std::string text;
};

// How the text of a Departure begins if the user asked for it.
inline const std::string accepted_change = "accepted a change of ";

// A checkpoint's metadata. Member names are keys in the file (record_text.cpp), so they must stay.
struct RunRecord {
  int64_t step = 0;
  int64_t total_steps = 0;
  Recipe recipe;
  SampleShapes shapes;
  Schema schema;
  int64_t data_samples = 0;
  std::string data_fingerprint;
  FilesDigest data_files;  // empty in formats 1 and 2
  std::string machine_fingerprint;
  std::map<std::string, std::string> kernel_plans;  // by problem, on that machine; see KernelPlan
  std::vector<Departure> departures;
  std::string validation_data;         // for a resume that names no data
  std::string validation_fingerprint;  // of the data that `best_loss` was measured on
  FilesDigest validation_files;
  std::map<std::string, std::string> relative_paths;  // of the inputs, from the run folder
  int64_t keep = -1;        // newest checkpoints; 0 for all, and -1 in formats 1 and 2
  int64_t kept_up_to = -1;  // checkpoints up to this step are outside that count
  int64_t validated_step = -1;
  int64_t best_step = -1;
  double best_loss = 0;
  LossScale loss_scale;
  std::vector<ParameterState> parameters;
  Assets assets;
  AlertMemory alerts;
  ValidationRules validation;
  double best_value = 0;  // of the metric that the rules name
  // The best of the validations at whole intervals. A run's last one may lie between two, and must
  // not move the early stop of a run that is then made longer.
  int64_t improved_step = -1;
  double improved_value = 0;

  // Whether this step's validation was the last that --patience allows.
  bool stops_early() const;
  bool is_finished() const { return step >= total_steps || stops_early(); }
};

struct History {
  struct Step {
    double loss;
    double lr;
    double gradient_norm;
  };
  struct Validation {
    double step;
    double loss;
    double accuracy;  // NaN for a model that does not classify
    double samples;
  };
  struct Point {
    double step;
    double value;
  };
  std::vector<Step> steps;  // every step since the start of the run
  std::vector<Validation> validations;
  std::map<std::string, std::vector<Point>> metrics;  // the validations' further ones, by name
};

struct Checkpoint {
  std::string path;
  int64_t format = checkpoint_format;
  RunRecord record;
  std::string recipe_text;  // as its release wrote it
  History history;
  std::string state_hash;
  // "model/NAME", "optimizer/NAME.SLOT" and "average/NAME". They stay in the file until read.
  std::vector<LazyTensor> state;
};

// Thrown for a valid file from a later release, which a resume must not skip as if it were damaged.
class NewerFormat : public Error {
 public:
  using Error::Error;
};

Checkpoint read_checkpoint(const std::string& path);

inline const std::string model_prefix = "model/";
inline const std::string average_prefix = "average/";

// Hashes the step and every tensor's name, shape and bits.
std::string state_hash(int64_t step, std::vector<LazyTensor> tensors);

std::vector<LazyTensor> asset_tensors(const Assets& assets);

// Returns the state's hash. The tensors and assets that `links` names are left to their file.
std::string write_checkpoint(const std::string& path, const RunRecord& record,
                             const History& history, const std::vector<LazyTensor>& state,
                             const WriteProgress& progress = {}, const Links& links = {});

// A record is stored as two texts: its recipe in the form of recipe.ini, and the rest as JSON.
// Neither holds the assets. `origin` names the file in messages.
std::string recipe_text(const Recipe& recipe);
std::string record_json(const RunRecord& record);
RunRecord parse_record(const std::string& json, const std::string& recipe,
                       const std::string& origin);

// Broadcasts rank 0's record.
void broadcast_record(World& world, RunRecord& record);

}  // namespace lockstep
