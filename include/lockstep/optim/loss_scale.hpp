#pragma once

#include <cstdint>

namespace lockstep {

// fp16's dynamic loss scale. It multiplies each grain's summed loss, so it depends on neither the
// batch nor the layout. It doubles after `window` updates without an overflow.
struct LossScale {
  double scale = 0;             // 0 until a run in fp16 sets it
  int64_t clean_updates = 0;    // since it last changed
  int64_t skipped_steps = 0;    // in the whole run
  int64_t failed_forwards = 0;  // the latest steps in a row whose forward pass overflowed

  // One such step may be a bad sample. After more, the weights are the likely cause.
  bool weights_are_suspect() const { return failed_forwards >= 2; }

  void overflowed(bool in_forward_pass = false) {
    failed_forwards = in_forward_pass ? failed_forwards + 1 : 0;
    scale /= 2;
    clean_updates = 0;
    ++skipped_steps;
  }

  void updated(int64_t window) {
    failed_forwards = 0;
    if (++clean_updates >= window) {
      scale *= 2;
      clean_updates = 0;
    }
  }
};

}  // namespace lockstep
