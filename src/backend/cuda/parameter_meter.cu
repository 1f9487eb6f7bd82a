// Each launch covers all tensors: a block takes a slice, which is one of the parameter_chunks().
// Those fix the order of every sum. Counts are integers, which any order adds alike.
//
// The median is found by radix selection. A weight's key is an integer that sorts as the weight
// does. Each of four rounds counts the next 8 bits of the keys that match the bits found so far,
// and picks the digit in whose bin the wanted rank lies.

#include <algorithm>
#include <map>

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/parameter_meter.hpp"
#include "backend/cuda/workers.hpp"

namespace lockstep::cuda {
namespace {

using AtomicCount = unsigned long long;  // atomicAdd() takes no other 64-bit type

constexpr int key_bits = 32;
constexpr int digit_bits = 8;
constexpr int digit_bins = 1 << digit_bits;
constexpr int middle_ranks = 2;  // the lower and the upper, which are equal for an odd count
constexpr uint32_t key_sign = 0x8000'0000U;
static_assert(digit_bins == block_threads, "a thread clears and flushes one bin");

struct TensorSlice {
  int64_t first;  // in the flat arrays
  int32_t count;
  int32_t tensor;
};

struct TensorExtent {
  int64_t size;
  int64_t first_slice;
  int64_t end_slice;
};

struct WeightSums {
  double squares_before;
  double squared_change;
  float least;
  float greatest;
};

struct RadixSelection {
  AtomicCount rank;  // among the keys that begin with the digits found so far
  uint32_t key;      // those digits, in their places
};

struct TensorSummary {
  WeightSums sums;
  RadixSelection middle[middle_ranks];
};

struct MergeWeightSums {
  __device__ static WeightSums identity() { return {0, 0, INFINITY, -INFINITY}; }

