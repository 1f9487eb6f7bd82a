#include "data/fields/field_source.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "data/axes.hpp"
#include "data/order.hpp"
#include "data/source.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

template <class Number>
void read_widened(const Rows& rows, int64_t first, int64_t count, std::byte* out) {
  const std::vector<Number> values = read_decoded<Number>(rows, first, count);
  std::ranges::copy(std::as_bytes(std::span(values)), out);
}

}  // namespace

FieldSource::FieldSource(std::vector<FileContents> files, const Schema& fields)
    : resident_(fields.size()) {
  std::vector<std::shared_ptr<SlabCache>> caches(fields.size());
  std::ranges::generate(caches, [] { return std::make_shared<SlabCache>(); });
  shards_.reserve(files.size());
  for (FileContents& contents : files) {
    Shard& shard = shards_.emplace_back(Shard{std::move(contents), samples_});
    for (size_t field = 0; field < fields.size(); ++field) {
      const ArrayPointer& array = shard.contents.extra_inputs.at(fields[field].name);
      const Rows& rows =
          shard.rows.emplace_back(array, axes_in_order(array->header.shape.size()), caches[field]);
      if (rows.count() != shard.rows[0].count()) {
        refuse(
            "{} has {}, but {} has {}; every field needs a row for each sample, along its first "
            "axis. Keep what all samples share in a buffer of the module",
            rows.place(), counted(rows.count(), "row"), shard.rows[0].place(),
            count_text(shard.rows[0].count()));
      }
      if (shards_.size() == 1) {
        dtypes_.push_back(rows.dtype());
      }
      check_and_widen(field, rows, is_float(fields[field].dtype));
    }
    samples_ += shard.rows[0].count();
  }
}

void FieldSource::check_and_widen(size_t field, const Rows& rows, bool takes_floats) {
  const Rows& first = shards_[0].rows[field];
  // Integers that become floats are divided, and the scale of each type may be another.
  const auto widens = [&](DType dtype) {
    return is_float(dtype) == takes_floats && dtype != DType::u64;
  };
  const bool is_same_type = rows.dtype() == first.dtype();
  if (!equal_when_squeezed(rows.shape(), first.shape()) ||
      (!is_same_type && !(widens(rows.dtype()) && widens(first.dtype())))) {
    refuse("the files of one set must agree, but {} has {} {} samples and {} has {} {}",
           first.place(), shape_text(first.shape()), dtype_name(first.dtype()), rows.place(),
           shape_text(rows.shape()), dtype_name(rows.dtype()));
  }
  if (!is_same_type) {
    dtypes_[field] = takes_floats ? DType::f32 : DType::i64;
  }
}

std::string FieldSource::format() const {
  return shards_.size() == 1 ? first_file().format
                             : fmt::format("{} files, {}", shards_.size(), first_file().format);
}

const FieldSource::Shard& FieldSource::shard_of(int64_t row) const {
  return *std::prev(std::partition_point(shards_.begin(), shards_.end(),
                                         [&](const Shard& shard) { return shard.first <= row; }));
}

std::vector<std::byte> FieldSource::read(size_t field, std::span<const int64_t> rows) const {
  const int64_t row_bytes = element_count(shape(field)) * byte_size(dtype(field));
  std::vector<std::byte> bytes(rows.size() * row_bytes);
  if (const std::vector<std::byte>& all = resident_[field]; !all.empty()) {
    for (size_t i = 0; i < rows.size(); ++i) {
      std::copy_n(&all[rows[i] * row_bytes], row_bytes, &bytes[i * row_bytes]);
    }
    return bytes;
  }
  // Each run of consecutive rows within one file takes one read.
  for (int64_t done = 0; done < std::ssize(rows);) {
    const Shard& shard = shard_of(rows[done]);
    const Rows& stored = shard.rows[field];
    const int64_t first = rows[done] - shard.first;
    const int64_t most = std::min(std::ssize(rows) - done, stored.count() - first);
    int64_t count = 1;
    while (count < most && rows[done + count] == rows[done] + count) {
      ++count;
    }
    std::byte* out = &bytes[done * row_bytes];
    if (stored.dtype() == dtype(field)) {
      stored.read(first, count, out);
    } else if (is_float(dtype(field))) {
      read_widened<float>(stored, first, count, out);
    } else {
      read_widened<int64_t>(stored, first, count, out);
    }
    done += count;
  }
  return bytes;
}

void FieldSource::prefetch(int64_t row) const {
  const Shard& shard = shard_of(row);
  for (size_t field = 0; field < shard.rows.size(); ++field) {
    if (resident_[field].empty()) {
      shard.rows[field].prefetch(row - shard.first);
    }
  }
}

void FieldSource::prepare_for_shuffling(int64_t sample_values) {
  const int64_t block = std::min(block_rows(sample_values), ceil_div(samples_, window_blocks));
  // A short row costs more to ask the system for than to train on, so small fields stay in memory.
  constexpr int64_t max_row_bytes = 4096;
  int64_t room = 64 << 20;
  for (size_t field = 0; field < resident_.size(); ++field) {
    const int64_t row_bytes = element_count(shape(field)) * byte_size(dtype(field));
    if (row_bytes <= max_row_bytes && (row_bytes + 8) * samples_ <= room) {
      std::vector<int64_t> all(samples_);
      std::iota(all.begin(), all.end(), 0);
      resident_[field] = read(field, all);
      room -= row_bytes * samples_;
      continue;
    }
    for (Shard& shard : shards_) {
      shard.rows[field].prepare_for_shuffling(block);
    }
  }
}

std::string FieldSource::place(size_t field, int64_t row) const {
  const Shard& shard = shard_of(row);
  return fmt::format("{}, row {}", shard.rows[field].place(), row - shard.first);
}

std::string FieldSource::sample_place(int64_t row) const {
  const Shard& shard = shard_of(row);
  const FileContents& contents = shard.contents;
  return fmt::format("{}, row {}", contents.files.empty() ? contents.format : contents.files[0],
                     row - shard.first);
}

std::vector<std::string> FieldSource::files() const {
  std::vector<std::string> paths;
  for (const Shard& shard : shards_) {
    paths.insert(paths.end(), shard.contents.files.begin(), shard.contents.files.end());
  }
  return paths;
}

void FieldSource::write_cache(const std::string& folder) const {
  for (const Shard& shard : shards_) {
    write_cache_markers(shard.contents, folder);
  }
}

}  // namespace lockstep::data
