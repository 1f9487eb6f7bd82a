// One contiguous loop for each element-wise function and instruction set.

#include "backend/cpu/elementwise_loops.hpp"

#include "backend/cpu/lanes.hpp"

namespace lockstep::cpu {
namespace {

template <class Function>
ContiguousLoop<float> loop_of(Function function) {
  return [function](const float* a, const float* b, float* y, uint32_t groups) {
    vectorised([=] {
      const Function local = function;
      LOCKSTEP_NO_OVERLAP
      for (int64_t i = 0; i < groups * loop_group; ++i) {
        y[i] = evaluate(local, Function::info.arity > 0 ? a[i] : 0,
                        Function::info.arity > 1 ? b[i] : 0);
      }
    });
  };
}

// A transformer spends enough time in its GELU to gain from fused multiply-adds.
template <bool backward>
ContiguousLoop<float> tanh_gelu_loop() {
  return [](const float* a, const float* b, float* y, uint32_t groups) {
    with_simd([=]<class V>() {
      constexpr auto cubic = static_cast<float>(TanhGelu::cubic);
      const V linear = splat<V>(static_cast<float>(TanhGelu::linear));
      const V overflow = splat<V>(89);  // its power is infinite
      for (int64_t i = 0; i < groups * loop_group; i += lanes_of<V>) {
        const V x = load<V>((backward ? b : a) + i);
        const V exponent = -x * mul_add(cubic, x * x, linear);
        const V gate = 1 / (1 + softmax_exp(overflow < exponent ? overflow : exponent));
        if constexpr (backward) {
          const V inner = x * mul_add(3 * cubic, x * x, linear);
          store(y + i, load<V>(a + i) * mul_add(mul_add(-gate, gate, gate), inner, gate));
        } else {
          store(y + i, x * gate);
        }
      }
    });
  };
}

ContiguousLoop<float> loop_of(TanhGelu /*function*/) {
  return tanh_gelu_loop<false>();
}

ContiguousLoop<float> loop_of(Backward<TanhGelu> /*function*/) {
  return tanh_gelu_loop<true>();
}

}  // namespace

ContiguousLoop<float> float_loop(const Elementwise& op) {
  return visit_function(op, [](auto function) { return loop_of(function); });
}

ContiguousLoop<int64_t> integer_loop(const Elementwise& op) {
  const auto make = []<class Function>(Function function) -> ContiguousLoop<int64_t> {
    if constexpr (TakesIntegers<Function>) {
      return [function](const int64_t* a, const int64_t* b, int64_t* y, uint32_t groups) {
        for (int64_t i = 0; i < groups * loop_group; ++i) {
          y[i] = evaluate(function, Function::info.arity > 0 ? a[i] : 0,
                          Function::info.arity > 1 ? b[i] : 0);
        }
      };
    }
    return {};
  };
  return std::visit(make, op.function);
}

}  // namespace lockstep::cpu