  __device__ WeightSums operator()(const WeightSums& a, const WeightSums& b) const {
    return {a.squares_before + b.squares_before, a.squared_change + b.squared_change,
            b.least < a.least ? b.least : a.least,
            b.greatest > a.greatest ? b.greatest : a.greatest};
  }
};

// Negative floats sort backwards by their bits, so those are inverted.
__device__ uint32_t radix_key(float value) {
  const auto bits = same_bits<uint32_t>(value);
  return (bits & key_sign) != 0 ? ~bits : bits | key_sign;
}

float value_of_radix_key(uint32_t key) {
  return same_bits<float>((key & key_sign) != 0 ? key ^ key_sign : ~key);
}

// Calls visit() on this thread's share of a slice. A last pack may reach into the tensor's padding.
template <class Visit>
__device__ void for_each_in_slice(const TensorSlice& slice, const Array<float>& values,
                                  Visit visit) {
  for (int at = static_cast<int>(threadIdx.x) * wide; at < slice.count;
       at += block_threads * wide) {
    const Pack<wide> pack = load<wide>(values, slice.first + at);
#pragma unroll
    for (int i = 0; i < wide; ++i) {
      if (at + i < slice.count) {
        visit(pack[i]);
      }
    }
  }
}

KERNEL sum_weight_slices(const TensorSlice* slices, ParameterMeter::Arrays arrays,
                         int64_t own_first, WeightSums* slice_sums) {
  const TensorSlice slice = slices[blockIdx.x];
  const MergeWeightSums merge;
  WeightSums sums = MergeWeightSums::identity();
  for (int at = static_cast<int>(threadIdx.x) * wide; at < slice.count;
       at += block_threads * wide) {
    const Pack<wide> before = load<wide>(arrays.before, slice.first - own_first + at);
    const Pack<wide> after = load<wide>(arrays.after, slice.first + at);
#pragma unroll
    for (int i = 0; i < wide; ++i) {
      if (at + i < slice.count) {
        const double weight = before[i];
        const double change = after[i] - before[i];
        sums = merge(sums, {weight * weight, change * change, after[i], after[i]});
      }
    }
  }
  sums = reduce_block(sums, merge);
  if (threadIdx.x == 0) {
    slice_sums[blockIdx.x] = sums;
  }
}

// A block for each tensor. It also starts the selection.
KERNEL merge_weight_slices(const TensorExtent* extents, const WeightSums* slice_sums,
                           TensorSummary* summaries) {
  const TensorExtent extent = extents[blockIdx.x];
  const MergeWeightSums merge;
  WeightSums sums = MergeWeightSums::identity();
  for (int64_t at = extent.first_slice + threadIdx.x; at < extent.end_slice; at += block_threads) {
    sums = merge(sums, slice_sums[at]);
  }
  sums = reduce_block(sums, merge);
  if (threadIdx.x == 0) {
    const auto size = static_cast<AtomicCount>(extent.size);
    summaries[blockIdx.x] = {sums, {{(size - 1) / 2, 0}, {size / 2, 0}}};
  }
}

// Counts the digit at bit `shift`. `histograms` is {tensors, middle_ranks, digit_bins}.
KERNEL count_key_digits(const TensorSlice* slices, Array<float> values, int shift,
                        const TensorSummary* summaries, AtomicCount* histograms) {
  __shared__ uint32_t bins[middle_ranks][digit_bins];
  const TensorSlice slice = slices[blockIdx.x];
  const uint32_t found_mask = ~uint32_t{digit_bins - 1} << shift;
  uint32_t found[middle_ranks];
  for (int middle = 0; middle < middle_ranks; ++middle) {
    found[middle] = summaries[slice.tensor].middle[middle].key;
    bins[middle][threadIdx.x] = 0;
  }
  __syncthreads();
  for_each_in_slice(slice, values, [&](float value) {
    const uint32_t key = radix_key(value);
    for (int middle = 0; middle < middle_ranks; ++middle) {
      if ((key & found_mask) == found[middle]) {
        atomicAdd(&bins[middle][(key >> shift) % digit_bins], 1U);
      }
    }
  });
  __syncthreads();
  for (int middle = 0; middle < middle_ranks; ++middle) {
    const int64_t histogram = int64_t{slice.tensor} * middle_ranks + middle;
    if (const AtomicCount count = bins[middle][threadIdx.x]; count != 0) {
      atomicAdd(histograms + histogram * digit_bins + threadIdx.x, count);
    }
  }
}

// A thread for each histogram.
KERNEL choose_key_digits(int64_t count, int shift, const AtomicCount* histograms,
                         TensorSummary* summaries) {
  const int64_t histogram = thread_index();
  if (histogram >= count) {
    return;
  }
  RadixSelection& selection = summaries[histogram / middle_ranks].middle[histogram % middle_ranks];
  const AtomicCount* bins = histograms + histogram * digit_bins;
  AtomicCount rank = selection.rank;
  uint32_t digit = 0;
  for (; digit < digit_bins - 1 && rank >= bins[digit]; ++digit) {
    rank -= bins[digit];
  }
  selection = {rank, selection.key | digit << shift};
}

KERNEL count_weights_above(const TensorSlice* slices, Array<float> values, double threshold,
                           AtomicCount* counts) {
  const TensorSlice slice = slices[blockIdx.x];
  AtomicCount count = 0;
  for_each_in_slice(slice, values, [&](double value) { count += value > threshold ? 1 : 0; });
  count = reduce_block(count, Plus{});
  if (threadIdx.x == 0) {
    atomicAdd(counts + slice.tensor, count);
  }
}

constexpr int64_t histogram_bytes = bytes_of<AtomicCount>(int64_t{middle_ranks} * digit_bins);

ParameterStatistics statistics_from(const TensorSummary& summary) {
  const double lower = value_of_radix_key(summary.middle[0].key);
  const double upper = value_of_radix_key(summary.middle[1].key);
  const WeightSums& sums = summary.sums;
  return {sums.squares_before,
          sums.squared_change,
          0,
          {sums.least, (lower + upper) / 2, sums.greatest}};
}

}  // namespace

ParameterMeter::ParameterMeter(const ModelSpec& spec, const StateLayout& layout,
                               const Stream& stream, Wait wait, Communicator& comm)
    : spec_(spec),
      layout_(layout),
      stream_(stream),
      wait_(std::move(wait)),
      comm_(comm),
      slice_count_(std::ssize(parameter_chunks(spec))),
      own_slices_(layout.own_chunks(parameter_chunks(spec))),
      slices_(Memory::on_device(bytes_of<TensorSlice>(slice_count_))),
      slice_sums_(Memory::on_device(bytes_of<WeightSums>(slice_count_))),
      extents_(Memory::on_device(bytes_of<TensorExtent>(std::ssize(spec.parameters)))),
      summaries_(Memory::on_device(bytes_of<TensorSummary>(std::ssize(spec.parameters)))),
      histograms_(Memory::on_device(std::ssize(spec.parameters) * histogram_bytes)),
      counts_(Memory::on_device(bytes_of<AtomicCount>(std::ssize(spec.parameters)))) {
  std::vector<TensorSlice> slices;
  std::vector<TensorExtent> extents;
  for (const ParameterChunk& chunk : parameter_chunks(spec)) {
    if (extents.size() == chunk.parameter) {
      extents.push_back({spec.parameters[chunk.parameter].size(), std::ssize(slices), 0});
    }
    slices.push_back({chunk.range.first, static_cast<int32_t>(chunk.range.count),
                      static_cast<int32_t>(chunk.parameter)});
    extents.back().end_slice = std::ssize(slices);
  }
  stream_.upload(slices_.as(), slices.data(), slices_.bytes());
  stream_.upload(extents_.as(), extents.data(), extents_.bytes());
  wait_(stream_);
}

void ParameterMeter::sum_slices(const Arrays& arrays) const {
  if (layout_.is_sharded()) {
    stream_.clear(slice_sums_.as(), slice_sums_.bytes());
  }
  launch_blocks(sum_weight_slices, stream_, own_slices_.count,
                slices_.as<TensorSlice>() + own_slices_.first, arrays, layout_.own().first,
                slice_sums_.as<WeightSums>() + own_slices_.first);
  if (layout_.is_sharded()) {
    comm_.merge(slice_sums_.as<WeightSums>(), slice_count_);
  }
}

void ParameterMeter::summarise(const Arrays& arrays) const {
  const int64_t tensors = std::ssize(spec_.parameters);
  const auto* slices = slices_.as<TensorSlice>();
  auto* summaries = summaries_.as<TensorSummary>();
  auto* histograms = histograms_.as<AtomicCount>();
  launch_blocks(merge_weight_slices, stream_, tensors, extents_.as<TensorExtent>(),
                slice_sums_.as<WeightSums>(), summaries);
  for (int shift = key_bits - digit_bits; shift >= 0; shift -= digit_bits) {
    stream_.clear(histograms, histograms_.bytes());
    launch_blocks(count_key_digits, stream_, slice_count_, slices, arrays.after, shift, summaries,
                  histograms);
    launch_threads(choose_key_digits, stream_, tensors * middle_ranks, shift, histograms,
                   summaries);
  }
}

void ParameterMeter::count_above(Array<float> values, double threshold) const {
  stream_.clear(counts_.as(), counts_.bytes());
  launch_blocks(count_weights_above, stream_, slice_count_, slices_.as<TensorSlice>(), values,
                threshold, counts_.as<AtomicCount>());
}

std::vector<ParameterStatistics> ParameterMeter::measure(
    const Arrays& arrays, std::span<const StatisticsRequest> requests, Staging& staging) const {
  const auto download = [&]<class T>(const T* device, int64_t count) {
    T* host = reinterpret_cast<T*>(staging.take(bytes_of<T>(count)));
    stream_.download(host, device, bytes_of<T>(count));
    return std::span<const T>(host, count);
  };
  const int64_t tensors = std::ssize(spec_.parameters);
  sum_slices(arrays);
  if (requests.empty()) {
    wait_(stream_);
    return {};
  }
  summarise(arrays);
  const auto summaries = download(summaries_.as<TensorSummary>(), tensors);
  // Requests share a few thresholds, so each threshold is counted once, in all tensors.
  std::map<double, std::span<const AtomicCount>> counts;
  std::vector<std::span<const float>> values(tensors);
  for (int64_t i = 0; i < tensors; ++i) {
    for (const double threshold : requests[i].thresholds) {
      if (!counts.contains(threshold)) {
        count_above(arrays.after, threshold);
        counts[threshold] = download(counts_.as<AtomicCount>(), tensors);
      }
    }
    if (const TensorSpec& parameter = spec_.parameters[i]; requests[i].wants_values) {
      values[i] = download(arrays.after.data + parameter.offset, parameter.size());
    }
  }
  wait_(stream_);

  std::vector<ParameterStatistics> all;
  for (int64_t i = 0; i < tensors; ++i) {
    ParameterStatistics& statistics = all.emplace_back(statistics_from(summaries[i]));
    for (const double threshold : requests[i].thresholds) {
      statistics.order.above.push_back(static_cast<int64_t>(counts.at(threshold)[i]));
    }
    statistics.values.assign(values[i].begin(), values[i].end());
  }
  return all;
}

}  // namespace lockstep::cuda
