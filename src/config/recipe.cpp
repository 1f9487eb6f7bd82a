#include "lockstep/config/recipe.hpp"

#include <algorithm>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

constexpr Bounds batch_size = {1, 1 << 30};
constexpr Bounds step_count = {0, 1e12};
constexpr Bounds epoch_count = {0, 1e9};
constexpr Bounds lr_bounds = {0, 1e30};

// Makes `setting` also reset `rival`, the field of an option that it overrides.
template <class Field>
Setting replacing(Setting setting, Field& rival, Field unset) {
  setting.parse = [parse = setting.parse, &rival, unset](const std::string& text) {
    parse(text);
    rival = unset;
  };
  return setting;
}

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

constexpr Bounds weight_bounds = {0, 1e9};

Setting class_weights_setting(ModelRecipe& model) {
  const Setting list = number_list_setting(
      "class-weights", model.class_weights, weight_bounds,
      "cross-entropy: one for each class, or 'balanced' for the inverse of their frequencies");
  return {list.name, "X,...|balanced", list.help,
          [&model, list](const std::string& text) {
            model.balances_classes = lower_case(trimmed(text)) == "balanced";
            model.class_weights.clear();
            if (!model.balances_classes) {
              list.parse(text);
            }
          },
          [&model, list] { return model.balances_classes ? "balanced" : list.print(); }};
}

std::vector<Setting> model_settings(Recipe& recipe) {
  ModelRecipe& model = recipe.model;
  return {
      text_setting("model", "NAME|FILE.onnx", model.name,
                   "mlp, cnn, mobilenet_v1, resnet20, resnet18, resnet50, gpt, transformer, bruno, "
                   "or your own"),
      integer_setting("classes", model.classes, {1, 1 << 24}, "outputs (default: from the labels)"),
      number_setting("dropout", model.dropout, below_one,
                     "the share of hidden values set to 0 in training"),
      choice_setting("loss", model.loss, {"cross-entropy", "mse", "binary-cross-entropy", "output"},
                     "what training lowers; output is for an ONNX graph that computes its own"),
      number_setting("label-smoothing", model.label_smoothing, {0, 1}, "spread over all classes"),
      class_weights_setting(model),
      number_list_setting(
          "pos-weight", model.positive_weights, weight_bounds,
          "binary-cross-entropy: multiplies the positive term; one, or one a label"),
      replacing(text_setting("init-from", "FILE", model.init_from,
                             "first weights: a safetensors file, a checkpoint or a run folder"),
                model.init_hash, {}),
      text_setting("init-hash", "HASH", model.init_hash,
                   "the hash that they must have (default: theirs)"),
      flag_setting("replace-head", model.replace_head,
                   "start the last layer afresh, whatever --init-from holds for it"),
      text_list_setting("freeze", "GLOB,...", model.freeze,
                        "parameters that are not trained, as 'conv1.*,layer1.*'"),
      integer_setting("seed", recipe.seed, {0, no_limit}, "of weights, order and dropout"),
  };
}

std::vector<Setting> batch_settings(Recipe& recipe) {
  return {
      integer_setting("batch", recipe.batch, batch_size, "samples in a step, over all ranks"),
      integer_setting("grain", recipe.grain, batch_size,
                      "samples that one worker computes together (default: 32, or the batch)"),
      flag_setting("drop-last", recipe.drop_last, "leave out each epoch's short last batch"),
      replacing<int64_t>(
          number_setting("epochs", recipe.epochs, {0, 1e9, true}, "length of the run (default: 1)"),
          recipe.steps, -1),
      replacing(integer_setting("steps", recipe.steps, step_count, "length of the run, in updates"),
                recipe.epochs, 0.0),
  };
}

struct OptimizerDefaults {
  const char* name;
  double momentum;
  double beta2;  // these two stay unset, at -1, where the rule has none
  double epsilon;
};

// In the order of OptimizerKind.
constexpr OptimizerDefaults optimizers[] = {
    {"sgd", 0, -1, -1},         {"adam", 0, 0.999, 1e-8},      {"adamw", 0, 0.999, 1e-8},
    {"rmsprop", 0, 0.99, 1e-8}, {"rmsprop-tf", 0, 0.9, 1e-10}, {"lars", 0.9, -1, -1},
    {"lamb", 0, 0.999, 1e-6},   {"muon", 0.95, 0.999, 1e-8}};

