#pragma once

#include "lockstep/comm/world.hpp"
#include "lockstep/config/recipe.hpp"
#include "lockstep/core/assets.hpp"

namespace lockstep {

// The tokenizer of the run or export that --init-from names, or nothing. With another tokenizer,
// the embedding's rows would stand for other text. Collective; defined in state.cpp.
Assets first_tokenizer(World& world, const ModelRecipe& recipe);

}  // namespace lockstep
