#include "backend/cpu/accumulator.hpp"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <thread>

#include "backend/cpu/simd.hpp"
#include "lockstep/backend/sums.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"

namespace lockstep::cpu {
namespace {

// Returns the largest magnitude's bits.
uint32_t add_quanta(const float* __restrict gradient, uint64_t* __restrict quanta, int64_t count,
                    double inverse_quantum) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, magnitude_bits(gradient[i]));
    quanta[i] += to_quanta(gradient[i], inverse_quantum);
  }
  return largest;
}

// from_quanta() for vectors, which before AVX-512 cannot convert 64-bit integers. Each half goes
// into the low bits of a double, and only the last addition rounds, as the cast would.
float from_halves(uint64_t quanta, double quantum) {
  constexpr double high_shift = 0x1p84 + 0x1p63;
  constexpr double low_shift = 0x1p52;
  const auto high = same_bits<double>((quanta >> 32) ^ same_bits<uint64_t>(high_shift));
  const auto low = same_bits<double>((quanta & 0xffffffffU) | same_bits<uint64_t>(low_shift));
  return static_cast<float>((high - (high_shift + low_shift) + low) * quantum);
}

// Element i always goes to lane i % 32, and the lanes are added in order.
double sum_of_squares(const float* values, int64_t count) {
  constexpr int lanes = 32;
  static_assert(alignment_bytes / sizeof(float) % lanes == 0,
                "tensors are padded to a multiple of the lanes");
  double sums[lanes] = {};
  for (int64_t first = 0; first < count; first += lanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < lanes; ++lane) {
      const double value = values[first + lane];
      sums[lane] += value * value;
    }
  }
  return std::accumulate(sums, sums + lanes, 0.0);
}

// Divides the chunks of an array among the workers.
template <class Body>
void for_each_chunk(Workers& workers, int64_t floats, Body body) {
  constexpr int64_t chunk = Accumulator::chunk_floats;
  workers.for_each(ceil_div(floats, chunk), [&](int64_t index, int /*worker*/) {
    body(Range{index * chunk, std::min(chunk, floats - index * chunk)});
  });
}

}  // namespace

void Accumulator::ChunkLock::lock() {
  while (is_held.exchange(true, std::memory_order_acquire)) {
    std::this_thread::yield();
  }
}

Accumulator::Accumulator(const ModelSpec& spec, const StateLayout& layout, World& world,
                         Workers& workers)
    : layout_(layout),
      world_(world),
      workers_(workers),
      quantum_by_parameter_(spec.parameters.size()),
      chunks_(parameter_chunks(spec)),
      summed_(layout.sharding() == Sharding::full ? layout.own() : Range{0, spec.parameter_floats}),
      quanta_(summed_.count),
      gradient_(layout.own().count),
      chunk_locks_(ceil_div(spec.parameter_floats, chunk_floats)),
      chunk_squares_(chunks_.size()),
      tensor_squares_(spec.parameters.size()),
      largest_(spec.parameters.size()),
      totals_(spec.totals * total_words) {
  for (const TensorSpec& parameter : spec.parameters) {
    edges_.push_back(parameter.offset);
    targets_.push_back(layout.sharding() == Sharding::full ? nullptr : quanta() + parameter.offset);
  }
  edges_.push_back(spec.parameter_floats);
}

void Accumulator::clear(const StepConstants& constants) {
  for (size_t i = 0; i < quantum_by_parameter_.size(); ++i) {
    quantum_by_parameter_[i] = constants.quantum(i);
  }
  sealed_from_ = INT64_MAX;
  std::ranges::fill(largest_, 0);
  std::ranges::fill(totals_.span(), 0);
  digest_ = 0;
  // sum_squares() clears the quanta, so this is needed only after a pass that was never reduced.
  if (holds_quanta_.exchange(false)) {
    clear_quanta(summed_);
  }
}

void Accumulator::clear_quanta(Range range) {
  uint64_t* words = quanta() + (range.first - summed_.first);
  for_each_chunk(workers_, range.count,
                 [&](Range chunk) { std::fill_n(words + chunk.first, chunk.count, 0); });
}

void Accumulator::use_windows(const BucketPlan& plan, std::byte* arena) {
  for (size_t i = 0; i < plan.window_origins.size(); ++i) {
    const int64_t offset = plan.window_origins[i] + edges_[i] * byte_size(DType::i64);
    targets_[i] = reinterpret_cast<uint64_t*>(arena + offset);
  }
}

float* Accumulator::lend_quanta() {
  holds_quanta_ = true;
  return reinterpret_cast<float*>(quanta());
}

void Accumulator::add_gradient(const AddGradient& place, const float* gradient, int64_t count) {
  const Stopwatch stopwatch;
  const uint32_t largest = add_range(place.parameter, place.offset, gradient, count);
  record_addition(place.parameter, largest, stopwatch.seconds());
}

void Accumulator::add_rows(const AddGradient& place, std::span<const int32_t> rows,
                           const float* gradient, int64_t width) {
  const Stopwatch stopwatch;
  uint32_t largest = 0;
  for (const int32_t row : rows) {
    largest =
        std::max(largest, add_range(place.parameter, place.offset + row * width, gradient, width));
    gradient += width;
  }
  record_addition(place.parameter, largest, stopwatch.seconds());
}

