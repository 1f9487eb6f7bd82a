#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/readers/readers.hpp"
#include "data/rows.hpp"

namespace lockstep::data {

struct SourceInfo {
  int64_t samples = 0;
  DType dtype = DType::u8;
  Shape shape;  // of one sample; images are {channels, height, width}
  bool has_targets = false;
  Shape target_shape;              // of one sample's values; empty for class labels
  bool is_offset_applied = false;  // --label-offset has been subtracted from the labels
  int64_t one_hot_width = 1;       // 1 for plain labels
  std::vector<std::string> class_names;
  std::vector<std::string> feature_names;
  std::string format;
  std::vector<std::string> notes;
  std::string synthetic_key;  // synthetic data: all that it depends on

  int64_t sample_values() const { return element_count(shape); }
  int64_t sample_bytes() const { return sample_values() * byte_size(dtype); }
  DType target_dtype() const { return target_shape.empty() ? DType::i32 : DType::f32; }
};

// The samples of one or more files as one sequence, before any order, scaling or augmentation.
// Reading is safe from several threads at once.
class Source {
 public:
  explicit Source(const DataRequest& request);

  const SourceInfo& info() const { return info_; }

  // In the stored dtype.
  void read_inputs(int64_t first, int64_t count, std::byte* out) const;
  // The inputs as int32. Refuses any other value, naming its row.
  std::vector<int32_t> read_integers(int64_t first, int64_t count) const;
  // Class indices, with --label-offset subtracted. Refuses a bad label, naming its row.
  void read_labels(int64_t first, std::span<int32_t> out) const;
  // Labels or a regression's values, as target_dtype().
  void read_targets(int64_t first, int64_t count, void* out) const;

  // Starts to fetch a sample without waiting for it.
  void prefetch(int64_t row) const;

  void prepare_for_shuffling();

  // For error messages: "a.h5:/x, row 3".
  std::string input_place(int64_t row) const;
  std::string target_place(int64_t row) const;

 private:
  struct Shard {
    FileContents contents;
    int64_t first;  // the number of samples before it
    Rows inputs;
    std::unique_ptr<Rows> targets;        // null where they are not read
    std::vector<int32_t> class_of_label;  // if the file names its classes
  };

  void add(FileContents contents, const DataRequest& request);
  void resolve_target_shape(const Rows& targets, const FileContents& contents, TargetKind kind);
  void resolve_class_names(const DataRequest& request);
  const Shard& shard_of(int64_t row) const;
  template <class Visit>
  void for_each_run(int64_t first, int64_t count, const Visit& visit) const;
  int32_t label_of(const Shard& shard, int64_t row, std::span<const double> stored) const;

  SourceInfo info_;
  int64_t label_offset_;
  int64_t classes_;  // 0 if the model leaves the number to the data
  std::shared_ptr<SlabCache> input_cache_ = std::make_shared<SlabCache>();
  std::shared_ptr<SlabCache> target_cache_ = std::make_shared<SlabCache>();
  std::vector<Shard> shards_;
};

// From scan.cpp, one pass at start-up. It covers every target, and every input of a set of up to
// 2^26 values; of a larger set, that many values in 64 evenly spaced runs of rows.
struct Scan {
  int64_t classes = 0;
  std::string summary;
  std::string fingerprint;  // of the count, the shape, and the covered values as float32
};

// Refuses a bad target, and a covered input that cannot be decoded, is not finite, or is no int32
// where the model takes integers without --mean or --std. Dataset::read() checks uint8's range.
Scan scan(const Source& source, const DataRequest& request);

// axes.cpp infers which axis of a stored array is which. Both results are permutations for Rows:
// the sample axis first, then the others in the model's order.

// Refuses an ambiguous shape, unless --data-layout or the model's input shape decides it.
std::vector<int> input_axes(const FileContents& contents, const DataRequest& request);

// Refuses targets that are not one for each of the `samples`.
std::vector<int> target_axes(const FileContents& contents, int64_t samples, bool samples_are_last);

// Whether two shapes are equal after squeezing out the axes of extent 1.
bool equal_when_squeezed(Shape first, Shape second);

}  // namespace lockstep::data
