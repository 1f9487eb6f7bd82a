#pragma once

#include "lockstep/backend/checks/op_checks.hpp"

namespace lockstep::test {

// A seeded chain of views, reshapes, changes of memory format and element-wise ops, with gradients.
OpCase random_view_chain(int seed);

}  // namespace lockstep::test
