#pragma once

// How kernels add to the order-independent sums. Grains on other streams add at the same time;
// integer sums and maxima are the same in any order.

#include <optional>

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/kernel.hpp"
#include "lockstep/backend/sums.hpp"

namespace lockstep::cuda {

struct AddAtomically {
  uint64_t* words;

  __device__ void operator()(int64_t word, uint64_t amount) const {
    if (amount != 0) {
      atomicAdd(reinterpret_cast<unsigned long long*>(words + word), amount);
    }
  }
};

// One parameter's part of the accumulator.
struct GradientSums {
  Array<uint64_t> words;
  uint32_t* largest = nullptr;
  const double* quantum = nullptr;  // read at run time, so a captured graph serves every step

  GradientSums() = default;
  GradientSums(const Context& ctx, const AddGradient& op, int64_t count)
      : words(array_of(ctx.quanta_of(op), count)),
        largest(ctx.shared.largest + op.parameter),
        quantum(ctx.shared.quantum_by_parameter + op.parameter) {}

  __device__ double inverse_quantum() const { return 1 / *quantum; }

  // Returns the larger of `bits` and the value's magnitude, for note_largest().
  __device__ uint32_t add(int64_t at, float value, double inverse, uint32_t bits) const {
    AddAtomically{words.at(at, 1)}(0, to_quanta(value, inverse));
    return magnitude_bits(value) > bits ? magnitude_bits(value) : bits;
  }

  // Every thread of the warp must call it.
  __device__ void note_largest(uint32_t bits) const {
    for (int distance = warp_threads / 2; distance > 0; distance /= 2) {
      const uint32_t other = __shfl_xor_sync(0xffffffffU, bits, distance);
      bits = other > bits ? other : bits;
    }
    if (threadIdx.x % warp_threads == 0 && bits != 0) {
      atomicMax(largest, bits);
    }
  }
};

// A small output. For a parameter's gradient, write() also accumulates it, which saves a launch.
struct SmallResult {
  AnyArray values;
  GradientSums sums;

  SmallResult(const Context& ctx, size_t output, const std::optional<AddGradient>& add)
      : values(ctx.out(output)),
        sums(add ? GradientSums(ctx, *add, ctx.instruction.outputs[output].size())
                 : GradientSums()) {}

  __device__ void write(int64_t at, double sum) const {
    const auto value = static_cast<float>(sum);
    store_one(values, at, value);
    if (sums.largest != nullptr) {
      atomicMax(sums.largest, sums.add(at, value, sums.inverse_quantum(), 0));
    }
  }
};

}  // namespace lockstep::cuda
