#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "lockstep/backend/device.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/config/batches.hpp"
#include "lockstep/data/dataset.hpp"
#include "lockstep/data/loader.hpp"
#include "lockstep/nn/model.hpp"

namespace lockstep {

// What this rank computes with: its communicator, its device and its part of the layout.
struct RankContext {
  World& world;
  Device& device;
  int64_t grains_in_flight = 0;  // 0 leaves it to the device
  int loader_threads = 1;
};

// Feeds grains to the device in micro-batches, with one program for each shape of grain. A GPU gets
// samples that are stored as bytes in that form, and its program scales them.
class GrainRunner {
 public:
  // Compiles the largest grain, so a grain that cannot fit is refused here.
  GrainRunner(const RankContext& context, const Model& model, Mode mode, const Dataset& data,
              const Batches& batches);

  int64_t grains_in_flight() const { return grains_in_flight_; }
  Graph graph(const GrainShape& shape) const;
  Program& program(const GrainShape& shape);
  // The grain in the form that program() takes, with ones for the gradients of any
  // ModelTraits::batch_outputs. Safe from several threads at once.
  Grain read(const GrainSpan& span) const;

  // Starts to read the grains that the next calls of run() take.
  void read_ahead(Loader::Spans spans);

  // Runs the next `grains`. With `outputs`, appends each grain's outputs.
  using Amend = std::function<void(Grain&)>;  // changes a grain just before it runs
  void run(int64_t grains, GrainOutputs* outputs = nullptr, const Amend& amend = {});

  // The time spent waiting for data since the last call.
  double take_data_wait() { return std::exchange(data_wait_, 0); }

 private:
  bool sends_bytes() const;

  RankContext context_;
  const Model& model_;
  Mode mode_;
  const Dataset& data_;
  std::vector<std::pair<GrainShape, std::unique_ptr<Program>>> programs_;
  int64_t grains_in_flight_;
  std::optional<Loader> loader_;
  double data_wait_ = 0;
};

// The outputs of all ranks' grains, in the order of the batch, on every rank. Collective.
GrainOutputs gather_outputs(World& world, const GrainOutputs& own);

// This rank's grains of a step. The batch is cut into grains before they are dealt to the ranks, so
// no grain depends on the layout.
Range own_grains(const World& world, const Batches& batches, int64_t step);

// This rank's grains of the steps [first_step, end_step).
Loader::Spans own_spans(const World& world, const Batches& batches, int64_t first_step,
                        int64_t end_step);

}  // namespace lockstep
