// The most arithmetic that the cores can do: multiply-adds on registers, with nothing to wait for.

#include <algorithm>
#include <atomic>

#include "backend/cpu/simd.hpp"
#include "backend/cpu/workers.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/stopwatch.hpp"

namespace lockstep {
namespace {

// Returns its count of floating-point operations.
double multiply_add_burst() {
  // Enough independent chains to fill the pipelines, and few enough for 16 registers.
  constexpr int chains = 12;
  constexpr int rounds = 1 << 14;
  volatile float unknown = 0;  // so that the compiler can neither merge the chains nor drop them
  double operations = 0;
  cpu::with_simd([&]<class V>() {
    V factor;
    cpu::fill_lanes(factor, unknown);
    V sums[chains];
    for (V& sum : sums) {
      cpu::fill_lanes(sum, unknown);
    }
    for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (V& sum : sums) {
        cpu::add_product(sum, factor, factor);
      }
    }
    for (const V& sum : sums) {
      unknown = sum[0];
    }
    operations = 2.0 * chains * rounds * cpu::lanes_of<V>;
  });
  return operations;
}

}  // namespace

// The best of several windows, since an interruption can only slow one down.
double measure_fma_peak(int threads) {
  constexpr int windows = 5;
  constexpr double window_seconds = 0.02;
  cpu::Workers workers(threads);
  double best = 0;
  for (int window = 0; window < windows; ++window) {
    std::atomic<double> operations = 0;
    const Stopwatch stopwatch;
    workers.for_each(threads, [&](int64_t /*item*/, int /*worker*/) {
      while (stopwatch.seconds() < window_seconds) {
        operations += multiply_add_burst();
      }
    });
    best = std::max(best, operations / stopwatch.seconds());
  }
  return best;
}

}  // namespace lockstep
