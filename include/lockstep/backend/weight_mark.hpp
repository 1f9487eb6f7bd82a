#pragma once

#include <utility>

namespace lockstep {

// What a device keeps between mark_parameters() and measure_parameters(). The marked weights are
// copied only just before a step first writes to them, when the integer sums have room to lend.
class WeightMark {
 public:
  void set() { state_ = State::pending; }

  // Call before each write to the weights. True if they must be copied now.
  bool needs_copy() {
    const bool is_first_write = state_ == State::pending;
    if (is_first_write) {
      state_ = State::copied;
    }
    return is_first_write;
  }

  // True if there is a copy, and false if the weights are still the marked ones.
  bool clear() { return std::exchange(state_, State::none) == State::copied; }

 private:
  enum class State { none, pending, copied };
  State state_ = State::none;
};

}  // namespace lockstep
