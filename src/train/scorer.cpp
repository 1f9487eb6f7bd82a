#include "lockstep/train/scorer.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "lockstep/backend/sums.hpp"
#include "lockstep/config/validation.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "train/auc.hpp"

namespace lockstep {
namespace {

constexpr int64_t max_auc_scores = int64_t{1} << 28;

// Each column has these totals. Those of the first follow the common ones.
enum ColumnTotal : int64_t { absolute_errors, squared_errors, values, squares, column_totals };

int64_t total_of(int64_t column, ColumnTotal kind) {
  return common_totals + column * column_totals + kind;
}

bool is_for_values(const std::string& metric) {
  return metric == "mae" || metric == "r2";
}

// Empty if the task can have the metric.
std::string objection_to(const std::string& metric, const Scoring& scoring, const DataInfo& data) {
  if (scoring.columns == 0) {
    return scoring.obstacle;
  }
  if (is_for_values(metric)) {
    return scoring.has_values ? "" : "it is for targets that are values, and these are classes";
  }
  if (const int64_t count = top_count(metric); count > 0) {
    return !scoring.has_labels        ? "it needs one class label for each target"
           : count >= scoring.columns ? fmt::format("there are only {} classes", scoring.columns)
                                      : "";
  }
  const Field* targets = find_field(data.schema, scoring.targets_field);
  const bool exceeds_binary = targets != nullptr && (targets->low < 0 || targets->high > 1);
  if (!scoring.has_labels && (!scoring.is_binary || exceeds_binary)) {
    return "it is for classes, and these targets are values";
  }
  if (metric == "auc" &&
      data.samples > max_auc_scores / scoring.rows_per_sample / scoring.columns) {
    return fmt::format("it keeps every score, and this data has more than the limit of {}",
                       count_text(max_auc_scores));
  }
  return "";
}

}  // namespace

void check_measures(const Measures& measures, const Scoring& scoring, const DataInfo& data) {
  for (const std::string& metric : measures.metrics) {
    if (const std::string objection = objection_to(metric, scoring, data); !objection.empty()) {
      refuse("the metric {} cannot be measured here: {}. Leave it out", metric, objection);
    }
  }
  if (measures.confusion && (!scoring.has_labels || scoring.columns > max_confusion_classes)) {
    refuse("--confusion needs labels of at most {} classes; leave it out",
           count_text(max_confusion_classes));
  }
}

Scorer::Scorer(Measures measures, Scoring scoring)
    : measures_(std::move(measures)), scoring_(std::move(scoring)) {
  const int64_t columns = scoring_.columns;
  // A single logit tells two classes apart.
  const int64_t classes = std::max<int64_t>(columns, 2);
  label_ranks_ = hits_ = labelled_ = predicted_ = std::vector<uint64_t>(classes);
  confusion_.resize(measures_.confusion ? classes * classes : 0);
  if (wants("mae") || wants("r2")) {
    total_words_.resize(total_of(columns, absolute_errors) * total_words);
  }
  if (wants("auc")) {
    positives_.resize(columns);
    negatives_.resize(columns);
  }
}

bool Scorer::wants(const std::string& metric) const {
  return std::ranges::count(measures_.metrics, metric) > 0;
}

void Scorer::add(const Tensor& scores, const Tensor& targets) {
  const int64_t columns = scoring_.columns;
  for (int64_t row = 0; row < scores.shape[0]; ++row) {
    const int64_t label = scoring_.has_labels ? targets.as<int32_t>()[row] : 0;
    if (scoring_.has_labels && (label < 0 || label >= columns || label == scoring_.ignored_label)) {
      continue;
    }
    const std::span<const float> own = scores.as<float>().subspan(row * columns, columns);
    ++rows_;
    // A logit of minus infinity only masks its class.
    if (std::ranges::any_of(own, [](float score) { return !(score < INFINITY); }) ||
        (scoring_.has_labels && std::isinf(std::ranges::max(own)))) {
      ++rows_with_nan_;
    } else if (scoring_.has_labels) {
      add_labelled(own, label);
    } else {
      const std::span<const float> wanted = targets.as<float>().subspan(row * columns, columns);
      add_binary(own, wanted);
      add_values(own, wanted);
    }
  }
}

void Scorer::count(int64_t of_class, bool is_true, bool is_predicted) {
  hits_[of_class] += is_true && is_predicted ? 1 : 0;
  labelled_[of_class] += is_true ? 1 : 0;
  predicted_[of_class] += is_predicted ? 1 : 0;
}

// Of equal scores the first is the better, as for the accuracy.
void Scorer::add_labelled(std::span<const float> scores, int64_t label) {
  int64_t rank = 0;
  for (int64_t k = 0; k < std::ssize(scores); ++k) {
    rank += scores[k] > scores[label] || (scores[k] == scores[label] && k < label) ? 1 : 0;
  }
  ++label_ranks_[rank];
  const int64_t prediction = std::ranges::max_element(scores) - scores.begin();
  count(label, true, prediction == label);
  count(prediction, false, prediction != label);
  if (measures_.confusion) {
    ++confusion_[label * std::ssize(scores) + prediction];
  }
  if (!positives_.empty()) {
    const std::vector<float> ordered =
        scoring_.has_probabilities ? std::vector(scores.begin(), scores.end()) : log_odds(scores);
    for (int64_t k = 0; k < std::ssize(scores); ++k) {
      (k == label ? positives_ : negatives_)[k].push_back(ordered[k]);
    }
  }
}

void Scorer::add_binary(std::span<const float> scores, std::span<const float> targets) {
  for (int64_t k = 0; k < std::ssize(scores); ++k) {
    const bool is_true = targets[k] >= 0.5F;
    const bool is_predicted = scores[k] > (scoring_.has_probabilities ? 0.5F : 0.0F);
    count(k, is_true, is_predicted);
    if (scores.size() == 1) {
      count(1, !is_true, !is_predicted);
    }
    if (!positives_.empty()) {
      (is_true ? positives_ : negatives_)[k].push_back(scores[k]);
    }
  }
}

void Scorer::add_values(std::span<const float> scores, std::span<const float> targets) {
  const auto add_word = [&](int64_t word, uint64_t amount) { total_words_[word] += amount; };
  for (int64_t k = 0; k < std::ssize(scores) && !total_words_.empty(); ++k) {
    const double target = targets[k];
    const double error = scores[k] - target;
    add_to_total(total_of(k, absolute_errors), std::abs(error), add_word);
    add_to_total(total_of(k, squared_errors), error * error, add_word);
    add_to_total(total_of(k, values), target, add_word);
    add_to_total(total_of(k, squares), target * target, add_word);
  }
}

// F1 or the intersection over the union. A class that is neither a label nor predicted is left
// out, but each of several binary labels counts.
double Scorer::mean_overlap(bool is_f1) const {
  const bool counts_all = !scoring_.has_labels && scoring_.columns > 1;
  double sum = 0;
  double classes = 0;
  for (size_t k = 0; k < hits_.size(); ++k) {
    const auto both = static_cast<double>(hits_[k]);
    const auto each = static_cast<double>(labelled_[k] + predicted_[k]);
    sum += each == 0 ? 0 : is_f1 ? 2 * both / each : both / (each - both);
    classes += each > 0 || counts_all ? 1 : 0;
  }
  return sum / classes;
}

double Scorer::mean_r2() const {
  double sum = 0;
  for (int64_t k = 0; k < scoring_.columns; ++k) {
    const auto total = [&](ColumnTotal kind) {
      return read_total(total_words_.data(), total_of(k, kind));
    };
    const double spread =
        total(squares) - total(values) * total(values) / static_cast<double>(rows_);
    const bool is_constant = spread <= 1e-15 * total(squares);  // but for the rounding
    const double error = total(squared_errors);
    sum += is_constant ? (error == 0 ? 1 : 0) : 1 - error / spread;
  }
  return sum / static_cast<double>(scoring_.columns);
}

double Scorer::value_of(const std::string& metric, World& world) const {
  const auto rows = static_cast<double>(rows_);
  const bool has_overflowed =
      is_for_values(metric) && read_total(total_words_.data(), not_finite_total) > 0;
  if (rows_ == 0 || rows_with_nan_ > 0 || has_overflowed) {
    return NAN;
  }
  if (metric == "auc") {
    return mean_auc(world, positives_, negatives_);
  }
  if (metric == "r2") {
    return mean_r2();
  }
  if (metric == "mae") {
    double sum = 0;
    for (int64_t k = 0; k < scoring_.columns; ++k) {
      sum += read_total(total_words_.data(), total_of(k, absolute_errors));
    }
    return sum / rows / static_cast<double>(scoring_.columns);
  }
  if (const int64_t count = top_count(metric); count > 0) {
    const auto first = label_ranks_.begin();
    return static_cast<double>(std::accumulate(first, first + count, uint64_t{0})) / rows;
  }
  return mean_overlap(metric == "f1");
}

void Scorer::finish(World& world, Evaluation& evaluation) {
  world.sum({&rows_, 1});
  world.sum({&rows_with_nan_, 1});
  for (auto* words : {&label_ranks_, &hits_, &labelled_, &predicted_, &confusion_, &total_words_}) {
    world.sum(*words);
  }
  for (const std::string& metric : measures_.metrics) {
    evaluation.metrics.push_back({metric, {value_of(metric, world)}});
  }
  for (auto row = confusion_.begin(); row != confusion_.end(); row += scoring_.columns) {
    evaluation.confusion.emplace_back(row, row + scoring_.columns);
  }
}

}  // namespace lockstep
