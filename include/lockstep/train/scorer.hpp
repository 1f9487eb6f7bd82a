#pragma once

#include <string>
#include <vector>

#include "lockstep/comm/world.hpp"
#include "lockstep/data/dataset.hpp"
#include "lockstep/nn/model.hpp"

namespace lockstep {

// What to measure beside the loss and the model's own metrics.
struct Measures {
  std::vector<std::string> metrics;  // as --metrics names them
  bool confusion = false;

  bool any() const { return confusion || !metrics.empty(); }
};

inline constexpr int64_t max_confusion_classes = 4096;

// Refuses a metric that the task cannot have, or that is too large to compute on this data.
void check_measures(const Measures& measures, const Scoring& scoring, const DataInfo& data);

// The metrics of a whole set, as scikit-learn defines them. They come from counts and
// order-independent sums, so no layout changes a bit.
class Scorer {
 public:
  Scorer(Measures measures, Scoring scoring);

  // The outputs of a grain of Mode::score.
  void add(const Tensor& scores, const Tensor& targets);
  // Adds the results of all ranks to `evaluation`. Collective.
  void finish(World& world, Evaluation& evaluation);

 private:
  bool wants(const std::string& metric) const;
  void add_labelled(std::span<const float> scores, int64_t label);
  void add_binary(std::span<const float> scores, std::span<const float> targets);
  void add_values(std::span<const float> scores, std::span<const float> targets);
  void count(int64_t of_class, bool is_true, bool is_predicted);
  double value_of(const std::string& metric, World& world) const;
  double mean_overlap(bool is_f1) const;
  double mean_r2() const;

  Measures measures_;
  Scoring scoring_;
  uint64_t rows_ = 0;
  uint64_t rows_with_nan_ = 0;
  std::vector<uint64_t> label_ranks_;  // how often the label had the best score, the second, ...
  std::vector<uint64_t> hits_;         // these three are by class
  std::vector<uint64_t> labelled_;
  std::vector<uint64_t> predicted_;
  std::vector<uint64_t> confusion_;
  std::vector<uint64_t> total_words_;  // for mae and r2; see backend/sums.hpp
  // For auc, by class: this rank's scores of the rows that have the class, and of the others.
  std::vector<std::vector<float>> positives_;
  std::vector<std::vector<float>> negatives_;
};

}  // namespace lockstep
