#pragma once

#include <functional>
#include <memory>

#include "lockstep/generate/generate.hpp"
#include "lockstep/graph/graph.hpp"
#include "lockstep/models/decoding.hpp"

// What sampling and beam search share. A search is to decoding what a grain is to training: it is
// cut without a look at the layout and runs alone, so its text is the same wherever it runs.

namespace lockstep {

struct GraphCall {
  std::vector<int64_t> key;  // equal for equal graphs
  std::function<Graph()> graph;
  const Grain* inputs = nullptr;
};

// Writes some texts, by one call of a graph after another.
class Search {
 public:
  virtual ~Search() = default;

  virtual GraphCall next_call() = 0;
  // Returns whether it needs another call.
  virtual bool take(std::vector<Tensor> outputs) = 0;
  virtual std::vector<std::string> texts() const = 0;
};

// The texts of all searches, in order. Collective.
std::vector<std::string> run_searches(const RankContext& context, int64_t count,
                                      const std::function<std::unique_ptr<Search>(int64_t)>& start);

// The inputs of a decoding graph, with the keys and values of the tokens so far.
class DecoderInputs {
 public:
  DecoderInputs(const TextRecipe& text, int64_t rows);

  int64_t length() const { return length_; }
  void forget() { length_ = 0; }

  // Sets the next tokens, {rows, any count}.
  DecodingShape offer(std::span<const int32_t> tokens);
  // Takes the graph's outputs. Row r then goes on from row parents[r].
  void keep(const std::vector<Tensor>& outputs, const std::vector<int64_t>& parents);

  Grain grain;  // a caller may append further inputs

 private:
  static constexpr int64_t first_past_input = 3;

  int64_t width_;
  int64_t length_ = 0;
  DecodingShape shape_;
};

}  // namespace lockstep
