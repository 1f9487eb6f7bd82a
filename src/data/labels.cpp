// A Source's class labels: from what each file stores to the model's class indices.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "data/source.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// Whether each class is named after its label, as the folders "0" to "9" are.
bool are_own_labels(const std::vector<std::string>& classes, int64_t label) {
  return std::ranges::all_of(classes,
                             [&](const auto& name) { return name == std::to_string(label++); });
}

// What `pack` has subtracted from a file's labels.
double applied_offset(const FileContents& contents) {
  return static_cast<double>(original_of(contents, targets_field).label_offset);
}

// `pack` subtracts the offset from every label, and writes one that it knows to be void as -1.
bool is_void_label(double label, const Field& field, const FileContents& contents) {
  const int64_t subtracted = contents.is_offset_applied ? field.label_offset : 0;
  return field.void_label && (label == static_cast<double>(*field.void_label - subtracted) ||
                              (label == -1 && subtracted == field.label_offset));
}

}  // namespace

// Each file numbers its class names in its own way. The classes are numbered by the model's list if
// there is one, and else by the sorted union of the names.
void Source::resolve_class_names(const DataRequest& request) {
  std::set<std::string> found;
  for (const Shard& shard : shards_) {
    if (shard.contents.class_names.empty() != shards_[0].contents.class_names.empty()) {
      refuse("of {} and {}, one names its classes and the other numbers them",
             shards_[0].rows[0].place(), shard.rows[0].place());
    }
    found.insert(shard.contents.class_names.begin(), shard.contents.class_names.end());
  }
  std::vector<std::string>& names = info_.fields.back().classes;
  names = class_names(request.schema);
  const bool model_has_names = !names.empty();
  if (model_has_names && found.empty() && info_.one_hot_width == 1 && info_.synthetic_key.empty()) {
    match_numbers_to_names();
  }
  if (model_has_names && found.empty() && request.is_from_other_run && classes_ == 0 &&
      class_of_number_.empty() && !are_own_labels(names, info_.fields.back().label_offset)) {
    refuse(
        "{} numbers its classes, but the weights were trained on {}; give --classes {} if the "
        "labels count these in order, or for other classes --init-from with --replace-head",
        request.recipe.path, name_list(names), names.size());
  }
  if (names.empty()) {
    names.assign(found.begin(), found.end());
    sort_class_names(names);
  }
  // If the model has no names, a set that lacks a class would be numbered differently from it.
  const bool must_be_complete = request.use == DataUse::evaluation && !model_has_names;
  if (classes_ > 0 && !found.empty() &&
      (must_be_complete ? std::ssize(names) != classes_ : std::ssize(names) > classes_)) {
    refuse("{} has {} ({}), but the model has {}", request.recipe.path,
           counted(std::ssize(names), "class"), name_list(names), classes_);
  }
  std::map<std::string, int32_t> index;
  for (const std::string& name : names) {
    index.emplace(name, static_cast<int32_t>(index.size()));
  }
  for (Shard& shard : shards_) {
    for (const std::string& name : shard.contents.class_names) {
      if (!index.contains(name)) {
        refuse("{} has the class {}, which the model was not trained on; its classes are {}{}",
               shard.rows[0].place(), excerpt(name), name_list(names),
               request.use == DataUse::training
                   ? ". For other classes, start a new run with --init-from and --replace-head"
                   : "");
      }
      shard.class_of_label.push_back(index[name]);
    }
  }
}

// For a model whose classes are the folders 1, 2 and 5, the label 2 is the folder of that name.
// That holds if every label names a class. Otherwise the labels count the classes in order.
void Source::match_numbers_to_names() {
  const std::vector<std::string>& names = info_.fields.back().classes;
  std::map<double, int32_t> classes;
  for (int32_t index = 0; index < std::ssize(names); ++index) {
    int64_t number = 0;
    const char* end = names[index].data() + names[index].size();
    if (std::from_chars(names[index].data(), end, number).ptr == end) {
      classes.emplace(static_cast<double>(number), index);
    }
  }
  constexpr int64_t chunk_rows = 1 << 16;
  for (const Shard& shard : shards_) {
    const Rows& labels = shard.rows.back();
    for (int64_t first = 0; first < labels.count(); first += chunk_rows) {
      const int64_t count = std::min(chunk_rows, labels.count() - first);
      for (const double label : read_decoded<double>(labels, first, count)) {
        if (is_void_label(label, info_.fields.back(), shard.contents)) {
          continue;
        }
        if (std::isnan(label) || !classes.contains(label + applied_offset(shard.contents))) {
          return;
        }
      }
    }
  }
  class_of_number_ = std::move(classes);
}

// `stored` is a row's target: one-hot, an index into the file's class names, or a plain label.
int32_t Source::label_of(const Shard& shard, int64_t row, std::span<const double> stored) const {
  const auto place = [&] { return this->place(shard.rows.size() - 1, shard.first + row); };
  const Field& field = info_.fields.back();
  const bool is_one_hot = stored.size() > 1;
  const bool is_named = !is_one_hot && !shard.class_of_label.empty();
  const auto one = std::ranges::find(stored, 1);
  if (is_one_hot &&
      (one == stored.end() || std::ranges::count(stored, 0) != std::ssize(stored) - 1)) {
    refuse(
        "{}: the {} targets are not one-hot (a single 1 among zeros); for regression use --loss "
        "mse",
        place(), stored.size());
  }
  const double value = is_one_hot ? static_cast<double>(one - stored.begin()) : stored[0];
  if (!is_one_hot && !is_named && is_void_label(value, field, shard.contents)) {
    return -1;
  }
  if (!class_of_number_.empty()) {
    return class_of_number_.at(value + applied_offset(shard.contents));
  }
  const bool is_plain = !is_one_hot && !is_named && !shard.contents.is_offset_applied;
  const int64_t offset = is_plain ? field.label_offset : 0;
  const int64_t model_classes = classes_ > 0 ? classes_ : max_classes;
  const int64_t classes = is_named ? std::ssize(shard.class_of_label) : model_classes;
  if (!std::isfinite(value) || value != std::trunc(value)) {
    refuse("{}: the label is {}, but must be a whole number{}", place(), value,
           std::isfinite(value) ? "; for regression use --loss mse" : "");
  }
  const double label = value - static_cast<double>(offset);
  if (label < 0) {
    refuse(
        "{}: the label is {}, but labels start at {}; give the lowest label as --label-offset, "
        "or as --void-label if it marks samples without a class",
        place(), value, offset);
  }
  if (label >= static_cast<double>(classes)) {
    refuse("{}: the label is {}, but {} have the labels {} to {}; {}", place(), value,
           counted(classes, "class"), offset, offset + classes - 1,
           offset == 0 ? "if the labels start at 1, pass --label-offset 1, or else check --classes"
                       : "check --label-offset and --classes");
  }
  const auto index = static_cast<int32_t>(label);
  return is_named ? shard.class_of_label[index] : index;
}

}  // namespace lockstep::data
