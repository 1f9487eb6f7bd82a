#pragma once

namespace lockstep {

// Builds with the same numerics version give a recipe the same bits. It is raised when they change
// on purpose; see "Golden hashes" in docs/developing.md.
int numerics_version();

// Makes this thread, and the threads that it starts later, round to nearest and keep subnormal
// numbers. Code linked with -ffast-math sets flush-to-zero as it loads, so call this after anything
// that may have loaded a library.
void use_default_float_environment();

}  // namespace lockstep
