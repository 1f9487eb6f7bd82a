#pragma once

#include <type_traits>
#include <variant>

#include "lockstep/graph/ops.hpp"

namespace lockstep {

// Where an op adds to the integer sum of the gradients; null if it does not.
inline const AddGradient* gradient_place(const Op& op) {
  const auto find = []<class Kind>(const Kind& kind) -> const AddGradient* {
    if constexpr (std::is_same_v<Kind, AddGradient>) {
      return &kind;
    } else if constexpr (requires { kind.place.parameter; }) {
      return &kind.place;
    } else {
      return nullptr;
    }
  };
  return std::visit(find, op);
}

}  // namespace lockstep