std::vector<Setting> optimizer_settings(Recipe& recipe) {
  std::vector<std::string> names(std::size(optimizers));
  std::ranges::transform(optimizers, names.begin(), &OptimizerDefaults::name);
  OptimizerRecipe& optimizer = recipe.optimizer;
  return {
      choice_setting("optimizer", optimizer.kind, names, "the update rule"),
      number_setting("momentum", optimizer.momentum, below_one,
                     "for sgd and both rmsprops (default: 0), lars (0.9) and muon (0.95)"),
      flag_setting("nesterov", optimizer.nesterov, "Nesterov momentum, for sgd"),
      number_setting("beta1", optimizer.beta1, below_one, "decay of Adam's mean gradient"),
      number_setting("beta2", optimizer.beta2, below_one,
                     "decay of the mean square (adam: 0.999; rmsprop: 0.99; rmsprop-tf: 0.9)"),
      number_setting("epsilon", optimizer.epsilon, {1e-37, 1e9},
                     "keeps the divisor above 0 (1e-8; lamb: 1e-6; rmsprop-tf: 1e-10)"),
      number_setting("weight-decay", optimizer.weight_decay, not_negative,
                     "added to the gradient; decoupled for adamw, lamb and muon"),
      text_list_setting("no-decay", "GLOB,...", optimizer.no_decay,
                        "parameters without weight decay, as '*.bias,bn*'"),
      number_setting("clip-norm", optimizer.clip_norm, not_negative,
                     "largest norm of the averaged gradient; 0 is none"),
      number_setting(
          "trust-coefficient", optimizer.trust_coefficient, positive,
          "lars: a tensor's step at a rate of 1, as a share of its norm (default: 0.001)"),
      text_list_setting("muon-parameters", "GLOB,...", optimizer.muon_parameters,
                        "muon: the matrices that it updates (default: those of hidden layers)"),
      number_setting("ema-decay", optimizer.ema_decay, below_one,
                     "keeps a moving average of the weights, for validation and all later use"),
      choice_setting("precision", recipe.precision, {"fp32", "tf32", "bf16", "fp16"},
                     "of products and activations; weights and sums stay fp32"),
      number_setting("loss-scale", recipe.loss_scale, {min_loss_scale, 1e30},
                     "fp16: the scale at the start (default: 128)"),
      integer_setting("loss-scale-window", recipe.loss_scale_window, {1, step_count.high},
                      "fp16: clean updates before it doubles (default: 2000)"),
      group_factors_setting("gradient-factor", recipe.gradient_factors,
                            "multiplies some parameters' gradients from a step on"),
      group_factors_setting("lr-factor", recipe.lr_factors, "the same for their learning rate"),
      integer_setting(
          "quantum-bits", recipe.quantum_bits, {8, 100},
          "bits kept below the magnitude of each tensor's gradient; over 43 counts as 43"),
  };
}

std::vector<Setting> lr_settings(LrRecipe& lr) {
  return {
      number_setting("lr", lr.lr, lr_bounds, "learning rate (default: 0.001; rmsprop: 0.01)"),
      choice_setting("lr-schedule", lr.schedule,
                     {"exponential", "piecewise", "cosine", "inverse-sqrt", "linear", "wsd"},
                     "how the rate falls"),
      number_setting("lr-decay", lr.decay, {0, 1, true}, "factor of each decay"),
      number_setting("epochs-per-decay", lr.epochs_per_decay, {0, 1e9, true}, "for exponential"),
      flag_setting("staircase", lr.staircase, "decay in jumps rather than at every step"),
      number_setting("min-lr", lr.min_lr, lr_bounds,
                     "floor of the rate, and the end of cosine, linear and wsd"),
      replacing<int64_t>(
          number_setting("warmup-epochs", lr.warmup_epochs, epoch_count, "linear rise from 0"),
          lr.warmup_steps, -1),
      replacing(integer_setting("warmup-steps", lr.warmup_steps, step_count, "the same in steps"),
                lr.warmup_epochs, -1.0),
      replacing<int64_t>(
          number_setting("cooldown", lr.cooldown, {0, 1},
                         "wsd: the share of the run in which the rate falls (default: 0.2)"),
          lr.cooldown_steps, -1),
      replacing(
          integer_setting("cooldown-steps", lr.cooldown_steps, step_count, "the same in steps"),
          lr.cooldown, -1.0),
      integer_setting("lr-base-batch", lr.base_batch, batch_size,
                      "the batch that --lr was tuned for"),
      choice_setting("lr-scaling", lr.scaling, {"linear", "sqrt", "none"},
                     "how the rate follows batch / lr-base-batch"),
      replacing(number_list_setting("lr-change-epochs", lr.change_epochs, epoch_count,
                                    "where a piecewise rate changes"),
                lr.change_steps, {}),
      replacing(
          integer_list_setting("lr-change-steps", lr.change_steps, step_count, "the same in steps"),
          lr.change_epochs, {}),
      number_list_setting("lr-values", lr.values, lr_bounds,
                          "the rate after each change (default: the last one times --lr-decay)"),
  };
}

