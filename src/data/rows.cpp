#include "data/rows.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "data/order.hpp"
#include "data/spooled_file.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t max_slab_bytes = 512 << 20;
constexpr int64_t max_cache_bytes = int64_t{2} << 30;

struct StridedAxis {
  int64_t extent;
  int64_t stride;  // in bytes
};

// A strided copy to contiguous memory. The outermost axis is first in `strided`.
template <size_t item_bytes>
std::byte* gather(const std::byte* from, std::span<const StridedAxis> strided, std::byte* to) {
  const auto [extent, stride] = strided.front();
  if (strided.size() == 1) {
    for (int64_t i = 0; i < extent; ++i) {
      std::memcpy(to + i * item_bytes, from + i * stride, item_bytes);
    }
    return to + extent * item_bytes;
  }
  for (int64_t i = 0; i < extent; ++i) {
    to = gather<item_bytes>(from + i * stride, strided.subspan(1), to);
  }
  return to;
}

void transpose(const std::byte* from, const Shape& shape, const std::vector<int>& axes,
               int64_t item_bytes, std::byte* to) {
  std::vector<StridedAxis> strided;
  strided.reserve(axes.size());
  for (const int axis : axes) {
    const Shape inner(shape.begin() + axis + 1, shape.end());
    strided.push_back({shape[axis], element_count(inner) * item_bytes});
  }
  constexpr decltype(&gather<1>) by_size[] = {gather<1>, gather<2>, gather<4>, gather<8>};
  by_size[std::countr_zero(static_cast<uint64_t>(item_bytes))](from, strided, to);
}

}  // namespace

// Loading under the lock keeps two threads from decoding one slab.
SlabCache::Slab SlabCache::get(const Key& key,
                               const std::function<std::vector<std::byte>()>& load) {
  const std::lock_guard lock(mutex_);
  if (const auto found = index_.find(key); found != index_.end()) {
    entries_.splice(entries_.begin(), entries_, found->second);
    return entries_.front().second;
  }
  // Threads that read in order may be on both sides of a slab boundary, so two slabs always stay.
  while (held_ > capacity_ && entries_.size() > 1) {
    held_ -= std::ssize(*entries_.back().second);
    index_.erase(entries_.back().first);
    entries_.pop_back();
  }
  entries_.emplace_front(key, std::make_shared<const std::vector<std::byte>>(load()));
  index_[key] = entries_.begin();
  held_ += std::ssize(*entries_.front().second);
  return entries_.front().second;
}

Rows::Rows(ArrayPointer array, std::vector<int> axes, std::shared_ptr<SlabCache> cache)
    : array_(std::move(array)), axes_(std::move(axes)), cache_(std::move(cache)) {
  const ArrayHeader& header = array_->header;
  for (int& axis : axes_) {
    axis = header.reversed ? static_cast<int>(axes_.size()) - 1 - axis : axis;
    shape_.push_back(header.shape[axis]);
  }
  count_ = shape_.front();
  shape_.erase(shape_.begin());
  if (element_count(shape_) > max_sample_values) {
    refuse("{} has samples of shape {}, beyond the limit of 2^30 values", header.place,
           shape_text(shape_));
  }
  row_bytes_ = array_->bytes() / count_;
  slab_rows_ = std::min({array_->slab(axes_[0]), count_, ceil_div(max_slab_bytes, row_bytes_)});
}

void Rows::read(int64_t first, int64_t count, std::byte* out) const {
  if (slab_rows_ == 1) {
    read_uncached(first, count, out);
    return;
  }
  while (count > 0) {
    const int64_t index = first / slab_rows_;
    const int64_t within = first % slab_rows_;
    const int64_t taken = std::min(count, slab_rows_ - within);
    const SlabCache::Slab slab =
        cache_->get({array_.get(), index}, [&] { return load_slab(index); });
    out = std::copy_n(&(*slab)[within * row_bytes_], taken * row_bytes_, out);
    first += taken;
    count -= taken;
  }
}

void Rows::read_box(int64_t row, const Box& box, std::byte* out) const {
  if (slab_rows_ == 1 && std::ranges::is_sorted(axes_) && !array_->header.big_endian) {
    array_->read_box(row, box, out);
  } else {
    read(row, 1, out);
  }
}

void Rows::prefetch(int64_t row) const {
  if (axes_[0] == 0) {
    array_->prefetch(row);
  }
}

void Rows::prepare_for_shuffling(int64_t block_rows) {
  if (slab_rows_ == 1) {
    return;
  }
  // On average a block touches its own rows and one slab more. The factor is a safety margin.
  const double window_bytes = 1.25 * window_blocks * static_cast<double>(block_rows + slab_rows_) *
                              static_cast<double>(row_bytes_);
  if (window_bytes <= max_cache_bytes) {
    cache_->reserve(static_cast<int64_t>(window_bytes));
    return;
  }
  const auto spool = std::make_shared<SpooledFile>(place());
  spool->check_room(array_->bytes());
  for (int64_t index = 0; index < ceil_div(count_, slab_rows_); ++index) {
    spool->append(load_slab(index));
  }
  spool->finish();
  array_ = raw_array({place(), dtype(), batched(count_, shape_)}, spool, 0);
  axes_ = axes_in_order(axes_.size());
  slab_rows_ = 1;
}

std::vector<std::byte> Rows::load_slab(int64_t index) const {
  const int64_t count = std::min(slab_rows_, count_ - index * slab_rows_);
  std::vector<std::byte> slab(count * row_bytes_);
  read_uncached(index * slab_rows_, count, slab.data());
  return slab;
}

void Rows::read_uncached(int64_t first, int64_t count, std::byte* out) const {
  const int64_t item_bytes = byte_size(dtype());
  if (std::ranges::is_sorted(axes_)) {
    array_->read(0, first, count, out);
  } else {
    Shape shape = array_->header.shape;
    shape[axes_[0]] = count;
    std::vector<std::byte> stored(count * row_bytes_);
    array_->read(axes_[0], first, count, stored.data());
    transpose(stored.data(), shape, axes_, item_bytes, out);
  }
  if (array_->header.big_endian) {
    swap_bytes(std::span(out, count * row_bytes_), item_bytes);
  }
}

std::vector<int> axes_in_order(size_t count) {
  std::vector<int> axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

}  // namespace lockstep::data
