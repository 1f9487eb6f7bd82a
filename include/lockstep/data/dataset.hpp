#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/config/data_recipe.hpp"
#include "lockstep/config/model_recipe.hpp"
#include "lockstep/core/assets.hpp"
#include "lockstep/core/grain.hpp"
#include "lockstep/core/schema.hpp"

// How a sample of array or table data gets from its file into a Grain (paths are below src/data/):
//
//   readers/         Opening picks a reader by the file's content. The reader returns the file's
//                    inputs and targets as Arrays. readers/readers.hpp says how to add a format.
//   source.cpp       A Source joins the files into one sequence of rows for each field, with the
//                    axes in the model's order and the labels checked. Values keep their dtype.
//   scan.cpp         One pass at start-up validates the values and computes the fingerprint. From
//                    their range, or from the run's schema, scaling.cpp decides what they mean.
//   dataset.cpp      Dataset::read() maps the indices of a GrainSpan to rows (order.cpp) and reads
//                    each field of each row from the Source.
//   transform.cpp    The row is cropped and flipped as geometry.cpp chose for its sample, scaled,
//                    and appended to its field's tensor in Grain::inputs.
//                    For a GPU, samples of bytes stay unscaled; see Dataset::read_bytes().
//   augment/         Colours change, boxes are erased and samples are mixed, if --augment says so.
//   loader.cpp       A Loader calls Dataset::read() ahead of the step, on background threads.
//
// Text (text/) and class sequences have their own Datasets, which the same Loader reads.

namespace lockstep {

enum class DataUse {
  training,    // shuffled and augmented as the recipe says
  evaluation,  // in the file's order
  prediction,  // in the file's order; targets are neither needed nor read
  held_out,    // as evaluation, but only the part of the training data that training leaves out
  packing,     // as training, but no value is scaled
};

struct DataRequest {
  DataRecipe recipe;  // with the path of the set to open
  DataUse use = DataUse::training;
  TargetKind targets = TargetKind::classes;
  uint64_t seed = 0;
  // What the model requires. Data that does not fit is refused; 0 or empty accepts any.
  int64_t classes = 0;
  Shape input_shape;
  Schema extra_inputs;     // further inputs, each read from the array of its name
  std::string input_name;  // the model's name for the samples, if it has further inputs
  // For SampleKind::fields: the model's arguments, the inputs first. `stored_dtype` is the type of
  // the example that it was exported with.
  Schema fields;
  // What the model was trained on, by this run or by that of --init-from; empty for a new model.
  // Its columns, categories, classes and scaling then hold for this data too.
  Schema schema;
  bool is_from_other_run = false;  // the schema is that of --init-from
  Assets assets;                   // such as the vocabulary of a run that has begun
  // Where an earlier job of the run may have left work that is slow to repeat; empty for nowhere.
  std::string cache_folder;

  SampleKind samples = SampleKind::arrays;
  TextRecipe text;
  int64_t grain = 0;  // for parallel text, in tokens
  int64_t sequence_length = 0;
  bool binary_targets = false;   // the targets are values from 0 to 1
  bool integer_targets = false;  // the targets are values, but must be whole numbers
  bool cross_entropy = false;    // they are labels, for samples or for positions, and may be void
  bool reads_targets = true;     // false packs the samples alone
  // What the model takes for SampleKind::arrays: f32, i32 or u8. Integers must fit that type, and
  // come as i32. The fingerprint is the same for all three.
  DType input_dtype = DType::f32;
  bool gives_weights = false;        // see Grain::inputs
  bool counts_classes = false;       // for DataInfo::class_counts
  int64_t batch = 0;                 // within which samples are mixed
  bool loss_takes_partners = false;  // a built-in loss, so the targets themselves need no mixing

  bool shuffles() const { return use == DataUse::training && recipe.shuffle; }
  bool wants_targets() const { return reads_targets && use != DataUse::prediction; }
  // Whether this is data to learn from, so that options that do not fit it are mistakes.
  bool is_for_training() const {
    return use == DataUse::training || (use == DataUse::packing && reads_targets);
  }
};

struct DataInfo {
  int64_t samples = 0;
  Schema schema;  // of the grains that read() returns
  int64_t classes = 0;
  std::string summary;             // one line: format, count, shape, type, value range, classes
  Assets assets;                   // to be stored with the model, such as the tokenizer
  std::string unit = "sample";     // what `samples`, the batch and the grain count
  int64_t targets_per_sample = 1;  // at most; the loss is a mean over the targets
  bool has_held_out_part = false;  // opened for DataUse::held_out, the same path gives that part
  bool fingerprint_covers_all = true;
  // For samples that are stored as u8 and read as floats: the float that each byte becomes, as
  // {channels, 256}, or {1, 256} for all channels.
  std::optional<Tensor> byte_values;
  std::vector<int64_t> class_counts;  // up to the highest label, where a sample has one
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

  // The file that holds this sample alone, as in a folder of images; empty if it has none.
  virtual std::string file_name(int64_t /*sample*/) const { return ""; }

  // Every file whose bytes reach the samples, in the order of the samples.
  virtual std::vector<std::string> files() const { return {}; }

  // Saves in DataRequest::cache_folder what a later job can use again. The caller holds the run's
  // lock.
  virtual void write_cache() const {}

  // Equal for the same samples, wherever and however they are stored. It covers their count and
  // shape, every target, and up to 2^26 input values spread over the set.
  virtual std::string fingerprint() const = 0;

  // As read(), except that samples with DataInfo::byte_values stay in u8.
  virtual Grain read_bytes(const GrainSpan& span) const { return read(span); }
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

// Streams the samples of a request for DataUse::packing, unscaled and in their order, into
// contiguous /x and /y of an HDF5 file, which appears only when it is complete.
PackResult pack_dataset(const DataRequest& request, const std::string& path, int threads,
                        const PackProgress& progress);

}  // namespace lockstep
