#pragma once

// RunState-time dispatch for plain loops: the body is compiled once for each instruction set, and
// the compiler vectorises it. Without fast-math that reorders nothing, so all copies give the same
// bits.

// Before a loop: no store of one round is read by another, so it needs no test for overlap.
#ifdef __clang__
#define LOCKSTEP_NO_OVERLAP _Pragma("clang loop vectorize(assume_safety)")
#else
#define LOCKSTEP_NO_OVERLAP _Pragma("GCC ivdep")
#endif

namespace lockstep::cpu {

#if defined(__x86_64__) && defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)

enum class VectorWidth { base, avx2, avx512 };

inline VectorWidth vector_width() {
  static const VectorWidth width =
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
              __builtin_cpu_supports("avx512bw")
          ? VectorWidth::avx512
          : (__builtin_cpu_supports("avx2") ? VectorWidth::avx2 : VectorWidth::base);
  return width;
}

template <class Body>
[[gnu::target("avx512f,avx512dq,avx512vl,avx512bw"), gnu::flatten]] void with_avx512(Body body) {
  body();
}

template <class Body>
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(Body body) {
  body();
}

// Capture by value: a loop bound or pointer behind a reference may alias the loop's stores.
template <class Body>
void vectorised(Body body) {
  switch (vector_width()) {
    case VectorWidth::avx512:
      return with_avx512(body);
    case VectorWidth::avx2:
      return with_avx2(body);
    case VectorWidth::base:
      return body();
  }
}

#else

template <class Body>
void vectorised(Body body) {
  body();
}

#endif

}  // namespace lockstep::cpu
