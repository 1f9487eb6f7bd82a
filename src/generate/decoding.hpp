#pragma once

#include <functional>
#include <memory>

#include "lockstep/generate/generate.hpp"
#include "lockstep/graph/graph.hpp"
#include "lockstep/models/decoding.hpp"

// What sampling and beam search share. A Search is to decoding what a grain is to training: its
// inputs do not depend on the layout and it runs on its own, so its text is the same on any rank.

namespace lockstep {

struct GraphCall {
  std::vector<int64_t> key;  // identifies the graph in the cache of compiled programs
  std::function<Graph()> graph;
  const Grain* inputs = nullptr;
};

// Generates one or more texts by a sequence of graph calls.
class Search {
 public:
  virtual ~Search() = default;

  virtual GraphCall next_call() = 0;
  // Receives the outputs of that call. Returns whether another call is needed.
  virtual bool consume(std::vector<Tensor> outputs) = 0;
  virtual std::vector<std::string> texts() const = 0;
};

using SearchFactory = std::function<std::unique_ptr<Search>(int64_t index)>;

// The texts of all searches, in order. Collective.
std::vector<std::string> run_searches(RankContext context, int64_t count,
                                      const SearchFactory& start);

// The inputs of a decoding graph, which include the KV cache.
class DecoderInputs {
 public:
  DecoderInputs(const TextRecipe& text, int64_t rows);

  int64_t length() const { return length_; }  // the tokens in the cache
  void clear_cache() { length_ = 0; }

  // Sets the next tokens, {rows, any count}.
  DecodingShape set_tokens(std::span<const int32_t> tokens);
  // Appends the graph's new keys and values. Row r then continues the sequence of row parents[r].
  void append_to_cache(const std::vector<Tensor>& outputs, const std::vector<int64_t>& parents);

  Grain grain;  // a caller may append further inputs

 private:
  static constexpr int64_t first_cache_input = 3;  // after the tokens, positions and mask

  int64_t width_;
  int64_t length_ = 0;
  DecodingShape shape_;
};

}  // namespace lockstep
