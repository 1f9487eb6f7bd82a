#include "generate/decoding.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

namespace lockstep {
namespace {

constexpr int64_t min_cache_tokens = 16;

using Programs = std::map<std::vector<int64_t>, std::unique_ptr<Program>>;  // by GraphCall::key

// Runs this rank's searches, context.grains_in_flight at a time; if that is 0, the first program
// sets it. Returns each search's texts, as tensors for gather_outputs().
GrainOutputs run_own_searches(RankContext& context, Programs& programs, Range own,
                              const SearchFactory& start) {
  GrainOutputs outputs(own.count);
  GrainOutputs texts(own.count);
  std::map<int64_t, std::unique_ptr<Search>> active;  // by index in `own`
  for (int64_t next = 0; next < own.count || !active.empty();) {
    while (next < own.count &&
           std::ssize(active) < std::max<int64_t>(context.grains_in_flight, 1)) {
      active[next] = start(own.first + next);
      ++next;
    }
    context.world.heartbeat();
    std::vector<GrainJob> jobs;
    for (const auto& [index, search] : active) {
      const GraphCall call = search->next_call();
      std::unique_ptr<Program>& program = programs[call.key];
      if (!program) {
        program = context.device.compile(call.graph());
      }
      if (context.grains_in_flight == 0) {
        context.grains_in_flight = program->default_grains_in_flight();
      }
      jobs.push_back({program.get(), call.inputs, &outputs[index]});
    }
    context.device.run(jobs);
    for (auto& [index, search] : active) {
      if (!search->consume(std::exchange(outputs[index], {}))) {
        for (const std::string& text : search->texts()) {
          const std::span<const std::byte> bytes = std::as_bytes(std::span(text));
          texts[index].push_back({DType::u8, {std::ssize(text)}, {bytes.begin(), bytes.end()}});
        }
        search.reset();
      }
    }
    std::erase_if(active, [](const auto& entry) { return !entry.second; });
  }
  return texts;
}

}  // namespace

// Searches are distributed in rounds, so that no rank waits long for another.
std::vector<std::string> run_searches(RankContext context, int64_t count,
                                      const SearchFactory& start) {
  const int64_t round = std::max<int64_t>(context.grains_in_flight, 64) * context.world.size();
  Programs programs;
  std::vector<std::string> texts;
  context.device.begin({.sums_gradients = false});
  for (int64_t first = 0; first < count; first += round) {
    Range own =
        even_range(std::min(round, count - first), context.world.size(), context.world.rank());
    own.first += first;
    const GrainOutputs own_texts = run_own_searches(context, programs, own, start);
    for (const std::vector<Tensor>& some : gather_outputs(context.world, own_texts)) {
      for (const Tensor& text : some) {
        texts.emplace_back(text.as<char>().begin(), text.as<char>().end());
      }
    }
  }
  context.device.finish();
  return texts;
}

DecoderInputs::DecoderInputs(const TextRecipe& text, int64_t rows)
    : width_(text.width), shape_{rows, 0, min_cache_tokens} {
  grain.span.samples = rows;
  grain.inputs.assign(first_cache_input + 2 * text.layers,
                      Tensor::zeros(DType::f32, {rows, min_cache_tokens, width_}));
}

DecodingShape DecoderInputs::set_tokens(std::span<const int32_t> tokens) {
  shape_.tokens = std::ssize(tokens) / shape_.rows;
  Tensor ids = Tensor::zeros(DType::i32, {shape_.rows, shape_.tokens});
  Tensor positions = ids;
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    ids.as<int32_t>()[i] = tokens[i];
    positions.as<int32_t>()[i] = static_cast<int32_t>(length_ + i % shape_.tokens);
  }
  Tensor mask = Tensor::zeros(DType::f32, {1, 1, 1, shape_.past + shape_.tokens});
  std::ranges::fill(mask.as<float>().subspan(length_, shape_.past - length_), masked_score);
  grain.inputs[0] = std::move(ids);
  grain.inputs[1] = std::move(positions);
  grain.inputs[2] = std::move(mask);
  return shape_;
}

// The cache's capacity doubles when it is full, so a search needs few distinct graphs.
void DecoderInputs::append_to_cache(const std::vector<Tensor>& outputs,
                                    const std::vector<int64_t>& parents) {
  const int64_t needed = length_ + shape_.tokens;
  const int64_t capacity =
      std::max(shape_.past, static_cast<int64_t>(std::bit_ceil<uint64_t>(needed)));
  for (size_t i = 1; i < outputs.size(); ++i) {
    Tensor& past = grain.inputs[first_cache_input + i - 1];
    if (shape_.rows > 1 || capacity > shape_.past) {
      Tensor moved = Tensor::zeros(DType::f32, {shape_.rows, capacity, width_});
      for (int64_t row = 0; row < shape_.rows; ++row) {
        std::copy_n(&past.as<float>()[parents[row] * shape_.past * width_], length_ * width_,
                    &moved.as<float>()[row * capacity * width_]);
      }
      past = std::move(moved);
    }
    const int64_t new_floats = shape_.tokens * width_;
    for (int64_t row = 0; row < shape_.rows; ++row) {
      std::copy_n(&outputs[i].as<float>()[parents[row] * new_floats], new_floats,
                  &past.as<float>()[(row * capacity + length_) * width_]);
    }
  }
  length_ = needed;
  shape_.past = capacity;
}

}  // namespace lockstep
