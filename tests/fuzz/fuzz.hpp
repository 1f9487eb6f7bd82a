#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "data/samples.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::test {

// The targets. Each may refuse its input; any other exception is a finding.
void fuzz_arrays(std::string_view input);
void fuzz_captured(std::string_view input);
void fuzz_csv(std::string_view input);
void fuzz_image(std::string_view input);
void fuzz_onnx(std::string_view input);
void fuzz_recipe(std::string_view input);
void fuzz_tokenizer(std::string_view input);
void fuzz_weights(std::string_view input);

inline void require(bool holds, const char* property) {
  if (!holds) {
    std::fprintf(stderr, "broken: %s\n", property);
    std::abort();
  }
}

// Bytes under a path, without a disk.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes) : descriptor_(memfd_create("fuzz", 0)) {
    require(write(descriptor_, bytes.data(), bytes.size()) == std::ssize(bytes),
            "a file is written");
  }
  ~MemoryFile() { close(descriptor_); }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;

  std::string path() const { return "/proc/self/fd/" + std::to_string(descriptor_); }

 private:
  int descriptor_;
};

// The first byte of an input chooses how the rest is opened.
inline uint8_t take_choice(std::string_view& input) {
  const uint8_t choice = input.empty() ? 0 : input[0];
  input.remove_prefix(input.empty() ? 0 : 1);
  return choice;
}

// The two lowest bits of `choice` pick the use and the kind of target.
inline void open_and_read(DataRequest request, uint8_t choice) {
  request.use = (choice & 1) != 0 ? DataUse::prediction : DataUse::training;
  request.targets = (choice & 2) != 0 ? TargetKind::values : TargetKind::classes;
  const auto dataset = open_dataset(request);
  const Grain grain = dataset->read({.samples = std::min<int64_t>(dataset->info().samples, 4)});
  if (grain.inputs.size() == 2 && request.targets == TargetKind::classes) {
    for (const int32_t label : grain.inputs[1].as<int32_t>()) {
      require(label >= 0 && label < dataset->info().classes, "every label is a class");
    }
  }
}

// HDF5's own parser is not under test.
inline bool is_for_hdf5(std::string_view input) {
  return input.find("\x89HDF") != std::string_view::npos;
}

}  // namespace lockstep::test
