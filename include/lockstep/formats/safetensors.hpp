#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/core/tensor.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep {

// By content, not by name.
bool is_safetensors(const std::string& path);

// A file whose header has been checked. Its tensors are read one at a time.
class SafetensorsFile {
 public:
  struct Entry {
    DType dtype = DType::f32;
    Shape shape;
    int64_t begin = 0;  // within the bytes that follow the header
    int64_t end = 0;
  };

  explicit SafetensorsFile(const std::string& path);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  const Shape& shape(const std::string& name) const { return entry(name).shape; }
  // Entries that are not text are left out.
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  // Floats of every width come back as f32, and integers as i64. `crc` gets the stored bytes'
  // CRC-32.
  Tensor read(const std::string& name, uint32_t* crc = nullptr) const;

 private:
  const Entry& entry(const std::string& name) const;

  std::string path_;
  InputFile file_;
  int64_t data_start_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> metadata_;
};

std::vector<NamedTensor> read_safetensors(const std::string& path);

// Reads only the metadata, so it takes tensors of any type.
std::map<std::string, std::string> read_safetensors_metadata(const std::string& path);

// Atomic: the file appears only when it is complete.
void write_safetensors(const std::string& path, const std::vector<TensorView>& tensors,
                       const std::map<std::string, std::string>& metadata);

}  // namespace lockstep
