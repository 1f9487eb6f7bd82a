#include "data/array.hpp"

#include <algorithm>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

class RawArray final : public Array {
 public:
  RawArray(ArrayHeader stated, StoragePointer storage, int64_t offset, int64_t gap)
      : Array(std::move(stated)), storage_(std::move(storage)), offset_(offset), gap_(gap) {
    const int64_t needed = bytes() + (header.shape[0] - 1) * gap;
    if (offset < 0 || needed > storage_->size() - offset) {
      refuse("{} is truncated: {} {} values need {}, but only {} follow the header", header.place,
             shape_text(logical_shape()), dtype_name(header.dtype), counted(needed, "byte"),
             count_text(std::max<int64_t>(storage_->size() - offset, 0)));
    }
  }

  void read(int axis, int64_t first, int64_t count, std::byte* out) const override {
    const int64_t outer = outer_count(axis);
    const int64_t index_bytes = bytes() / outer / header.shape[axis];
    if (gap_ == 0) {
      read_runs(first * index_bytes, outer, count * index_bytes, bytes() / outer, out);
    } else if (axis == 0) {
      const int64_t stride = index_bytes + gap_;
      read_runs(first * stride, count, index_bytes, stride, out);
    } else {
      const int64_t records = header.shape[0];
      const int64_t runs = outer / records;
      for (int64_t record = 0; record < records; ++record) {
        read_runs(record * (bytes() / records + gap_) + first * index_bytes, runs,
                  count * index_bytes, bytes() / outer, out + record * runs * count * index_bytes);
      }
    }
  }

  void prefetch(int64_t index) const override {
    const int64_t index_bytes = bytes() / header.shape[0];
    storage_->prefetch(offset_ + index * (index_bytes + gap_), index_bytes);
  }

  // A slice of an inner axis is scattered over the file, so each run of it should fill a page.
  int64_t slab(int axis) const override { return outer_count(axis) == 1 ? 1 : 4096; }

 private:
  int64_t outer_count(int axis) const {
    return element_count({header.shape.begin(), header.shape.begin() + axis});
  }

  void read_runs(int64_t start, int64_t runs, int64_t length, int64_t stride,
                 std::byte* out) const {
    if (length == stride) {
      length *= std::exchange(runs, 1);
    }
    for (int64_t run = 0; run < runs; ++run) {
      storage_->read(offset_ + start + run * stride, std::span(out + run * length, length));
    }
  }

  StoragePointer storage_;
  int64_t offset_;
  int64_t gap_;
};

class Concatenation final : public Storage {
 public:
  explicit Concatenation(std::vector<StorageRange> ranges) : ranges_(std::move(ranges)) {
    for (const StorageRange& range : ranges_) {
      starts_.push_back(starts_.back() + range.bytes);
    }
  }

  int64_t size() const override { return starts_.back(); }

  void read(int64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const size_t index = index_of(offset);
      const auto piece = out.first(std::min(std::ssize(out), starts_.at(index + 1) - offset));
      ranges_[index].storage->read(ranges_[index].offset + offset - starts_[index], piece);
      offset += std::ssize(piece);
      out = out.subspan(piece.size());
    }
  }

  void prefetch(int64_t offset, int64_t bytes) const override {
    const size_t index = index_of(offset);
    ranges_.at(index).storage->prefetch(ranges_[index].offset + offset - starts_[index], bytes);
  }

 private:
  size_t index_of(int64_t offset) const {
    return std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
  }

  std::vector<StorageRange> ranges_;
  std::vector<int64_t> starts_ = {0};  // of each range, and then the end
};

}  // namespace

StoragePointer concatenate(std::vector<StorageRange> ranges) {
  return std::make_shared<Concatenation>(std::move(ranges));
}

void swap_bytes(std::span<std::byte> items, int64_t item_bytes) {
  for (int64_t at = 0; item_bytes > 1 && at < std::ssize(items); at += item_bytes) {
    std::ranges::reverse(items.subspan(at, item_bytes));
  }
}

DType numpy_dtype(char kind, int64_t bytes, const std::string& place) {
  using enum DType;
  for (const DType dtype : {boolean, u8, u16, u32, u64, i8, i16, i32, i64, f16, f32, f64}) {
    if (dtype_name(dtype)[0] == kind && byte_size(dtype) == bytes) {
      return dtype;
    }
  }
  refuse(
      "{} does not hold plain numbers: save it as booleans, integers, or floats of 16 to 64 bits, "
      "and class names as their numbers",
      place);
}

Array::Array(ArrayHeader stated) : header(std::move(stated)) {
  if (header.shape.empty() || std::ssize(header.shape) > max_axes) {
    refuse("{} has {} axes, but must have 1 to {}", header.place, header.shape.size(), max_axes);
  }
  double values = 1;
  for (const int64_t extent : header.shape) {
    values *= static_cast<double>(extent);
    if (extent == 0) {
      refuse("{} is empty: its shape is {}", header.place, shape_text(logical_shape()));
    }
    if (extent < 0 || extent > max_samples || values > 0x1p56) {
      refuse("{} has the shape {}, beyond the limit of 2^40 for an axis and 2^56 in all",
             header.place, shape_text(logical_shape()));
    }
  }
}

Shape Array::logical_shape() const {
  return header.reversed ? Shape(header.shape.rbegin(), header.shape.rend()) : header.shape;
}

ArrayPointer raw_array(ArrayHeader header, StoragePointer storage, int64_t offset, int64_t gap) {
  return std::make_shared<RawArray>(std::move(header), std::move(storage), offset, gap);
}

}  // namespace lockstep::data
