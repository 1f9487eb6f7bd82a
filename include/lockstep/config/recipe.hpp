#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/config/data_recipe.hpp"
#include "lockstep/config/model_recipe.hpp"
#include "lockstep/config/optimizer_recipe.hpp"
#include "lockstep/config/settings.hpp"

// The recipe is everything that determines the result. A field whose initial value is outside its
// option's bounds is unset until resolve() gives it a default.

namespace lockstep {

enum class Precision { fp32, tf32, bf16, fp16 };

enum class LrSchedule { exponential, piecewise, cosine, inverse_sqrt, linear, wsd };
enum class LrScaling { linear, sqrt, none };

struct LrRecipe {
  double lr = -1;
  LrSchedule schedule = LrSchedule::exponential;
  double decay = 1;
  double epochs_per_decay = 1;
  bool staircase = true;
  double min_lr = 0;
  double warmup_epochs = -1;
  int64_t warmup_steps = -1;
  int64_t base_batch = 0;
  LrScaling scaling = LrScaling::linear;
  std::vector<double> change_epochs;  // these three are for the piecewise schedule
  std::vector<int64_t> change_steps;
  std::vector<double> values;
  double cooldown = -1;  // these two are for wsd: a share of the run, or steps
  int64_t cooldown_steps = -1;
};

// Multiplies the gradient or the learning rate of the parameters whose names match `pattern`, after
// `from` updates.
struct GroupFactor {
  std::string pattern;
  double factor = 1;
  int64_t from = 0;
};

// The factors that match a parameter, sorted by step. Each replaces the one before it.
std::vector<GroupFactor> factors_of(const std::string& parameter, std::vector<GroupFactor> factors);

// The factor for the update that follows `step` finished ones. `own` is from factors_of().
double factor_at(const std::vector<GroupFactor>& own, int64_t step);

struct Recipe {
  ModelRecipe model;
  DataRecipe data;
  OptimizerRecipe optimizer;
  LrRecipe lr;
  int64_t seed = 0;
  int64_t batch = 0;
  int64_t grain = 0;
  bool drop_last = false;
  double epochs = 0;
  int64_t steps = -1;
  Precision precision = Precision::fp32;
  double loss_scale = 0;  // at the start; these two are for fp16
  int64_t loss_scale_window = 0;
  int64_t quantum_bits = 40;
  std::vector<GroupFactor> gradient_factors;
  std::vector<GroupFactor> lr_factors;
};

inline constexpr int64_t default_grain = 32;
inline constexpr double min_loss_scale = 1e-4;

struct SettingGroup {
  std::string title;
  std::vector<Setting> settings;
};

// Every option of a recipe, bound to `recipe`.
std::vector<SettingGroup> recipe_settings(Recipe& recipe);

// The mutually exclusive alternative to an option, as "steps" for "epochs"; empty if there is none.
// Setting one of such a pair unsets the other.
std::string alternative_option(const std::string& name);

// Fills in the defaults that depend on other options, and refuses options that contradict each
// other. The batch must be set.
void resolve(Recipe& recipe);

// Warnings about options that are set but have no effect.
std::vector<std::string> ineffective_options(const Recipe& recipe);

struct OptionValue {
  std::string name;
  std::string value;  // empty for an unset option
};

std::vector<OptionValue> recipe_values(const Recipe& recipe);

struct RecipeChange {
  std::string name;
  std::string before;
  std::string after;

  std::string text() const;  // "lr: 0.1 -> 0.05"
};

std::vector<RecipeChange> recipe_changes(const Recipe& before, const Recipe& after);

}  // namespace lockstep
