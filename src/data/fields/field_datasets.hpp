#pragma once

#include <memory>
#include <vector>

#include "data/readers/readers.hpp"

namespace lockstep::data {

// A run that reads its data as arrays stores this asset.
inline const std::string array_rules_asset = "reads-arrays";

// Whether the model takes x and y, or x alone.
inline bool has_plain_fields(const DataRequest& request) {
  const Schema& fields = request.fields;
  return fields[0].name == samples_field &&
         (fields.size() == 1 || (fields.size() == 2 && fields[1].name == targets_field));
}

// A prediction reads only the inputs, which come first.
inline Schema fields_to_read(const DataRequest& request) {
  Schema fields = request.fields;
  std::erase_if(fields, [&](const Field& field) {
    return field.role == Role::target && !request.wants_targets();
  });
  return fields;
}

std::unique_ptr<Dataset> open_field_dataset(std::vector<FileContents> files,
                                            const DataRequest& request);
std::unique_ptr<Dataset> open_array_adapter(const DataRequest& request);
FileContents synthetic_fields(const DataRequest& request);

}  // namespace lockstep::data