void resolve_optimizer(OptimizerRecipe& optimizer) {
  const OptimizerKind kind = optimizer.kind;
  if ((optimizer.is_adam() || kind == OptimizerKind::lamb) && optimizer.momentum > 0) {
    refuse("--momentum has no effect on {}; set it to 0, and use --beta1",
           optimizer.is_adam() ? "Adam" : "LAMB");
  }
  if (optimizer.nesterov && (kind != OptimizerKind::sgd || optimizer.momentum <= 0)) {
    refuse("--nesterov needs --optimizer sgd and a --momentum above 0");
  }
  if (!optimizer.muon_parameters.empty() && kind != OptimizerKind::muon) {
    refuse("--muon-parameters needs --optimizer muon");
  }
  const OptimizerDefaults& defaults = optimizers[static_cast<int>(kind)];
  optimizer.momentum = optimizer.momentum < 0 ? defaults.momentum : optimizer.momentum;
  optimizer.beta2 = optimizer.beta2 < 0 ? defaults.beta2 : optimizer.beta2;
  optimizer.epsilon = optimizer.epsilon < 0 ? defaults.epsilon : optimizer.epsilon;
  if (kind == OptimizerKind::lars && optimizer.trust_coefficient == 0) {
    optimizer.trust_coefficient = 0.001;
  }
  if (!optimizer.averages_weights()) {
    optimizer.ema_decay = -1;
  }
}

void check_loss(const Recipe& recipe) {
  const ModelRecipe& model = recipe.model;
  if (model.loss != Loss::cross_entropy && model.label_smoothing > 0) {
    refuse("--label-smoothing has a meaning only for --loss cross-entropy; set it to 0");
  }
  if (model.loss != Loss::cross_entropy && model.weights_classes() && !model.is_captured()) {
    refuse("--class-weights needs --loss cross-entropy; binary-cross-entropy takes --pos-weight");
  }
  if (model.loss != Loss::binary_cross_entropy && !model.positive_weights.empty() &&
      !model.is_captured()) {
    refuse("--pos-weight needs --loss binary-cross-entropy; cross-entropy takes --class-weights");
  }
  if (!model.class_weights.empty() && std::ranges::max(model.class_weights) == 0) {
    refuse("--class-weights are all 0, which leaves no loss; raise one");
  }
}

void check_piecewise(const LrRecipe& lr) {
  const size_t changes = lr.change_epochs.size() + lr.change_steps.size();
  if (lr.schedule != LrSchedule::piecewise) {
    if (changes > 0 || !lr.values.empty()) {
      refuse("--lr-change-epochs, --lr-change-steps and --lr-values need --lr-schedule piecewise");
    }
    return;
  }
  if (changes == 0) {
    refuse("--lr-schedule piecewise needs --lr-change-epochs or --lr-change-steps, as in 30,60");
  }
  if (!std::ranges::is_sorted(lr.change_epochs) || !std::ranges::is_sorted(lr.change_steps)) {
    refuse("the changes of a piecewise rate must be listed in rising order");
  }
  if (lr.values.empty() && lr.decay == 1) {
    refuse("--lr-schedule piecewise needs --lr-values, or an --lr-decay below 1");
  }
  if (!lr.values.empty() && lr.values.size() != changes) {
    refuse("--lr-values lists {} rates for {} changes; give one for each, after the first --lr",
           lr.values.size(), changes);
  }
}

}  // namespace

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

std::vector<SettingGroup> recipe_settings(Recipe& recipe) {
  return {{"Model", model_settings(recipe)},
          {"Options of single models", architecture_settings(recipe.model)},
          {"Data", data_settings(recipe.data)},
          {"Batch", batch_settings(recipe)},
          {"Optimizer", optimizer_settings(recipe)},
          {"Learning rate", lr_settings(recipe.lr)}};
}

std::string alternative_option(const std::string& name) {
  constexpr std::pair<const char*, const char*> rivals[] = {{"epochs", "steps"},
                                                            {"warmup-epochs", "warmup-steps"},
                                                            {"lr-change-epochs", "lr-change-steps"},
                                                            {"cooldown", "cooldown-steps"},
                                                            {"accumulate", "update-freq"}};
  for (const auto& [one, other] : rivals) {
    if (name == one || name == other) {
      return name == one ? other : one;
    }
  }
  return "";
}