// The quanta are integers, so the order of workers and of chunks cannot change their sums.
uint32_t Accumulator::add_range(int parameter, int64_t offset, const float* gradient,
                                int64_t count) {
  if (offset + count > sealed_from_.load(std::memory_order_relaxed)) {
    fail("a kernel added to a gradient that had left for the other ranks; this is a bug");
  }
  const int64_t first_chunk = offset / chunk_floats;
  const int64_t chunks = ceil_div(offset + count, chunk_floats) - first_chunk;
  // Workers reach a tensor at about the same time. So that they do not queue, each begins at
  // another chunk: steps of the golden ratio spread any number of them evenly.
  const uint32_t phase = chunks > 2 ? long_additions_++ * 0x9e3779b9U : 0;
  const int64_t start = (phase * chunks) >> 32;
  const double inverse = 1 / quantum_by_parameter_[parameter];
  uint32_t largest = 0;
  for (int64_t i = 0; i < chunks; ++i) {
    const int64_t chunk = first_chunk + (start + i) % chunks;
    const int64_t first = std::max(offset, chunk * chunk_floats);
    const int64_t end = std::min(offset + count, (chunk + 1) * chunk_floats);
    const std::lock_guard lock(chunk_locks_[chunk]);
    vectorised([=, &largest, quanta = targets_[parameter] + (first - edges_[parameter])] {
      largest =
          std::max(largest, add_quanta(gradient + (first - offset), quanta, end - first, inverse));
    });
  }
  return largest;
}

void Accumulator::record_addition(int parameter, uint32_t largest, double seconds) {
  const std::atomic_ref shared(largest_[parameter]);
  uint32_t seen = shared.load();
  while (seen < largest && !shared.compare_exchange_weak(seen, largest)) {
  }
  holds_quanta_.store(true, std::memory_order_relaxed);
  busy_seconds_ += seconds;
}

std::span<uint64_t> Accumulator::seal(Range bucket) {
  sealed_from_ = bucket.first;
  return quanta_.span().subspan(bucket.first, bucket.count);
}

// A rank that is alone converts in sum_squares(), on all workers and in one pass over the memory.
void Accumulator::convert(Range shard) {
  if (world_.size() > 1) {
    convert_now(shard);
  }
}

void Accumulator::convert_now(Range range) {
  const Stopwatch stopwatch;
  const int64_t range_end = range.first + range.count;
  size_t parameter = std::ranges::upper_bound(edges_, range.first) - edges_.begin() - 1;
  for (int64_t first = range.first; first < range_end; first = edges_[++parameter]) {
    vectorised([count = std::min(range_end, edges_[parameter + 1]) - first,
                words = quanta() + (first - summed_.first),
                out = gradient() + (first - layout_.own().first),
                quantum = quantum_by_parameter_[parameter]] {
      for (int64_t i = 0; i < count; ++i) {
        out[i] = from_halves(words[i], quantum);
      }
    });
  }
  busy_seconds_ += stopwatch.seconds();
}

void Accumulator::all_gather(Range bucket) {
  world_.start_all_gather(gradient_.span().subspan(bucket.first, bucket.count));
}

void Accumulator::reduce(uint64_t* words, int64_t count, int owner) {
  if (layout_.sharding() == Sharding::state) {
    sealed_from_ = words - quanta();
  }
  world_.start_reduce({words, static_cast<size_t>(count)}, owner);
}

void Accumulator::add(uint64_t* sums, uint64_t* terms, int64_t count) {
  for_each_chunk(workers_, count, [=](Range chunk) {
    vectorised([=] {
      for (int64_t i = chunk.first; i < chunk.end(); ++i) {
        sums[i] += terms[i];
      }
    });
  });
}

uint64_t* Accumulator::zeros(int64_t count) {
  zeros_.assign(count, 0);
  return zeros_.data();
}

// While a chunk is in cache, this also clears its quanta for the next step.
void Accumulator::sum_squares() {
  const Range own = layout_.own();
  const Range own_chunks = layout_.own_chunks(chunks_);
  std::ranges::fill(chunk_squares_, 0);
  workers_.for_each(own_chunks.count, [&](int64_t index, int /*worker*/) {
    Range chunk = chunks_[own_chunks.first + index].range;
    chunk.count = round_up(chunk.count, alignment_bytes / sizeof(float));
    if (world_.size() == 1 || layout_.is_sharded()) {
      convert_now(chunk);
    }
    const Stopwatch stopwatch;
    std::fill_n(quanta() + (chunk.first - summed_.first), chunk.count, 0);
    busy_seconds_ += stopwatch.seconds();
    vectorised([&squares = chunk_squares_[own_chunks.first + index], count = chunk.count,
                values = gradient() + (chunk.first - own.first)] {
      squares = sum_of_squares(values, count);
    });
  });
  if (layout_.is_sharded()) {
    clear_quanta({summed_.first, own.first - summed_.first});
    clear_quanta({own.end(), summed_.end() - own.end()});
    merge_across_ranks(world_, chunk_squares_);
  }
  std::ranges::fill(tensor_squares_, 0);
  for (size_t index = 0; index < chunks_.size(); ++index) {
    tensor_squares_[chunks_[index].parameter] += chunk_squares_[index];
  }
  holds_quanta_ = false;
}

void Accumulator::add_to_digest(uint64_t* words, Range range) {
  for_each_chunk(workers_, range.count, [&](Range chunk) {
    uint64_t sum = 0;
    for (int64_t i = chunk.first; i < chunk.end(); ++i) {
      sum += digest_term(range.first + i, words[i]);
    }
    digest_ += sum;
  });
}

ReducerBackend::HostSums Accumulator::fetch() {
  sealed_from_ = INT64_MAX;
  return {totals_.data(), largest_.data(), tensor_squares_.data(), digest_};
}

}  // namespace lockstep::cpu
