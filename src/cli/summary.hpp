#pragma once

#include <cstdio>
#include <string>

#include "lockstep/session/session.hpp"

// What follows from a recipe and a layout, in words: for `plan` and the start of a run.

namespace lockstep {

// A line with its label in a column of its own.
void print_field(std::FILE* stream, const std::string& label, const std::string& text);

// How a full step is split, as on the busiest rank.
struct Split {
  int64_t grains = 0;
  int64_t grains_per_rank = 0;
  int64_t micro_batch = 0;
  int64_t accumulate = 0;
  int64_t workers = 0;
  int64_t idle_workers = 0;
  int64_t grains_at_once = 0;
};

// A CPU's workers are threads, which can share a grain. A GPU's are streams, which cannot.
Split split_of(const Batches& batches, const Layout& layout, int64_t grains_in_flight,
               bool is_gpu = false);

std::string model_text(const Recipe& recipe, const Model& model);
// What an evaluation of this model counts: "sample" or "token".
std::string target_unit(const RunRecord& record);

// One of the history's validations, with its further metrics.
Evaluation evaluation_of(const History& history, const History::Validation& row);

// `unit` is what the batch counts; see DataInfo.
void print_derived(std::FILE* stream, const Recipe& recipe, const Batches& batches,
                   const LearningRate& lr, const Layout& layout, const Split& split,
                   const std::string& unit);
void print_memory(std::FILE* stream, const MemoryPlan& plan);
void print_hardware(std::FILE* stream, const Hardware& hardware);
// The data, the model, and the two above.
void print_start(std::FILE* stream, Session& session);

}  // namespace lockstep
