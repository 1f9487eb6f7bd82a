#pragma once

#include <string>

namespace lockstep {

std::string version();

// For --version: the release, a hash of the sources and CXXFLAGS, the numerics version and the
// compiler.
std::string build_description();

}  // namespace lockstep
