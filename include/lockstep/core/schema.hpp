#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/core/dtype.hpp"
#include "lockstep/core/shape.hpp"

// A sample is a set of named, typed fields, and a schema describes them. Training derives the
// schema from its data and stores it in every checkpoint. Whatever that model reads later
// (validation, eval, predict, a resume, --init-from) is read through the stored schema and matched
// by name, so nothing is inferred twice.

namespace lockstep {

// A column of a table. Its features are the number itself, or one 0 or 1 for each category; and
// then, if `has_gaps`, one that is 1 where the cell is missing.
struct Column {
  std::string name;                     // as the header spells it; empty without a header
  std::vector<std::string> categories;  // empty for a column of numbers
  bool has_gaps = false;
  double fill = 0;   // replaces a missing number
  std::string unit;  // "%", "date" or a currency's sign, where the cells have one

  int64_t features() const;
  bool operator==(const Column&) const = default;
};

enum class Role { input, target };

struct Field {
  // ---- What the model gets
  std::string name;
  Role role = Role::input;
  DType dtype = DType::f32;
  Shape shape;  // of one sample; images are {channels, height, width}, and a class label is {}

  // ---- Where it came from
  std::string array;  // in an HDF5, netCDF or .npz file
  std::string axes;   // their stored order, as for --data-layout; empty if it is the model's
  // Unset in a schema that was migrated from checkpoint formats 1 and 2. Those recorded only the
  // shapes, the names of the classes and, in lower case, the names of the columns.
  std::optional<DType> stored_dtype;
  std::vector<Column> columns;              // of a table, in the order of their features
  std::vector<std::string> missing_values;  // the cells that marked a gap, if they were stated
  Shape image_size;                         // {height, width} before any crop
  std::string tokenizer;  // its kind, for text; the run's assets hold its vocabulary

  // ---- From a stored number to the model's. --mean and --std follow, and are in the recipe.
  double divisor = 1;
  std::vector<std::string> classes;   // empty where the labels are numbers
  int64_t label_offset = 0;           // the stored label of class 0
  std::optional<int64_t> void_label;  // a stored label that the loss ignores
  double low = 0;                     // the range of the results, in the start-up check
  double high = 0;

  bool operator==(const Field&) const = default;
};

// Grain::inputs has a tensor for each field, in this order: the inputs, then any target.
using Schema = std::vector<Field>;

// The names of the first input and of the target. Further inputs have the model's names for them.
inline const std::string samples_field = "x";
inline const std::string targets_field = "y";

// Null if there is none.
const Field* find_field(const Schema& schema, const std::string& name);

// The targets' class names; none if they are not named classes.
std::vector<std::string> class_names(const Schema& schema);

// Where two schemas turn the same stored numbers into different samples, each as "what: a -> b".
std::vector<std::string> scaling_changes(const Schema& before, const Schema& after);

}  // namespace lockstep
