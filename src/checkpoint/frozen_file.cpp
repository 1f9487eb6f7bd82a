#include "lockstep/checkpoint/frozen_file.hpp"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

std::string frozen_name(std::vector<LazyTensor> tensors) {
  return fmt::format("frozen-{:.16}.h5", state_hash(0, std::move(tensors)));
}

Archive read_frozen_file(const std::filesystem::path& path) {
  Archive archive = read_archive(path);
  if (frozen_name(archive.tensors) != path.filename()) {
    refuse("{} holds other weights than its name says; restore the run's own", path.string());
  }
  return archive;
}

bool is_sound(const std::string& path) {
  try {
    read_frozen_file(path);
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::filesystem::path find_frozen_file(const std::string& checkpoint, const std::string& name) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  // Either the checkpoint or its folder may be a symbolic link.
  for (const fs::path& file :
       {fs::absolute(checkpoint).lexically_normal(), fs::weakly_canonical(checkpoint, ignored)}) {
    for (const fs::path& folder : {file.parent_path(), file.parent_path().parent_path()}) {
      if (fs::exists(folder / name, ignored)) {
        return folder / name;
      }
    }
  }
  refuse("{} needs its run's frozen weights; copy {} from the run folder, and put it beside it",
         checkpoint, name);
}

}  // namespace

FrozenFile::FrozenFile(const Model& model, std::string folder) : folder_(std::move(folder)) {
  for (const TensorSpec& tensor : model.spec().buffers) {
    if (tensor.frozen && std::ranges::count(model.traits().written, tensor.name) == 0) {
      names_.insert(model_prefix + tensor.name);
    }
  }
}

Links FrozenFile::store(const std::vector<LazyTensor>& state, const Assets& assets,
                        const WriteProgress& progress) {
  if (names_.empty()) {
    return {};
  }
  std::vector<LazyTensor> tensors = asset_tensors(assets);
  std::ranges::copy_if(state, std::back_inserter(tensors),
                       [&](const LazyTensor& tensor) { return names_.contains(tensor.name); });
  const std::string name = frozen_name(tensors);
  const std::string path = folder_ + "/" + name;
  if (!(path == sound_path_ ? is_archive(path) : is_sound(path))) {
    write_archive(path, {}, tensors, progress);
  }
  sound_path_ = path;
  Links links;
  for (const LazyTensor& tensor : tensors) {
    links[tensor.name] = "../" + name;
  }
  return links;
}

void follow_links(Archive& archive, const std::string& path) {
  const Links& links = archive.fields.links;
  if (links.empty()) {
    return;
  }
  const std::string name = std::filesystem::path(links.begin()->second).filename();
  if (!glob_matches(frozen_file_pattern, name)) {
    refuse("{} is no lockstep checkpoint: it links to {}", path, name);
  }
  Archive frozen = read_frozen_file(find_frozen_file(path, name));
  std::ranges::move(frozen.tensors, std::back_inserter(archive.tensors));
  std::ranges::sort(archive.tensors, {}, &LazyTensor::name);
}

void copy_to_run_folder(const std::string& checkpoint, const std::string& path) {
  Archive archive = read_archive(checkpoint);
  for (auto& [name, target] : archive.fields.links) {
    target = std::filesystem::path(target).filename();
  }
  write_archive(path, archive.fields, archive.tensors);
}

}  // namespace lockstep
