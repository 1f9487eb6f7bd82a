#include "lockstep/graph/op_facts.hpp"

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/graph/builder.hpp"

namespace lockstep {

const Shape& Inputs::operator[](int i) const {
  require(i < count(), "more inputs");
  return types[i].shape;
}

void Inputs::require(bool holds, const char* need) const {
  if (holds) {
    return;
  }
  std::vector<std::string> given;
  for (const TensorType& type : types) {
    given.push_back(shape_text(type.shape) +
                    (is_float(type.dtype) ? "" : " of " + dtype_name(type.dtype)));
  }
  refuse("{} in layer {} needs {}, but got {}", op, layer, need, join(given, " and "));
}

void Inputs::require_indices(int i) {
  require(any_dtype(i) == DType::i32, "int32 indices");
}

DType Inputs::any_dtype(int i) {
  require(i < count(), "more inputs");
  may_be_integer[i] = true;
  return types[i].dtype;
}

ValueId no_gradient(BackwardBuilder& b, int /*i*/) {
  fail("{} in layer {} has no derivative", op_name(b.node.op), b.layer);
}

}  // namespace lockstep
