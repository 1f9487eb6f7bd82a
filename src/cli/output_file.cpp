#include "cli/output_file.hpp"

#include <filesystem>

#include "lockstep/formats/archive.hpp"

namespace lockstep {

void check_output(const std::string& out, const std::vector<std::string>& inputs,
                  const RunRecord*) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (out.empty()) {
    refuse("name the file to write with --out");
  }
  if (fs::is_directory(out, ignored)) {
    refuse("--out {} is a folder; name a file", out);
  }
  const fs::path folder = fs::absolute(out).parent_path();
  if (!fs::is_directory(folder, ignored)) {
    refuse("--out {} is in a folder that does not exist; create {}", out, folder.string());
  }
  if (is_archive(out)) {
    refuse("--out {} would overwrite a checkpoint; name another file", out);
  }
  for (const std::string& input : inputs) {
    if (fs::equivalent(out, input, ignored)) {
      refuse("--out {} would overwrite the input; name another file", out);
    }
  }
}

}  // namespace lockstep
