#include "lockstep/config/augmentation.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"

namespace lockstep {
namespace {

using Crop = Augmentation::Crop;

// An item of --augment: NAME, NAME:AMOUNT or NAME:AMOUNT:AMOUNT.
class AugmentItem {
 public:
  explicit AugmentItem(const std::string& text) : parts_(split(text, ':')) {
    const std::vector<std::string> names = {
        "none",         "flip",   "vflip",       "dflip", "rot90", "crop",  "pad-crop",
        "resized-crop", "jitter", "randaugment", "erase", "mixup", "cutmix"};
    name = names[parse_choice("augment", parts_.empty() ? "" : parts_[0], names)];
  }

  // Each takes the next amount.
  double number(double usual, Bounds bounds) {
    return ++taken_ < parts_.size() ? parse_number("augment " + name, parts_[taken_], bounds)
                                    : usual;
  }
  int64_t integer(int64_t usual, Bounds bounds) {
    return ++taken_ < parts_.size() ? parse_integer("augment " + name, parts_[taken_], bounds)
                                    : usual;
  }

  void refuse_further_amounts() const {
    if (parts_.size() > taken_ + 1) {
      refuse(
          "--augment has '{}', but {} takes {}", join(parts_, ":"), name,
          taken_ == 0 ? "no amount" : "at most " + counted(static_cast<int64_t>(taken_), "amount"));
    }
  }

  std::string name;

 private:
  std::vector<std::string> parts_;
  size_t taken_ = 0;
};

void add_augmentation(Augmentation& all, AugmentItem item) {
  constexpr Bounds share = {0, 1, true};
  constexpr Bounds alpha = {1e-3, 1e3};
  const std::string& name = item.name;
  if (name.ends_with("crop") && all.crop != Crop::centre) {
    refuse("--augment has two crops; keep one of crop, pad-crop and resized-crop");
  }
  all.flip |= name == "flip";
  all.flips_vertically |= name == "vflip";
  all.flips_depth |= name == "dflip";
  all.turns |= name == "rot90";
  if (name == "crop" || name == "pad-crop") {
    all.crop = Crop::random;
    all.padding = name == "crop" ? 0 : item.integer(4, {0, 1024});
  } else if (name == "resized-crop") {
    all.crop = Crop::resized;
    all.min_area = item.number(all.min_area, share);
  } else if (name == "randaugment") {
    all.rand_magnitude = item.integer(9, {0, 30});
    all.rand_ops = item.integer(2, {1, 16});
  } else if (name == "jitter") {
    all.jitter = item.number(0.4, {0, 1});
    all.hue = item.number(0, {0, 0.5});
  } else if (name == "erase") {
    all.erasing = item.number(0.5, share);
  } else if (name == "mixup") {
    all.mixup = item.number(0.2, alpha);
  } else if (name == "cutmix") {
    all.cutmix = item.number(1, alpha);
  }
  item.refuse_further_amounts();
}

std::string augmentation_text(const Augmentation& all) {
  const std::pair<bool, std::string> items[] = {
      {all.crop == Crop::resized, "resized-crop:" + number_text(all.min_area)},
      {all.crop == Crop::random,
       all.padding > 0 ? fmt::format("pad-crop:{}", all.padding) : "crop"},
      {all.flip, "flip"},
      {all.flips_vertically, "vflip"},
      {all.flips_depth, "dflip"},
      {all.turns, "rot90"},
      {all.rand_ops > 0, fmt::format("randaugment:{}:{}", all.rand_magnitude, all.rand_ops)},
      {all.jitter > 0 || all.hue > 0,
       fmt::format("jitter:{}:{}", number_text(all.jitter), number_text(all.hue))},
      {all.erasing > 0, "erase:" + number_text(all.erasing)},
      {all.mixup > 0, "mixup:" + number_text(all.mixup)},
      {all.cutmix > 0, "cutmix:" + number_text(all.cutmix)}};
  std::vector<std::string> chosen;
  for (const auto& [is_on, text] : items) {
    if (is_on) {
      chosen.push_back(text);
    }
  }
  return join(chosen, ",");
}

}  // namespace

Setting augment_setting(Augmentation& field) {
  const auto parse = [&field](const std::string& text) {
    field = {};
    for (const std::string& item : split(text, ',')) {
      add_augmentation(field, AugmentItem(item));
    }
  };
  return {"augment", "NAME,...",
          "for training: one of crop, pad-crop[:PIXELS] and resized-crop[:AREA]; flip, vflip, "
          "dflip, rot90, randaugment[:MAGNITUDE[:OPS]], jitter[:STRENGTH[:HUE]], erase[:P], "
          "mixup[:ALPHA], cutmix[:ALPHA]",
          parse, [&field] { return augmentation_text(field); }};
}

}  // namespace lockstep
