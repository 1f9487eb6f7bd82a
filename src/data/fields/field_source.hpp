#pragma once

#include <span>
#include <string>
#include <vector>

#include "data/readers/readers.hpp"
#include "data/rows.hpp"

namespace lockstep::data {

// The arrays of a model's fields in one or more files, each as one sequence of rows. `field` is an
// index into the constructor's `fields`. Reading is safe from several threads at once.
class FieldSource {
 public:
  // Refuses arrays of unequal length, and files that disagree in shape or kind of number.
  FieldSource(std::vector<FileContents> files, const Schema& fields);

  int64_t samples() const { return samples_; }
  const Shape& shape(size_t field) const { return shards_[0].rows[field].shape(); }
  // A type that holds the values of every file.
  DType dtype(size_t field) const { return dtypes_[field]; }
  const FileContents& first_file() const { return shards_[0].contents; }
  std::string format() const;

  // The rows one after another, as dtype().
  std::vector<std::byte> read(size_t field, std::span<const int64_t> rows) const;

  // Starts to fetch a sample without waiting for it.
  void prefetch(int64_t row) const;
  // `sample_values` is that of the EpochOrder.
  void prepare_for_shuffling(int64_t sample_values);

  // For error messages: "a.h5:/x", "a.h5:/x, row 3", and for all fields of a sample "a.h5, row 3".
  const std::string& place(size_t field) const { return shards_[0].rows[field].place(); }
  std::string place(size_t field, int64_t row) const;
  std::string sample_place(int64_t row) const;
  // See the Dataset methods of these names.
  std::vector<std::string> files() const;
  void write_cache(const std::string& folder) const;

 private:
  struct Shard {
    FileContents contents;
    int64_t first;           // the number of samples before it
    std::vector<Rows> rows;  // by field
  };

  void check_and_widen(size_t field, const Rows& rows, bool takes_floats);
  const Shard& shard_of(int64_t row) const;

  int64_t samples_ = 0;
  std::vector<DType> dtypes_;
  std::vector<Shard> shards_;
  std::vector<std::vector<std::byte>> resident_;  // by field: all its rows, or none
};

}  // namespace lockstep::data
