#include "lockstep/config/layout.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

// In double, because the product of three options can overflow.
double samples_per_step(const Layout& layout, int64_t micro_batch) {
  return static_cast<double>(layout.ranks) * static_cast<double>(micro_batch) *
         static_cast<double>(std::max<int64_t>(layout.accumulate, 1));
}

constexpr int64_t min_default_token_grain = 64;

// The largest divisor of the batch up to 1024. Being part of the recipe, it ignores the layout.
int64_t default_token_grain(int64_t batch) {
  int64_t grain = 1024;
  while (batch % grain != 0) {
    --grain;
  }
  return grain;
}

}  // namespace

bool counts_tokens(const Recipe& recipe) {
  return lower_case(trimmed(recipe.model.name)) == "transformer";
}

void resolve_batch(Recipe& recipe, const Layout& layout) {
  if (recipe.batch == 0) {
    const int64_t usual_grain = counts_tokens(recipe) ? default_token_grain(0) : default_grain;
    const int64_t grain = recipe.grain > 0 ? recipe.grain : usual_grain;
    const double batch =
        samples_per_step(layout, layout.micro_batch > 0 ? layout.micro_batch : grain);
    if (batch > 1 << 30) {
      refuse("ranks x --micro-batch x --accumulate is {}, but a batch has at most 2^30 samples",
             batch);
    }
    recipe.batch = static_cast<int64_t>(batch);
  }
  if (recipe.grain == 0 && counts_tokens(recipe)) {
    recipe.grain = default_token_grain(recipe.batch);
    if (recipe.grain < std::min(recipe.batch, min_default_token_grain)) {
      refuse(
          "a grain of tokens must divide --batch {}, whose largest divisor up to 1,024 is {}; "
          "give a round batch such as {}, or give --grain",
          recipe.batch, recipe.grain, round_up(recipe.batch, 256));
    }
  }
}

int64_t grains_in_flight(const Layout& layout, const Recipe& recipe) {
  if (counts_tokens(recipe) && recipe.batch % recipe.grain != 0) {
    refuse("--batch {} is no multiple of --grain {}, as a batch of tokens must be; use --batch {}",
           recipe.batch, recipe.grain, round_up(recipe.batch, recipe.grain));
  }
  const int64_t share = ceil_div(ceil_div(recipe.batch, recipe.grain), layout.ranks);
  if (layout.micro_batch == 0) {
    if (layout.accumulate > share) {
      refuse(
          "--accumulate {} would make micro-batches smaller than the grain of {}: with batch {} on "
          "{}, a rank has {}. Use --accumulate {}, or a smaller --grain (which is part of the "
          "recipe)",
          layout.accumulate, recipe.grain, recipe.batch, counted(layout.ranks, "rank"),
          counted(share, "grain"), share);
    }
    return layout.accumulate == 0 ? 0 : ceil_div(share, layout.accumulate);
  }
  if (layout.micro_batch < recipe.grain) {
    refuse(
        "--micro-batch {0} is below the grain of {1}, and a rank holds whole grains. Use "
        "--micro-batch {1}, or --grain {0} (which is part of the recipe, so it changes the result)",
        layout.micro_batch, recipe.grain);
  }
  const double product = samples_per_step(layout, layout.micro_batch);
  if (layout.accumulate > 0 && product != static_cast<double>(recipe.batch)) {
    refuse(
        "{} x --micro-batch {} x --accumulate {} is {}, but --batch is {}. Leave out --accumulate, "
        "which follows from the others",
        counted(layout.ranks, "rank"), layout.micro_batch, layout.accumulate, product,
        recipe.batch);
  }
  return layout.micro_batch / recipe.grain;
}

}  // namespace lockstep
