#include <cstring>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/loops.cuh"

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
    std::is_same_v<Function, Power> || std::is_same_v<Function, LogStudentPeak>;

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

}  // namespace lockstep::cuda
