#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/config/data_recipe.hpp"
#include "lockstep/config/model_recipe.hpp"
#include "lockstep/core/assets.hpp"
#include "lockstep/core/grain.hpp"

// How a sample of array or table data gets from its file into a Grain (paths are below src/data/):
//
//   readers/         Opening picks a reader by the file's content. The reader returns the file's
//                    inputs and targets as Arrays. readers/readers.hpp says how to add a format.
//   source.cpp       A Source joins the files into one sequence of rows, with the axes in the
//                    model's order and the labels checked. Values keep their stored dtype.
//   scan.cpp         One pass at start-up validates the values and computes the fingerprint.
//   dataset.cpp      Dataset::read() maps the indices of a GrainSpan to rows (order.cpp) and reads
//                    each row from the Source.
//   transform.cpp    The row is cropped, flipped and normalized, and appended to Grain::inputs[0].
//   loader.cpp       A Loader calls Dataset::read() ahead of the step, on background threads.
//
// Text (text/) and class sequences have their own Datasets, which the same Loader reads.

namespace lockstep {

enum class DataUse {
  training,    // shuffled and augmented as the recipe says
  evaluation,  // in the file's order
  prediction,  // in the file's order; targets are neither needed nor read
  held_out,    // as evaluation, but only the part of the training data that training leaves out
};

struct DataRequest {
  DataRecipe recipe;  // with the path of the set to open
  DataUse use = DataUse::training;
  TargetKind targets = TargetKind::classes;
  uint64_t seed = 0;
  // What the model requires. Data that does not fit is refused; 0 or empty accepts any.
  int64_t classes = 0;
  std::vector<std::string> class_names;
  Shape input_shape;
  std::vector<std::string> feature_names;  // a table's columns are then matched by name
  Assets assets;                           // such as the vocabulary of a run that has begun

  SampleKind samples = SampleKind::arrays;
  TextRecipe text;
  int64_t grain = 0;  // for parallel text, in tokens
  int64_t sequence_length = 0;
  bool binary_targets = false;   // the targets are values from 0 to 1
  bool integer_targets = false;  // the targets are values, but must be whole numbers
  // What the model takes for SampleKind::arrays: f32, i32 or u8. Integers must fit that type, come
  // as i32 in Grain::inputs[0], and are not divided by 255. The fingerprint is the same for all
  // three.
  DType input_dtype = DType::f32;

  bool shuffles() const { return use == DataUse::training && recipe.shuffle; }
  bool wants_targets() const { return use != DataUse::prediction; }
};

struct DataInfo {
  int64_t samples = 0;
  Shape input_shape;   // of one sample as the model gets it; images are {channels, height, width}
  Shape target_shape;  // of one sample's values; empty for class labels
  int64_t classes = 0;
  std::vector<std::string> class_names;    // empty where the labels are numbers
  std::vector<std::string> feature_names;  // empty but for a table with a header
  std::string summary;             // one line: format, count, shape, type, value range, classes
  Assets assets;                   // to be stored with the model, such as the tokenizer
  std::string unit = "sample";     // what `samples`, the batch and the grain count
  int64_t targets_per_sample = 1;  // at most; the loss is a mean over the targets
  bool has_held_out_part = false;  // opened for DataUse::held_out, the same path gives that part
};

// Samples ready for the model. All methods may be called from several threads at once.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual const DataInfo& info() const = 0;

  // A pure function of the request and the span.
  virtual Grain read(const GrainSpan& span) const = 0;

  // Of all grains with this many samples, the shape that takes the most memory.
  virtual GrainShape largest_grain(int64_t samples) const { return {samples}; }

  // For error messages: the file and row of each row of a grain, as "a.h5:/x, row 3".
  virtual std::vector<std::string> places(const GrainSpan& span) const = 0;

  // Equal for the same samples, wherever and however they are stored. It covers their count and
  // shape, every target, and up to 2^26 input values spread over the set.
  virtual std::string fingerprint() const = 0;
};

// Refuses a bad file before it returns, and uses no collective.
std::unique_ptr<Dataset> open_dataset(const DataRequest& request);

// The files and folders that a value of --data names. It may hold a list or a glob pattern.
std::vector<std::string> data_paths(const std::string& text);

// The same value of --data with absolute paths. A relative path that does not exist in the working
// folder is tried from `base`.
std::string with_absolute_paths(const std::string& text, const std::string& base = "");

struct PackResult {
  int64_t samples = 0;
  int64_t bytes = 0;    // of the file
  std::string summary;  // of what was read
  std::string fingerprint;
};

// Called before the file is created and after each few MiB. If it throws, the file is removed.
using PackProgress = std::function<void(int64_t done, int64_t samples)>;

// Streams the request's samples, unscaled and in their order, into contiguous /x and /y of an HDF5
// file, which appears only when it is complete. For prediction there is only /x.
PackResult pack_dataset(const DataRequest& request, const std::string& path, int threads,
                        const PackProgress& progress);

}  // namespace lockstep
