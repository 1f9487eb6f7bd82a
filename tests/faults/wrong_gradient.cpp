// Linked into build/lockstep-faulty, this makes the CPU's arithmetic wrong: it flips the last bit
// of one number in a grain's gradient.
//
//   WRONG_RANK   only on this rank             WRONG_FROM   from the process's nth grain on
//   WRONG_NODE   only on this node of Slurm    WRONG_EVERY  and then only in every nth

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <string>
#include <vector>

#include "backend/cpu/accumulator.hpp"

using lockstep::AddGradient;
using lockstep::cpu::Accumulator;

#define ADD_GRADIENT "_ZN8lockstep3cpu11Accumulator12add_gradientERKNS_11AddGradientEPKfl"

// The linker's --wrap gives Accumulator::add_gradient() these two names.
void add_gradient_as_it_is(Accumulator* sums, const AddGradient& place, const float* gradient,
                           int64_t count) asm("__real_" ADD_GRADIENT);
void add_wrong_gradient(Accumulator* sums, const AddGradient& place, const float* gradient,
                        int64_t count) asm("__wrap_" ADD_GRADIENT);

namespace {

std::string variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value == nullptr ? otherwise : value;
}

bool is_wrong_now() {
  static std::atomic<int> grains = 0;
  const auto matches = [](const char* wanted, const std::string& actual) {
    return variable(wanted).empty() || variable(wanted) == actual;
  };
  const int since = ++grains - std::stoi(variable("WRONG_FROM", "1"));
  return matches("WRONG_RANK", variable("PMIX_RANK", "0")) &&
         matches("WRONG_NODE", variable("SLURMD_NODENAME")) && since >= 0 &&
         since % std::stoi(variable("WRONG_EVERY", "1")) == 0;
}

}  // namespace

void add_wrong_gradient(Accumulator* sums, const AddGradient& place, const float* gradient,
                        int64_t count) {
  std::vector<float> values(gradient, gradient + count);
  if (place.offset == 0 && is_wrong_now()) {
    float& largest = *std::ranges::max_element(values, {}, [](float x) { return std::abs(x); });
    largest = lockstep::same_bits<float>(lockstep::same_bits<uint32_t>(largest) ^ 1U);
  }
  add_gradient_as_it_is(sums, place, values.data(), count);
}
