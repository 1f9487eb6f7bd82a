// One program holds all targets; the variable FUZZ_TARGET picks one.

#include <map>

#include "fuzz/fuzz.hpp"

namespace {

using namespace lockstep::test;
using Target = void (*)(std::string_view);

Target chosen_target() {
  const std::map<std::string, Target> targets = {
      {"arrays", fuzz_arrays},       {"captured", fuzz_captured}, {"csv", fuzz_csv},
      {"image", fuzz_image},         {"onnx", fuzz_onnx},         {"recipe", fuzz_recipe},
      {"tokenizer", fuzz_tokenizer}, {"weights", fuzz_weights}};
  const char* name = std::getenv("FUZZ_TARGET");
  const auto found = targets.find(name != nullptr ? name : "");
  require(found != targets.end(), "FUZZ_TARGET names a target");
  return found->second;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Target target = chosen_target();
  try {
    target({reinterpret_cast<const char*>(data), size});
  } catch (const lockstep::Error& error) {
    require(error.code() == lockstep::ExitCode::bad_input, error.what());
  }
  return 0;
}
