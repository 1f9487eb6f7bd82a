#include "backend/checks/attention_cases.hpp"

#include <cmath>

namespace lockstep {
namespace {

constexpr int64_t fused_depth = 16;

// The bias has -Inf in every fourth place, but never at a row's first key.
OpCase fused_attention_case(const std::string& name, const Attention& op, int64_t queries,
                            int64_t keys, const Shape& bias = {}) {
  OpCaseBuilder builder("fused attention, " + name);
  const int64_t width = op.heads * fused_depth;
  const int64_t key_width = width / op.group;
  std::vector<ValueId> operands = {
      builder.input({2, queries, op.packed ? width + 2 * key_width : width})};
  while (std::ssize(operands) < op.sources()) {
    operands.push_back(builder.input({2, keys, key_width}));
  }
  if (!bias.empty()) {
    std::vector<float> values(element_count(bias));
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = i % 4 == 2 && i % keys > 0 ? -INFINITY : static_cast<float>(i % 7) / 3;
    }
    operands.push_back(builder.literal(bias, values));
  }
  return builder.finish(builder.checked(op, operands));
}

// Beside -1e9, fp32 rounds every score away and float64 does not. With queries of 0 they agree.
OpCase hidden_rows_case() {
  OpCaseBuilder builder("fused attention, all of a sample's keys masked");
  const Shape shape = {2, 6, 2 * fused_depth};
  std::vector<float> mask(12, -1e9F);
  mask[0] = mask[1] = mask[2] = 0;
  const std::vector<ValueId> operands = {
      builder.literal(shape, std::vector<float>(element_count(shape))), builder.input(shape),
      builder.input(shape), builder.literal({2, 1, 1, 6}, mask)};
  return builder.finish(builder.checked(Attention{2, 0.5F}, operands));
}

}  // namespace

void add_fused_attention_cases(Cases& cases) {
  const auto add = [&](const std::string& name, const Attention& op, int64_t queries, int64_t keys,
                       const Shape& bias = {}) {
    cases.push_back(fused_attention_case(name, op, queries, keys, bias));
  };
  add("causal, over several tiles", {2, 0.5F, true, true}, 135, 135);
  add("after a prefix", {2, 0.6F, true}, 9, 22);
  add("with padded keys", {3, 0.7F}, 10, 13, {2, 1, 1, 13});
  add("causal, with a bias for each head", {2, 0.4F, true, true}, 12, 12, {1, 2, 12, 12});
  add("grouped", {4, 0.5F, true, true, 2}, 11, 11);
  add("with dropout and padded keys", {3, 0.5F, false, false, 3, 0.25F, 7}, 7, 9, {2, 1, 1, 9});
  add("causal, with dropout", {2, 0.5F, true, true, 1, 0.1F, 8}, 16, 16);
  cases.push_back(hidden_rows_case());
}

}  // namespace lockstep
