#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "data/array.hpp"
#include "lockstep/data/dataset.hpp"

// To add a file format: write a reader in this folder that returns a FileContents, declare it here,
// and call it from open_file() in detect_format.cpp. raw_array() serves uncompressed values, and a
// SpooledFile values that must be parsed first; named_arrays.hpp picks among several
// arrays. Then add a seed to tests/fuzz/seeds.py.

namespace lockstep::data {

using Names = std::vector<std::string>;

// The value of --data is a comma-separated list of PATH, PATH:ARRAY or PATH+TARGETS, where PATH may
// be a glob pattern. A name that exists as written is never split.
struct Location {
  std::string path;
  std::string array;         // of the samples, in a file with several
  std::string targets_path;  // for a file with one array
};

// locations.cpp parses the list and expands its patterns. Refuses a pattern that matches nothing.
std::vector<Location> locate(const std::string& text);

// What a format says about the axes of its inputs.
enum class Axes {
  model_order,            // the sample axis, then the model's order
  samples_first,          // channels may be first or last
  samples_first_or_last,  // MATLAB's users store samples either way
};

struct ParsedTable;

// What one file, or one folder of images, holds.
struct FileContents {
  std::string format;  // for the summary
  ArrayPointer inputs;
  ArrayPointer targets;         // null if there are none
  std::string missing_targets;  // the error to report if they are needed, with the fix
  Axes axes = Axes::samples_first;
  std::map<std::string, ArrayPointer> extra_inputs;  // those that the request names, if present

  // What the file says about them, for the schema.
  std::string input_name;  // these two in a file of named arrays
  std::string target_name;
  double divisor = 0;  // the full scale of pixels; 0 where the format does not say
  double target_divisor = 0;
  std::vector<Column> columns;  // how a table's columns make up `inputs`
  std::vector<Column> target_columns;
  Names class_names;               // by label, if the file names its classes
  bool is_offset_applied = false;  // --label-offset has already been subtracted
  ArrayPointer weights;            // of --sample-weights; null if the file has none
  Schema packed_from;              // of a packed file: how its original was read

  // A table's cells, which encode_tables() turns into the members above.
  std::shared_ptr<const ParsedTable> table;

  Names files;  // every file whose bytes reach the arrays, except those that file_name() gives
  std::function<std::string(int64_t)> file_name;  // of a row, where each has a file of its own
  std::function<std::string(int64_t)> row_name;   // replaces "row N" in messages
  Names notes;                                    // for the summary: what was skipped or assumed
  std::string synthetic_key;                      // synthetic data: all that it depends on
  // The schema is migrated, and a new run would read this file differently or refuse it.
  bool needs_old_rules = false;
  // Empty files to create in DataRequest::cache_folder. Each spares later jobs a slow check.
  Names cache_markers;
};

// A packed file has its sample weights under this name, whatever the original called them.
inline const std::string packed_weights_array = "sample_weights";

// What a packed file records of its original's field; all defaults for any other file.
inline const Field& original_of(const FileContents& contents, const std::string& name) {
  static const Field none;
  const Field* found = find_field(contents.packed_from, name);
  return found != nullptr ? *found : none;
}

// Whether a run of checkpoint format 1 or 2 stored this schema. Such a run reads files by the rules
// that it was trained with.
inline bool is_migrated(const Schema& schema) {
  return !schema.empty() && !schema[0].stored_dtype;
}

// Opens each file that the request's path names, with the reader that its content selects.
std::vector<FileContents> open_files(const DataRequest& request);

inline std::string synthetic_split(const DataRequest& request) {
  return request.is_for_training() ? "training" : "held-out";
}
int64_t synthetic_classes(const DataRequest& request);
FileContents synthetic_contents(const DataRequest& request);

bool is_hdf5(const Storage& storage);
FileContents read_hdf5(const StoragePointer& storage, const Location& location,
                       const DataRequest& request);

bool is_classic_netcdf(const Storage& storage);
FileContents read_classic_netcdf(const StoragePointer& storage, const Location& location,
                                 const DataRequest& request);

bool is_idx(const Storage& storage);
ArrayPointer read_idx(const StoragePointer& storage, const std::string& place);

bool is_npy(const Storage& storage);
ArrayPointer read_npy(const StoragePointer& storage, const std::string& place);
bool is_zip(const Storage& storage);
FileContents read_npz(const StoragePointer& storage, const Location& location,
                      const DataRequest& request);

bool is_cifar(const Storage& storage);
FileContents read_cifar(const StoragePointer& storage, const std::string& path);

// A folder of class folders; or, without targets, a folder of images or one image.
FileContents read_image_folder(const std::string& path, const DataRequest& request);

// names.cpp: the conventional names of arrays, files and classes.

// The names that the targets may have, for samples named "train-images" or "X_test.npy".
Names target_names_for(const std::string& name);

// Sorts bytewise, as torchvision does; but "2" before "10" where all names are whole numbers.
void sort_class_names(Names& names);

// "a, b, c", cut short where there are many.
std::string name_list(const Names& names);

}  // namespace lockstep::data
