#include "lockstep/config/group_factors.hpp"

#include <algorithm>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

GroupFactor parse_group_factor(const std::string& option, const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos || colon == 0) {
    refuse("--{} takes GLOB:FACTOR or GLOB:FACTOR@STEP, as in 'fc.*:0,fc.*:0.1@100', not '{}'",
           option, text);
  }
  const size_t at = std::min(text.find('@', colon), text.size());
  const auto part = [&](size_t first, size_t end) {
    return std::string(trimmed(text.substr(first, end - first)));
  };
  return {part(0, colon), parse_number(option, part(colon + 1, at), {0, 1e9}),
          at < text.size() ? parse_integer(option, part(at + 1, text.size()), {0, 1e12}) : 0};
}

}  // namespace

Setting group_factors_setting(const std::string& name, std::vector<GroupFactor>& field,
                              std::string help) {
  const auto parse = [name, &field](const std::string& text) {
    field.clear();
    for (const std::string& entry : split(text, ',')) {
      field.push_back(parse_group_factor(name, entry));
    }
  };
  const auto print = [&field] {
    std::vector<std::string> entries(field.size());
    std::ranges::transform(field, entries.begin(), [](const GroupFactor& group) {
      return fmt::format("{}:{}@{}", group.pattern, number_text(group.factor), group.from);
    });
    return join(entries, ",");
  };
  return {name, "GLOB:F@STEP,...", std::move(help), parse, print};
}

std::vector<GroupFactor> factors_of(const std::string& parameter,
                                    std::vector<GroupFactor> factors) {
  std::erase_if(factors,
                [&](const GroupFactor& group) { return !glob_matches(group.pattern, parameter); });
  std::ranges::stable_sort(factors, {}, &GroupFactor::from);
  return factors;
}

double factor_at(const std::vector<GroupFactor>& own, int64_t step) {
  double factor = 1;
  for (const GroupFactor& group : own) {
    factor = group.from <= step ? group.factor : factor;
  }
  return factor;
}

}  // namespace lockstep
