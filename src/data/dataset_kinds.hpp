#pragma once

#include "lockstep/data/dataset.hpp"

namespace lockstep::data {

// What the Datasets of all SampleKinds share. Their constructors fill in info_ and fingerprint_.
class DatasetBase : public Dataset {
 public:
  const DataInfo& info() const final { return info_; }
  std::string fingerprint() const final { return fingerprint_; }

 protected:
  explicit DatasetBase(const DataRequest& request)
      : shuffles_(request.shuffles()), seed_(request.seed) {}

  const bool shuffles_;
  const uint64_t seed_;
  DataInfo info_;
  std::string fingerprint_;
};

// Another dataset's samples in a new form. The constructor may amend info_.
class ForwardingDataset : public Dataset {
 public:
  const DataInfo& info() const final { return info_; }
  std::vector<std::string> places(const GrainSpan& span) const final {
    return inner_->places(span);
  }
  std::string file_name(int64_t sample) const final { return inner_->file_name(sample); }
  std::vector<std::string> files() const final { return inner_->files(); }
  void write_cache() const final { inner_->write_cache(); }
  std::string fingerprint() const final { return inner_->fingerprint(); }

 protected:
  explicit ForwardingDataset(std::unique_ptr<Dataset> inner)
      : inner_(std::move(inner)), info_(inner_->info()) {}

  std::unique_ptr<Dataset> inner_;
  DataInfo info_;
};

// A field of token numbers, for the schema of a text.
inline Field token_field(const std::string& name, Role role, const Shape& shape,
                         const std::string& tokenizer) {
  return {.name = name,
          .role = role,
          .dtype = DType::i32,
          .shape = shape,
          .stored_dtype = DType::i32,
          .tokenizer = tokenizer};
}

std::unique_ptr<Dataset> open_class_sequences(const DataRequest& request);
std::unique_ptr<Dataset> open_token_windows(const DataRequest& request);
std::unique_ptr<Dataset> open_parallel_text(const DataRequest& request);

}  // namespace lockstep::data
