#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lockstep/backend/device.hpp"

// Checks a whole training grain on one device against another, instruction by instruction. The peer
// computes each result from the device's own earlier results, so rounding does not build up, and
// the first instruction that differs is the one at fault.

namespace lockstep {

// The distance of some results from the peer's.
struct Difference {
  struct Element {
    std::string output;
    int64_t at;  // in row-major order
    float got;
    float expected;
  };

  double error = 0;  // relative, in the Euclidean norm
  double limit = 0;
  bool is_fault = false;       // by `error`, or by single elements that are far off
  std::vector<Element> worst;  // of a fault
};

struct CheckedInstruction {
  std::string op;
  std::string layer;
  std::vector<std::string> inputs;  // as "bf16 8x1024x768"
  std::vector<std::string> outputs;
  std::vector<KernelPlan> plans;
  std::string hash;  // of the outputs that were compared
  double seconds = 0;
  // False for a cast or a copy that the compiler added. Its readers' results would show its fault.
  bool is_compared = false;
  Difference difference;
};

struct GrainReport {
  std::vector<CheckedInstruction> instructions;
  bool repeats =
      false;  // whether several copies of the grain at once each gave its gradient's bits
};

struct GrainCheck {
  ModelSpec spec;
  Graph graph;
  Grain grain;
  StepConstants constants;
  double rounding = 0;  // the relative error of one rounding in the recipe's precision
  int peer_threads = 1;
  std::function<void(const std::string&)> announce;  // called with each op before it runs
};

// Both devices have one rank, and hold the same weights.
GrainReport check_grain(Device& device, Device& peer, const GrainCheck& check);

}  // namespace lockstep
