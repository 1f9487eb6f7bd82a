// One contiguous loop for each element-wise function and instruction set.

#include "backend/cpu/map_functions.hpp"

#include "backend/cpu/lanes.hpp"
#include "backend/cpu/logarithm.hpp"
#include "backend/cpu/vectorise.hpp"

namespace lockstep::cpu {
namespace {

template <class Function>
float evaluate(Function function, float a, float b) {
  return function(a, b);
}

// These would call the C library, element by element.

float evaluate(Log /*function*/, float a, float /*b*/) {
  return logarithm(a);
}

float evaluate(Log1p /*function*/, float a, float /*b*/) {
  return logarithm_of_one_plus(a);
}

float evaluate(Softplus /*function*/, float a, float /*b*/) {
  return (a > 0 ? a : 0.0F) + logarithm_of_one_plus(exponential(-std::fabs(a)));
}

template <class Function>
MapLoop loop_of(Function function) {
  return [function](const float* a, const float* b, float* y, uint32_t groups) {
    vectorised([=] {
      const Function local = function;
      LOCKSTEP_NO_OVERLAP
      for (int64_t i = 0; i < groups * map_group; ++i) {
        y[i] = evaluate(local, Function::arity > 0 ? a[i] : 0, Function::arity > 1 ? b[i] : 0);
      }
    });
  };
}

// A transformer spends enough time in its GELU to gain from fused multiply-adds.
template <bool backward>
MapLoop tanh_gelu_loop() {
  return [](const float* a, const float* b, float* y, uint32_t groups) {
    with_simd([=]<class V>() {
      constexpr auto cubic = static_cast<float>(TanhGelu::cubic);
      const V linear = splat<V>(static_cast<float>(TanhGelu::linear));
      const V overflow = splat<V>(89);  // its power is infinite
      for (int64_t i = 0; i < groups * map_group; i += lanes_of<V>) {
        const V x = load<V>((backward ? b : a) + i);
        const V exponent = -x * mul_add(cubic, x * x, linear);
        const V gate = 1 / (1 + softmax_powers(overflow < exponent ? overflow : exponent));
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

MapLoop loop_of(TanhGelu /*function*/) {
  return tanh_gelu_loop<false>();
}

MapLoop loop_of(Backward<TanhGelu> /*function*/) {
  return tanh_gelu_loop<true>();
}

}  // namespace

MapLoop map_loop(const Elementwise& op) {
  return visit_function(op, [](auto function) { return loop_of(function); });
}

}  // namespace lockstep::cpu