void resolve(Recipe& recipe) {
  recipe.grain = std::min(recipe.grain > 0 ? recipe.grain : default_grain, recipe.batch);
  if (recipe.epochs == 0 && recipe.steps < 0) {
    recipe.epochs = 1;
  }
  check_loss(recipe);
  if (recipe.precision == Precision::fp16) {
    recipe.loss_scale = recipe.loss_scale > 0 ? recipe.loss_scale : 128;
    recipe.loss_scale_window = recipe.loss_scale_window > 0 ? recipe.loss_scale_window : 2000;
  }
  resolve_optimizer(recipe.optimizer);
  if (recipe.lr.lr < 0) {
    recipe.lr.lr = recipe.optimizer.kind == OptimizerKind::rmsprop ? 0.01 : 0.001;
  }
  check_piecewise(recipe.lr);
  if (LrRecipe& lr = recipe.lr;
      lr.schedule == LrSchedule::wsd && lr.cooldown < 0 && lr.cooldown_steps < 0) {
    lr.cooldown = 0.2;
  }
}

std::vector<std::string> ineffective_options(const Recipe& recipe) {
  const LrRecipe& lr = recipe.lr;
  const OptimizerRecipe& optimizer = recipe.optimizer;
  const bool decays = lr.schedule == LrSchedule::exponential ||
                      (lr.schedule == LrSchedule::piecewise && lr.values.empty());
  const std::pair<bool, const char*> cases[] = {
      {lr.scaling == LrScaling::sqrt && lr.base_batch == 0,
       "--lr-scaling has no effect without --lr-base-batch"},
      {!decays && lr.decay != 1, "--lr-decay has no effect on this --lr-schedule"},
      {lr.decay == 1 && lr.epochs_per_decay != 1,
       "--epochs-per-decay has no effect without --lr-decay"},
      {lr.base_batch == 0 && lr.min_lr > lr.lr, "--lr has no effect, because --min-lr is higher"},
      {optimizer.kind == OptimizerKind::sgd && std::max(optimizer.beta2, optimizer.epsilon) >= 0,
       "--beta2 and --epsilon have no effect on --optimizer sgd"},
      {lr.schedule != LrSchedule::wsd && (lr.cooldown >= 0 || lr.cooldown_steps >= 0),
       "--cooldown and --cooldown-steps have an effect only on --lr-schedule wsd"},
      {optimizer.kind != OptimizerKind::lars && optimizer.trust_coefficient > 0,
       "--trust-coefficient has an effect only on --optimizer lars"},
      {(optimizer.kind == OptimizerKind::lars || optimizer.kind == OptimizerKind::muon) &&
           optimizer.momentum == 0,
       "the recipe states --momentum 0, but lars usually has 0.9, and muon 0.95"},
      {optimizer.kind == OptimizerKind::lars && std::max(optimizer.beta2, optimizer.epsilon) >= 0,
       "--beta2 and --epsilon have no effect on --optimizer lars"},
      {!optimizer.has_betas() && optimizer.beta1 != OptimizerRecipe().beta1,
       "--beta1 has an effect only on adam, adamw, lamb and muon; the others take --momentum"},
      {recipe.precision != Precision::fp16 &&
           (recipe.loss_scale > 0 || recipe.loss_scale_window > 0),
       "--loss-scale and --loss-scale-window have an effect only on --precision fp16"},
      {recipe.model.replace_head && recipe.model.init_from.empty(),
       "--replace-head has no effect without --init-from"},
      {recipe.model.loss == Loss::mse && recipe.model.classes > 0,
       "--classes has no effect on --loss mse"},
      {recipe.model.loss == Loss::binary_cross_entropy && recipe.model.classes > 0,
       "--classes has no effect on --loss binary-cross-entropy"}};
  std::vector<std::string> warnings;
  for (const auto& [holds, warning] : cases) {
    if (holds) {
      warnings.emplace_back(warning);
    }
  }
  return warnings;
}

std::vector<OptionValue> recipe_values(const Recipe& recipe) {
  Recipe bound = recipe;
  std::vector<OptionValue> values;
  for (const SettingGroup& group : recipe_settings(bound)) {
    for (const Setting& setting : group.settings) {
      values.push_back({setting.name, setting.print()});
    }
  }
  return values;
}

std::string RecipeChange::text() const {
  const auto shown = [](const std::string& value) { return value.empty() ? "(unset)" : value; };
  return fmt::format("{}: {} -> {}", name, shown(before), shown(after));
}

std::vector<RecipeChange> recipe_changes(const Recipe& before, const Recipe& after) {
  const std::vector<OptionValue> old_values = recipe_values(before);
  const std::vector<OptionValue> new_values = recipe_values(after);
  std::vector<RecipeChange> changes;
  for (size_t i = 0; i < old_values.size(); ++i) {
    if (old_values[i].value != new_values[i].value) {
      changes.push_back({old_values[i].name, old_values[i].value, new_values[i].value});
    }
  }
  return changes;
}

}  // namespace lockstep
