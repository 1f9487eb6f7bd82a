#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/readers/readers.hpp"
#include "data/rows.hpp"

namespace lockstep::data {

struct SourceInfo {
  int64_t samples = 0;
  // The shapes are those before any crop. A divisor is the format's own, or 0 if it has none, and
  // the ranges and the void label are unset: scan() completes them.
  Schema fields;
  bool is_offset_applied = false;  // --label-offset is subtracted from the labels
  int64_t one_hot_width = 1;       // 1 for plain labels
  bool needs_old_rules = false;    // as in FileContents, for any of the files
  bool has_weights = false;        // in any of the files
  std::string format;
  std::vector<std::string> notes;
  std::string synthetic_key;  // synthetic data: all that it depends on

  bool has_targets() const { return fields.back().role == Role::target; }
  int64_t values(size_t field) const { return element_count(fields[field].shape); }
  int64_t bytes(size_t field) const {
    return values(field) * byte_size(fields[field].stored_dtype.value());
  }
};

// Whether the field is one class label for each sample.
inline bool is_label(const Field& field) {
  return field.role == Role::target && field.shape.empty();
}

// Creates FileContents::cache_markers in the run's cache folder.
void write_cache_markers(const FileContents& contents, const std::string& folder);

// The samples of one or more files as one sequence, before any order, scaling or augmentation.
// `field` is an index into SourceInfo::fields. Reading is safe from several threads at once.
class Source {
 public:
  explicit Source(DataRequest request);

  const SourceInfo& info() const { return info_; }

  // As Field::stored_dtype. Class labels need read_labels().
  void read_stored(size_t field, int64_t first, int64_t count, std::byte* out) const;
  // One row, of which only this box of the last two axes is needed.
  void read_box(size_t field, int64_t row, const Box& box, std::byte* out) const;
  // Refuses a value that is no int32, naming its row.
  std::vector<int32_t> read_integers(size_t field, int64_t first, int64_t count) const;
  // Class indices, or -1 for the void label. Refuses a bad label, naming its row.
  void read_labels(int64_t first, std::span<int32_t> out) const;

  // Refuses a weight that is negative or not finite, naming its row. A file without any gives 1.
  void read_weights(int64_t first, std::span<float> out) const;

  // Whether all files of the field are images that read_cut() can take. See Array::read_cut.
  bool holds_photos(size_t field) const;
  std::vector<std::byte> read_whole_photo(size_t field, int64_t row) const;
  void read_cut(size_t field, int64_t row, const BoxChooser& choose, const Shape& size,
                std::byte* out) const;

  // Starts to fetch a sample without waiting for it.
  void prefetch(int64_t row) const;

  void prepare_for_shuffling();

  // For error messages: "a.h5:/x, row 3".
  std::string place(size_t field, int64_t row) const;
  // See the Dataset methods of these names.
  std::string file_name(int64_t row) const;
  std::vector<std::string> files() const;
  void write_cache(const std::string& folder) const;

 private:
  struct Shard {
    FileContents contents;
    int64_t first;                        // the number of samples before it
    std::vector<Rows> rows;               // by field
    std::vector<int32_t> class_of_label;  // if the file names its classes
    std::optional<Rows> weights;
  };

  void add(FileContents contents, const DataRequest& request);
  void add_field(Shard& shard, Field field, Rows rows);
  void add_samples(Shard& shard, const std::vector<int>& axes, const DataRequest& request);
  void add_extra_input(Shard& shard, const Field& wanted, const std::vector<int>& sample_axes,
                       const DataRequest& request);
  void add_targets(Shard& shard, const std::vector<int>& sample_axes, const DataRequest& request);

  // weights.cpp
  void add_weights(Shard& shard, const DataRequest& request);

  // labels.cpp
  void resolve_class_names(const DataRequest& request);
  void match_numbers_to_names();
  int32_t label_of(const Shard& shard, int64_t row, std::span<const double> stored) const;

  const Shard& shard_of(int64_t row) const;
  template <class Visit>
  void for_each_run(int64_t first, int64_t count, const Visit& visit) const;

  SourceInfo info_;
  int64_t classes_;                                 // 0 if the model leaves the number to the data
  std::vector<std::shared_ptr<SlabCache>> caches_;  // by field, and then the weights'
  std::vector<Shard> shards_;
  std::map<double, int32_t> class_of_number_;  // where the labels are the names of the classes
};

}  // namespace lockstep::data
