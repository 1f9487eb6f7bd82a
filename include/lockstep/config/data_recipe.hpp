#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/config/augmentation.hpp"
#include "lockstep/config/settings.hpp"
#include "lockstep/core/dtype.hpp"
#include "lockstep/core/schema.hpp"
#include "lockstep/core/shape.hpp"

namespace lockstep {

enum class DecimalMark { automatic, point, comma };

inline constexpr int64_t no_void_label = INT64_MIN;

// How files are read, where their content does not say.
struct ReadingOptions {
  std::string x_name;  // of an array in an HDF5 or .npz file
  std::string y_name;
  std::vector<std::string> ignored_arrays;
  std::string axes;  // one letter each, such as "nhwc"
  Shape sample_shape;
  double divisor = 0;  // these two are 0 where the data decides
  double target_divisor = 0;
  int64_t label_offset = 0;
  int64_t void_label = no_void_label;

  std::string encoding;     // of text and tables, as iconv names it; empty for UTF-8
  std::string token_dtype;  // of a file of bare token numbers: "uint16" or "uint32"

  std::string header;  // "true" or "false"; empty where the table decides
  // Each is a name, a number from 1, "first" or "last".
  std::vector<std::string> label_columns;
  std::vector<std::string> ignored_columns;
  std::vector<std::string> kept_columns;
  std::vector<std::string> category_columns;
  std::vector<std::string> missing_values;
  DecimalMark decimal_mark = DecimalMark::automatic;

  Shape image_size;  // {height, width}
  int64_t channels = 0;

  std::string sample_weights;  // an array or a column
};

// The part of a recipe that says which samples a step sees.
// The two values of --data that name no file. The second stores its samples as images are, in u8.
inline constexpr const char* synthetic_floats = "synthetic";
inline constexpr const char* synthetic_bytes = "synthetic-bytes";

inline bool names_synthetic_data(const std::string& path) {
  return path == synthetic_floats || path == synthetic_bytes;
}

struct DataRecipe {
  std::string path;               // or a name of synthetic data
  std::vector<double> mean;       // one value, or one per channel; empty for none
  std::vector<double> deviation;  // --std
  bool shuffle = true;
  Augmentation augmentation;
  Shape crop_size;  // {height, width}; empty for the whole image
  bool fixed_targets = false;
  ReadingOptions reading;
  int64_t synthetic_samples = 4096;
  Shape synthetic_shape = {1, 28, 28};
  std::vector<std::string> augment_fields;  // of a captured model: those that --augment moves

  bool is_synthetic() const { return names_synthetic_data(path); }
  bool normalizes() const { return !mean.empty() || !deviation.empty(); }
  bool transforms() const { return normalizes() || augmentation.any() || !crop_size.empty(); }
};

enum class SampleKind {
  arrays,
  class_sequences,  // several images of one class
  text,
  parallel_text,
  fields,  // named arrays, as they are stored
};

enum class TargetKind { classes, values };

// What a model requires of its data. A field that is 0 or empty is taken from the data.
struct DataNeeds {
  SampleKind samples = SampleKind::arrays;
  TargetKind targets = TargetKind::classes;
  Shape input_shape;
  int64_t classes = 0;
  bool integer_targets = false;  // see DataRequest for the rest
  DType input_dtype = DType::f32;
  Schema extra_inputs;
  std::string input_name;
  Schema fields;
};

std::vector<Setting> data_settings(DataRecipe& recipe);

// The part of data_settings() that decides which samples a file holds.
std::vector<Setting> source_settings(DataRecipe& recipe);

// Whether the option only says where or how a file is read. A restart may change such options,
// because the fingerprint of the samples is compared in their place.
bool only_locates_data(const std::string& option);

}  // namespace lockstep
