#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/core/tensor.hpp"
#include "lockstep/formats/atomic_file.hpp"

namespace lockstep {

struct PredictionLayout {
  int64_t samples = 0;
  Shape output_shape;  // of one sample
  bool classifies = false;
  std::vector<std::string> class_names;  // may be empty
  int64_t label_offset = 0;              // the label of class 0, where the classes are numbers
  std::function<std::string(int64_t)> file_name;  // of a sample; unset unless each has its own
};

// Streams a model's outputs, in order, to a file that appears only on commit().
class PredictionWriter {
 public:
  virtual ~PredictionWriter() = default;
  void append(const Tensor& outputs);  // f32 {count, output_shape...}
  void commit();                       // fails unless every row has been appended

 protected:
  PredictionWriter(const std::string& path, const PredictionLayout& layout);
  virtual void write(std::span<const float> outputs, int64_t count) = 0;
  virtual void finish() {}

  const std::string path_;
  const PredictionLayout layout_;
  const int64_t width_;
  AtomicFile file_;
  int64_t written_ = 0;
};

// Quoted, and with an apostrophe before what a spreadsheet would run as a formula.
std::string csv_text_cell(std::string_view text);

// CSV for a name that ends in .csv; otherwise HDF5 with /output.
std::unique_ptr<PredictionWriter> open_prediction_writer(const std::string& path,
                                                         const PredictionLayout& layout);

}  // namespace lockstep
