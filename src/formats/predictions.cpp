#include "lockstep/formats/predictions.hpp"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/hdf5.hpp"

namespace lockstep {
namespace {

// The argmax. Ties go to the lowest index.
int64_t best_class(std::span<const float> logits) {
  return std::ranges::max_element(logits) - logits.begin();
}

class CsvWriter final : public PredictionWriter {
 public:
  CsvWriter(const std::string& path, const PredictionLayout& layout)
      : PredictionWriter(path, layout) {
    std::string header = layout.classifies ? "row,class" : "row";
    for (int64_t i = 0; i < width_; ++i) {
      if (is_named(i)) {
        header += "," + csv_text_cell("logit_" + layout.class_names[i]);
      } else {
        header += fmt::format(",{}_{}", layout.classifies ? "logit" : "output",
                              layout.classifies ? i + layout.label_offset : i);
      }
    }
    file_.write(header + (layout.file_name ? ",file\n" : "\n"));
  }

 private:
  bool is_named(int64_t index) const { return index < std::ssize(layout_.class_names); }

  void write(std::span<const float> outputs, int64_t count) override {
    std::string lines;
    for (int64_t row = 0; row < count; ++row) {
      const std::span<const float> values = outputs.subspan(row * width_, width_);
      lines += std::to_string(written_ + row);
      if (layout_.classifies) {
        const int64_t best = best_class(values);
        lines += ',';
        lines += is_named(best) ? csv_text_cell(layout_.class_names[best])
                                : std::to_string(best + layout_.label_offset);
      }
      for (const float value : values) {
        lines += fmt::format(",{}", value);
      }
      if (layout_.file_name) {
        lines += ',' + csv_text_cell(layout_.file_name(written_ + row));
      }
      lines += '\n';
    }
    file_.write(lines);
  }
};

class Hdf5Writer final : public PredictionWriter {
 public:
  Hdf5Writer(const std::string& path, const PredictionLayout& layout)
      : PredictionWriter(path, layout) {
    hdf5::writing(path_, [&] {
      root_ = hdf5::create_file(file_.partial_path());
      output_ = hdf5::create_dataset(root_, "output", H5T_NATIVE_FLOAT,
                                     batched(layout.samples, layout.output_shape));
      if (layout.classifies) {
        classes_ = hdf5::create_dataset(root_, "class", H5T_NATIVE_INT64, {layout.samples});
      }
      hdf5::write_text_list(root_, "class_names", layout.class_names);
      std::vector<std::string> files;
      for (int64_t row = 0; layout.file_name && row < layout.samples; ++row) {
        files.push_back(layout.file_name(row));
      }
      hdf5::write_text_list(root_, "file", files);
    });
  }

 private:
  void write(std::span<const float> outputs, int64_t count) override {
    hdf5::writing(path_, [&] {
      hdf5::write_rows(output_, H5T_NATIVE_FLOAT, written_, count, outputs.data());
      if (layout_.classifies) {
        std::vector<int64_t> best(count);
        for (int64_t row = 0; row < count; ++row) {
          best[row] = best_class(outputs.subspan(row * width_, width_)) + layout_.label_offset;
        }
        hdf5::write_rows(classes_, H5T_NATIVE_INT64, written_, count, best.data());
      }
    });
  }

  void finish() override {
    hdf5::writing(path_, [&] {
      output_.close();
      classes_.close();
      root_.close();
    });
  }

  hdf5::Handle root_;
  hdf5::Handle output_;
  hdf5::Handle classes_;
};

}  // namespace

PredictionWriter::PredictionWriter(const std::string& path, const PredictionLayout& layout)
    : path_(path), layout_(layout), width_(element_count(layout.output_shape)), file_(path) {}

void PredictionWriter::append(const Tensor& outputs) {
  const int64_t count = outputs.shape.at(0);
  if (std::ssize(outputs.as<float>()) != count * width_ || written_ + count > layout_.samples) {
    fail("outputs of shape {} do not fit {}", shape_text(outputs.shape), path_);
  }
  write(outputs.as<float>(), count);
  written_ += count;
}

void PredictionWriter::commit() {
  if (written_ != layout_.samples) {
    fail("{} got {} of its {} rows", path_, written_, layout_.samples);
  }
  finish();
  file_.commit();
}

std::string csv_text_cell(std::string_view text) {
  return fmt::format("\"{}{}\"", text.find_first_of("=+-@\t\r") == 0 ? "'" : "",
                     boost::replace_all_copy(std::string(text), "\"", "\"\""));
}

std::unique_ptr<PredictionWriter> open_prediction_writer(const std::string& path,
                                                         const PredictionLayout& layout) {
  if (lower_case(path).ends_with(".csv")) {
    return std::make_unique<CsvWriter>(path, layout);
  }
  return std::make_unique<Hdf5Writer>(path, layout);
}

}  // namespace lockstep
