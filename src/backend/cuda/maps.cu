// The ops that compute each element by itself.

#include <cstring>
#include <type_traits>

#include "backend/cuda/loops.cuh"
#include "backend/cuda/tasks.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

// A Elementwise's function as plain data, so that one kernel serves them all. Its branches are the
// same in every thread, and cost little beside the memory traffic.
struct AnyFunction {
  int index = 0;  // in ElementwiseFunction
  bool backward = false;
  uint64_t fields = 0;
};

// These would take the registers of the kernel for packs, and so slow all the others down.
template <class Function>
constexpr bool is_heavy =
    std::is_same_v<Function, Power> || std::is_same_v<Function, LogStudentPeak>;

template <int Width, class Function>
__device__ void apply_to_pack(const Function& function, Pack<Width>& a, const Pack<Width>& b) {
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    a[i] = function(a[i], b[i]);
  }
}

template <class Function, int Width>
__device__ bool apply_as(const AnyFunction& any, Pack<Width>& a, const Pack<Width>& b) {
  if constexpr (Width == 1 || !is_heavy<Function>) {
    Function function;
    const uint64_t fields = any.fields;
    memcpy(static_cast<void*>(&function), &fields, sizeof function);
    if constexpr (HasSlope<Function>) {
      if (any.backward) {
        apply_to_pack(Backward<Function>{function}, a, b);
        return true;
      }
    }
    apply_to_pack(function, a, b);
  }
  return true;
}

// The result replaces `a`.
template <int Width, class... Functions>
__device__ void apply_any(const std::variant<Functions...>* /*list*/, const AnyFunction& any,
                          Pack<Width>& a, const Pack<Width>& b) {
  int index = 0;
  static_cast<void>(((index++ == any.index && apply_as<Functions>(any, a, b)) || ...));
}

template <int Width>
KERNEL map_elements(int64_t packs, MapLoops loops, AnyFunction function, Floats a, Floats b,
                    Floats y) {
  if (thread_index() >= packs) {
    return;
  }
  const LoopPlace place(loops, thread_index() * Width);
  Pack<Width> first = a.data != nullptr ? place.read<Width>(a, 0) : Pack<Width>{};
  const Pack<Width> second = b.data != nullptr ? place.read<Width>(b, 1) : Pack<Width>{};
  apply_any(static_cast<const ElementwiseFunction*>(nullptr), function, first, second);
  store(y, thread_index() * Width, first);
}

KERNEL to_integers(int64_t count, Floats x, Array<int32_t> y) {
  if (thread_index() < count) {
    const float value = load_one(x, thread_index());
    y[thread_index()] = fabsf(value) < 0x1p31F ? static_cast<int32_t>(value) : INT32_MAX;
  }
}

KERNEL from_integers(int64_t count, Array<int32_t> x, Floats y) {
  if (thread_index() < count) {
    store_one(y, thread_index(), static_cast<float>(x[thread_index()]));
  }
}

KERNEL fill_with_seed(int64_t count, const GrainConstants* grain, Floats y) {
  if (thread_index() < count) {
    store_one(y, thread_index(), grain->step.loss_seed);
  }
}

KERNEL look_up_step(Scheduled op, const GrainConstants* grain, Floats y) {
  if (threadIdx.x == 0) {
    store_one(y, 0, op.at(grain->step.step));
  }
}

// A thread draws once, for four elements of one sample.
KERNEL draw_mask(int64_t draws, int64_t sample_size, uint64_t key, float probability,
                 const GrainConstants* grain, Floats mask) {
  if (thread_index() >= draws) {
    return;
  }
  const int64_t sample = thread_index() / ceil_div(sample_size, wide);
  const int64_t draw = thread_index() % ceil_div(sample_size, wide);
  const RandomWords words =
      random_words(key, grain->step.step, static_cast<uint32_t>(grain->position + sample),
                   static_cast<uint32_t>(draw));
  Pack<wide> factors;
  for (int i = 0; i < wide; ++i) {
    factors[i] = dropout_factor(words.word[i], probability);
  }
  const int64_t at = sample * sample_size + draw * wide;
  if (sample_size % wide == 0) {
    store(mask, at, factors);
    return;
  }
#pragma unroll
  for (int i = 0; i < wide; ++i) {
    if (draw * wide + i < sample_size) {
      store_one(mask, at + i, factors[i]);
    }
  }
}

}  // namespace

Task prepare(const Elementwise& op, Preparation& at) {
  const MapLoops loops = map_loops(at.instruction);
  AnyFunction any = {static_cast<int>(op.function.index()), op.backward};
  const auto take_fields = [&]<class Function>(const Function& function) {
    static_assert(sizeof function <= sizeof any.fields);
    std::memcpy(&any.fields, &function, std::is_empty_v<Function> ? 0 : sizeof function);
    return is_heavy<Function>;
  };
  const int width = std::visit(take_fields, op.function) ? 1 : loop_width(loops);
  const int64_t packs = at.out(0).size() / width;
  return {[=](const Call& call) {
    launch_threads(FOR_WIDTH(map_elements, width), call.stream, packs, loops, any, call.in(0),
                   call.in(1), call.out(0));
  }};
}

Task prepare(const Convert& op, Preparation& at) {
  return {[type = op.type, count = at.out(0).size()](const Call& call) {
    if (type == DType::i32) {
      launch_threads(to_integers, call.stream, count, call.in(0), call.out(0).as<int32_t>());
    } else {
      launch_threads(from_integers, call.stream, count, call.in(0).as<int32_t>(), call.out(0));
    }
  }};
}

Task prepare(const LossSeed& /*op*/, Preparation& at) {
  const int64_t count = at.out(0).size();
  return {[=](const Call& call) {
    launch_threads(fill_with_seed, call.stream, count, call.grain, call.out(0));
  }};
}

Task prepare(const Scheduled& op, Preparation& /*at*/) {
  return {[=](const Call& call) {
    launch_blocks(look_up_step, call.stream, 1, op, call.grain, call.out(0));
  }};
}

Task prepare(const DropoutMask& op, Preparation& at) {
  const int64_t samples = op.shape[0];
  const int64_t sample_size = at.out(0).size() / samples;
  return {[=](const Call& call) {
    launch_threads(draw_mask, call.stream, samples * ceil_div(sample_size, wide), sample_size,
                   op.key, op.probability, call.grain, call.out(0));
  }};
}

}  // namespace lockstep::cuda
