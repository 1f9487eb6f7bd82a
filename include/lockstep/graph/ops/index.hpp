#pragma once

#include "lockstep/graph/op_facts.hpp"

namespace lockstep {

// (table {V, row...}, indices i32 {places...}) -> {places..., row...}. An index outside [0, V) has
// no gradient, and gives NaN, or in an integer table what cast_to() makes of NaN.
struct Gather {
  static constexpr const char* name = "gather";
  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dy, indices) -> dtable. The terms of a row are added in the order of the indices.
struct GatherGrad {
  static constexpr const char* name = "gather_grad";
  Shape table;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// (table {V, row...}, indices i32 {places...}, updates {places..., row...}) -> the table with each
// update added to the row that its index names, as PyTorch's index_add. A row's updates are summed
// in the order of the indices, and that sum is added to it. An index outside [0, V) makes row 0
// NaN.
struct ScatterAdd {
  static constexpr const char* name = "scatter_add";
  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (x u8 {N, C, ...}, table {C, 256}) -> each byte's entry in its channel's row. A table {1, 256}
// serves all channels.
struct Lookup {
  static constexpr const char* name = "lookup";
  static constexpr int64_t entries = 256;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

enum class Distance { one, two, infinity };

// (x {M, D}, codes {K, D}) -> distances {M, 2}, nearest i32 {M}, usage {K}. A row's distances are
// that to its nearest code, and the sum of those to all codes. Of equally near codes the first
// wins. Usage counts the rows that chose each code. No M x K array is ever stored.
struct NearestCode {
  static constexpr const char* name = "nearest_code";
  Distance norm = Distance::two;
  bool skips_own = false;  // row i cannot choose code i
  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (ddistances, x, codes, nearest) -> dx, dcodes. A distance of 0 has gradient 0, and so has a
// difference of 0. The infinity norm's gradient goes to the first of the largest differences.
struct NearestCodeGrad {
  static constexpr const char* name = "nearest_code_grad";
  Distance norm = Distance::two;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

using IndexOps = std::variant<Gather, GatherGrad, ScatterAdd, Lookup, NearestCode, NearestCodeGrad>;

}  // namespace lockstep
