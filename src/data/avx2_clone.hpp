#pragma once

#include <cstdint>  // defines __GLIBC__

// Before a function: it is also compiled for AVX2, and the processor decides which copy runs. Both
// give the same bits, because the build neither fuses nor reorders floating-point operations.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define LOCKSTEP_AVX2_CLONE [[gnu::target_clones("avx2", "default")]]
#else
#define LOCKSTEP_AVX2_CLONE
#endif
