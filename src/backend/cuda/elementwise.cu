// The ops that compute each element by itself, those without inputs among them.

#include <boost/mp11/algorithm.hpp>
#include <cstring>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/kernel.cuh"
#include "backend/cuda/kernel.hpp"
#include "backend/cuda/loops.cuh"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

// An Elementwise's function as plain data, so that one kernel serves them all. Its branches are the
// same in every thread, and cost little beside the memory traffic.
struct AnyFunction {
  int index = 0;  // in ElementwiseFunction
  bool backward = false;
  uint64_t fields = 0;
};

// These would take the registers of the kernel for packs, and so slow all the others down.
template <class Function>
constexpr bool is_heavy =
    boost::mp11::mp_contains<std::variant<Power, Raise, Fmod, Atan2, LogStudentPeak>,
                             Function>::value;

template <int Width, class T, class Function>
__device__ void apply_to_pack(const Function& function, Pack<Width, T>& a,
                              const Pack<Width, T>& b) {
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    a[i] = evaluate(function, a[i], b[i]);
  }
}

template <class Function, int Width, class T>
__device__ bool apply_as(const AnyFunction& any, Pack<Width, T>& a, const Pack<Width, T>& b) {
  if constexpr ((Width == 1 || !is_heavy<Function>)&&(std::is_same_v<T, float> ||
                                                      TakesIntegers<Function>)) {
    Function function;
    const uint64_t fields = any.fields;
    memcpy(static_cast<void*>(&function), &fields, sizeof function);
    if constexpr (HasDerivative<Function> && std::is_same_v<T, float>) {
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
template <int Width, class T, class... Functions>
__device__ void apply_any(const std::variant<Functions...>* /*list*/, const AnyFunction& any,
                          Pack<Width, T>& a, const Pack<Width, T>& b) {
  int index = 0;
  static_cast<void>(((index++ == any.index && apply_as<Functions>(any, a, b)) || ...));
}

// For floats only, a pack to a thread.
KERNEL elementwise_packs(int64_t packs, StridedLoops loops, AnyFunction function, AnyArray a,
                         AnyArray b, AnyArray y) {
  if (thread_index() >= packs) {
    return;
  }
  const LoopPosition place(loops, thread_index() * wide);
  Pack<wide> first = a.data != nullptr ? place.read<wide>(a, 0) : Pack<wide>{};
  const Pack<wide> second = b.data != nullptr ? place.read<wide>(b, 1) : Pack<wide>{};
  apply_any(static_cast<const ElementwiseFunction*>(nullptr), function, first, second);
  store(y, thread_index() * wide, first);
}

// For every dtype and alignment, an element to a thread. The function computes in T.
template <class T>
KERNEL elementwise_scalars(int64_t count, StridedLoops loops, AnyFunction function, AnyArray a,
                           AnyArray b, AnyArray y) {
  if (thread_index() >= count) {
    return;
  }
  const LoopPosition place(loops, thread_index());
  Pack<1, T> first = {{a.data != nullptr ? load_as<T>(a, place.at[0]) : 0}};
  const Pack<1, T> second = {{b.data != nullptr ? load_as<T>(b, place.at[1]) : 0}};
  apply_any(static_cast<const ElementwiseFunction*>(nullptr), function, first, second);
  store_from(y, thread_index(), first[0]);
}

bool changes_only_the_format(const Elementwise& op, const Operand& x, const Operand& y) {
  return std::holds_alternative<Copy>(op.function) && is_float(x.dtype) && x.shape == y.shape &&
         x.is_dense(x.format());
}

KERNEL fill_with_seed(int64_t count, const GrainConstants* grain, AnyArray y) {
  if (thread_index() < count) {
    store_one(y, thread_index(), grain->loss_seed);
  }
}

KERNEL look_up_step(Scheduled op, const GrainConstants* grain, AnyArray y) {
  if (threadIdx.x == 0) {
    store_one(y, 0, op.at(grain->step));
  }
}

// A thread draws once, for four elements of one sample.
KERNEL draw_mask(int64_t draws, int64_t sample_size, uint64_t key, float probability,
                 const GrainConstants* grain, AnyArray mask) {
  if (thread_index() >= draws) {
    return;
  }
  const int64_t sample = thread_index() / ceil_div(sample_size, wide);
  const int64_t draw = thread_index() % ceil_div(sample_size, wide);
  const RandomWords words =
      random_words(key, grain->step, static_cast<uint32_t>(grain->position + sample),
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

template <>
Kernel make_kernel(const Elementwise& op, Setup& setup) {
  const std::vector<Operand>& inputs = setup.instruction.inputs;
  const Operand& y = setup.out(0);
  const Operand& x = inputs.empty() ? y : inputs[0];
  if (changes_only_the_format(op, x, y)) {
    return {[shape = y.shape, from = x.format(), to = y.format()](const Context& ctx) {
      reformat(ctx.stream, shape, from, ctx.in(0), to, ctx.out(0));
    }};
  }
  const StridedLoops loops = elementwise_loops(setup.instruction);
  AnyFunction any = {static_cast<int>(op.function.index()), op.backward};
  const auto take_fields = [&]<class Function>(const Function& function) {
    static_assert(sizeof function <= sizeof any.fields);
    std::memcpy(&any.fields, &function, std::is_empty_v<Function> ? 0 : sizeof function);
    return is_heavy<Function>;
  };
  const bool is_light = !std::visit(take_fields, op.function);
  const bool all_floats =
      is_float(x.dtype) && is_float(y.dtype) && (inputs.size() < 2 || is_float(inputs[1].dtype));
  const int width = is_light && all_floats ? loop_width(loops) : 1;
  const auto single = is_float(x.dtype) ? elementwise_scalars<float> : elementwise_scalars<int64_t>;
  return {[=, threads = y.size() / width](const Context& ctx) {
    launch_threads(width == wide ? elementwise_packs : single, ctx.stream, threads, loops, any,
                   ctx.in(0), ctx.in(1), ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const LossSeed& /*op*/, Setup& setup) {
  const int64_t count = setup.out(0).size();
  return {[=](const Context& ctx) {
    launch_threads(fill_with_seed, ctx.stream, count, ctx.grain, ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const Scheduled& op, Setup& /*setup*/) {
  return {[=](const Context& ctx) {
    launch_blocks(look_up_step, ctx.stream, 1, op, ctx.grain, ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const DropoutMask& op, Setup& setup) {
  const int64_t samples = op.shape[0];
  const int64_t sample_size = setup.out(0).size() / samples;
  return {[=](const Context& ctx) {
    launch_threads(draw_mask, ctx.stream, samples * ceil_div(sample_size, wide), sample_size,
                   op.key, op.probability, ctx.grain, ctx.out(0));
  }};
}

}  // namespace lockstep::cuda
