#include "lockstep/core/dtype.hpp"

namespace lockstep {
namespace {

struct Description {
  const char* name;
  int64_t bytes;
};

// In the order of DType.
constexpr Description descriptions[] = {
    {"bool", 1},     {"uint8", 1},   {"uint16", 2}, {"uint32", 4}, {"uint64", 8},
    {"int8", 1},     {"int16", 2},   {"int32", 4},  {"int64", 8},  {"float16", 2},
    {"bfloat16", 2}, {"float32", 4}, {"float64", 8}};

}  // namespace

int64_t byte_size(DType dtype) {
  return descriptions[static_cast<int>(dtype)].bytes;
}

std::string dtype_name(DType dtype) {
  return descriptions[static_cast<int>(dtype)].name;
}

}  // namespace lockstep
