#pragma once

#include <span>
#include <vector>

#include "data/readers/readers.hpp"
#include "data/transform.hpp"

namespace lockstep::data {

// The fields that --augment, --crop-size, --mean and --std apply to: first the image, and then
// those that follow its crops and flips. Refuses options that name no field, or have no effect.
Names augmented_fields(const DataRequest& request);

// Scales, crops and flips the fields of a grain.
class FieldTransforms {
 public:
  // `fields` are those of match_fields(). Refuses a result of another shape than the model's.
  FieldTransforms(const Schema& fields, const Names& augmented, const DataRequest& request);

  // The fields as the model gets them.
  const Schema& schema() const { return schema_; }
  const Scaler& scaler(size_t field) const { return transforms_[field].scaler(); }

  // One for each sample.
  std::vector<Crop> choose_crops(const GrainSpan& span) const;

  // From the rows of a float field, as stored, to float32.
  std::vector<std::byte> floats(size_t field, std::vector<std::byte> rows,
                                std::span<const Crop> crops) const;
  // For rows of u8, which are interpolated but not scaled.
  std::vector<std::byte> bytes(size_t field, std::vector<std::byte> rows,
                               std::span<const Crop> crops) const;
  // For the rows of an integer or Boolean field, in the model's type.
  std::vector<std::byte> integers(size_t field, std::vector<std::byte> rows,
                                  std::span<const Crop> crops) const;

 private:
  void add(const Field& stored, const Field& wanted, const Names& augmented,
           const DataRequest& request);

  std::string image_;  // the first augmented field
  bool normalizes_;
  Geometry geometry_;
  Schema schema_;
  std::vector<Transform> transforms_;  // by field
};

}  // namespace lockstep::data
