#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "data/array.hpp"
#include "lockstep/formats/decode.hpp"

namespace lockstep::data {

// An LRU cache of slabs: runs of rows that are read together (see Array::slab).
class SlabCache {
 public:
  using Key = std::pair<const Array*, int64_t>;
  using Slab = std::shared_ptr<const std::vector<std::byte>>;

  void reserve(int64_t bytes) { capacity_ = std::max(capacity_, bytes); }
  Slab get(const Key& key, const std::function<std::vector<std::byte>()>& load);

 private:
  using Entries = std::list<std::pair<Key, Slab>>;  // the most recent first

  int64_t capacity_ = 64 << 20;
  std::mutex mutex_;
  int64_t held_ = 0;
  Entries entries_;
  std::map<Key, Entries::iterator> index_;
};

// An array as a sequence of rows, each with its axes in the model's order and in the machine's byte
// order, however it is stored.
class Rows {
 public:
  // `axes` is a permutation of the axes of Array::logical_shape(): first the axis that counts rows,
  // then the others in the order wanted.
  Rows(ArrayPointer array, std::vector<int> axes, std::shared_ptr<SlabCache> cache);

  int64_t count() const { return count_; }
  const Shape& shape() const { return shape_; }
  DType dtype() const { return array_->header.dtype; }
  const Array& array() const { return *array_; }
  const std::string& place() const { return array_->header.place; }

  // These may be called from several threads at once.
  void read(int64_t first, int64_t count, std::byte* out) const;
  void read_box(int64_t row, const Box& box, std::byte* out) const;  // see Array::read_box
  void prefetch(int64_t row) const;

  // Keeps a block-wise shuffle from decoding a slab for every row. It makes room in the cache for a
  // window's slabs or, if they are too large for that, unpacks the whole array once.
  void prepare_for_shuffling(int64_t block_rows);

 private:
  std::vector<std::byte> load_slab(int64_t index) const;
  void read_uncached(int64_t first, int64_t count, std::byte* out) const;

  ArrayPointer array_;
  std::vector<int> axes_;  // numbered as stored
  std::shared_ptr<SlabCache> cache_;
  int64_t count_ = 0;
  Shape shape_;
  int64_t row_bytes_ = 0;
  int64_t slab_rows_ = 1;
};

// The values of some rows, converted from their stored dtype.
template <class Number>
std::vector<Number> read_decoded(const Rows& rows, int64_t first, int64_t count) {
  std::vector<Number> numbers(count * element_count(rows.shape()));
  std::vector<std::byte> stored(numbers.size() * byte_size(rows.dtype()));
  rows.read(first, count, stored.data());
  decode(rows.dtype(), stored.data(), std::span(numbers));
  return numbers;
}

// {0, 1, ..., count - 1}
std::vector<int> axes_in_order(size_t count);

}  // namespace lockstep::data
