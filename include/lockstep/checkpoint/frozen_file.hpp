#pragma once

#include <set>
#include <string>
#include <vector>

#include "lockstep/formats/archive.hpp"
#include "lockstep/nn/model.hpp"

// A run with frozen weights stores them once, with its assets, in RUN/frozen-HASH.h5. Its
// checkpoints link to that file. The name follows from the content, so a file never changes.

namespace lockstep {

inline constexpr const char* frozen_file_pattern = "frozen-????????????????.h5";

class FrozenFile {
 public:
  FrozenFile(const Model& model, std::string folder);

  // Writes the file, unless it is there and sound. Returns the links for a file in checkpoints/;
  // none for a model without frozen weights.
  Links store(const std::vector<LazyTensor>& state, const Assets& assets,
              const WriteProgress& progress);

 private:
  std::string folder_;
  std::set<std::string> names_;  // of the tensors that no step changes
  std::string sound_path_;       // the file that this job has written or read
};

// Adds the linked tensors to an archive from `path`. The frozen file may be beside it or one folder
// up. Refuses one that is missing or is another.
void follow_links(Archive& archive, const std::string& path);

// Writes a checkpoint that has links again, for the run folder itself.
void copy_to_run_folder(const std::string& checkpoint, const std::string& path);

}  // namespace lockstep
