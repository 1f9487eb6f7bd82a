// Picks the reader for each file, by its content.

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "data/fields/fields.hpp"
#include "data/image/image.hpp"
#include "data/readers/image_files.hpp"
#include "data/readers/readers.hpp"
#include "data/spooled_file.hpp"
#include "data/tables/tables.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

// Finds the file of targets beside a file of samples. Each folder is listed once.
class Siblings {
 public:
  // The file whose name, with or without .gz, marks it as the targets of `path`. Empty unless there
  // is exactly one such name.
  std::string targets_beside(const fs::path& path) {
    const Listing& listing = list(path.parent_path());
    std::set<std::string> found;
    for (const std::string& wanted : target_names_for(plain_name(path))) {
      for (auto [at, end] = listing.equal_range(wanted); at != end; ++at) {
        found.insert(at->second);
      }
    }
    const bool is_unique =
        !found.empty() && plain_name(*found.begin()) == plain_name(*found.rbegin());
    return is_unique ? (path.parent_path() / *found.begin()).string() : "";
  }

 private:
  using Listing = std::multimap<std::string, std::string>;  // by plain name in lower case

  static std::string plain_name(const fs::path& file) {
    return file.extension() == ".gz" ? file.stem() : file.filename();
  }

  const Listing& list(const fs::path& folder) {
    const auto [found, is_new] = folders_.try_emplace(folder.string());
    if (is_new) {
      std::error_code unreadable;
      for (const auto& entry : fs::directory_iterator(folder / ".", unreadable)) {
        found->second.emplace(lower_case(plain_name(entry.path())), entry.path().filename());
      }
    }
    return found->second;
  }

  std::map<std::string, Listing> folders_;
};

// For the formats that hold one array; null for any other.
ArrayPointer single_array(const StoragePointer& storage, const std::string& path) {
  if (is_npy(*storage)) {
    return read_npy(storage, path);
  }
  return is_idx(*storage) ? read_idx(storage, path) : nullptr;
}

FileContents array_pair(const StoragePointer& storage, const std::string& path,
                        std::string targets_path, bool wants_targets, Siblings& siblings) {
  FileContents contents = {.format = is_npy(*storage) ? "NumPy" : "IDX",
                           .inputs = single_array(storage, path)};
  if (targets_path.empty() && wants_targets) {
    targets_path = siblings.targets_beside(path);
  }
  if (targets_path.empty()) {
    contents.missing_targets = fmt::format(
        "found no one file of labels beside {0}; name it as in train-images and train-labels, or "
        "x.npy and y.npy, or give both as {0}+LABELS",
        path);
    return contents;
  }
  contents.targets = single_array(open_storage(targets_path), targets_path);
  if (!contents.targets) {
    refuse("{} should hold the targets for {}, but is neither IDX nor .npy", targets_path, path);
  }
  contents.files.push_back(targets_path);
  contents.notes.push_back("targets from " + fs::path(targets_path).filename().string());
  return contents;
}

bool holds_named_arrays(const Storage& storage) {
  return is_classic_netcdf(storage) || is_hdf5(storage) || is_zip(storage);
}

FileContents read_named_arrays(const StoragePointer& storage, const Location& location,
                               const DataRequest& request) {
  if (is_classic_netcdf(*storage)) {
    return read_classic_netcdf(storage, location, request);
  }
  // libhdf5 and libzip open a file by its name, so they cannot read the decompressed copy.
  if (dynamic_cast<const SpooledFile*>(storage.get()) != nullptr) {
    refuse("{} is an HDF5 or zip file within gzip; unpack it with gunzip", location.path);
  }
  return is_zip(*storage) ? read_npz(storage, location, request)
                          : read_hdf5(storage, location, request);
}

[[noreturn]] void refuse_unknown(const Storage& storage, const std::string& path) {
  constexpr std::pair<std::string_view, std::string_view> others[] = {
      {"MATLAB", "a MATLAB file from before version 7.3; save it with -v7.3"},
      {"\x80",
       "a Python pickle, which cannot be read safely; use CIFAR's binary version, or save the "
       "arrays with numpy.savez"},
      {"PAR1", "a Parquet file; save it as CSV"},
      {"\xD0\xCF\x11\xE0", "an Excel workbook; save it as CSV"},
      {"BZh", "compressed with bzip2; unpack it"},
      {"\xFD"
       "7zXZ",
       "compressed with xz; unpack it"},
      {"\x28\xB5\x2F\xFD", "compressed with zstd; unpack it"}};
  const std::string start = storage.text(0, 8);
  for (const auto& [signature, description] : others) {
    if (start.starts_with(signature)) {
      refuse("{} is {}", path, description);
    }
  }
  if (storage.text(257, 5) == "ustar") {
    refuse("{} is a tar archive; unpack it", path);
  }
  refuse(
      "{} is {}; --data takes HDF5, netCDF, MATLAB 7.3, .npz, .npy, IDX, CIFAR binary, CSV, TSV, "
      "or a folder of images",
      path, start.empty() ? "empty" : "truncated or in an unknown format");
}

FileContents open_file(const Location& location, const DataRequest& request, Siblings& siblings) {
  const std::string& path = location.path;
  std::error_code unreadable;
  if (fs::is_directory(path, unreadable)) {
    return location.targets_path.empty() ? read_image_folder(path, request)
                                         : read_images_and_masks(location, request);
  }
  const StoragePointer storage = open_storage(path);
  const bool has_one_array = is_npy(*storage) || is_idx(*storage);
  const bool has_named_arrays = holds_named_arrays(*storage);
  if (!location.targets_path.empty() && !has_one_array) {
    refuse("{} is neither IDX nor .npy, so it takes no second file of targets", path);
  }
  if (!location.array.empty() && !has_named_arrays) {
    refuse("{} is not HDF5, netCDF or .npz, so it has no array '{}'", path, location.array);
  }
  if (has_named_arrays) {
    return read_named_arrays(storage, location, request);
  }
  if (is_cifar(*storage)) {
    return read_cifar(storage, path);
  }
  if (has_one_array) {
    return array_pair(storage, path, location.targets_path, request.wants_targets(), siblings);
  }
  if (is_image(storage->text(0, 8))) {
    return read_image_folder(path, request);
  }
  if (is_text(*storage)) {
    return read_csv(storage, path, request);
  }
  refuse_unknown(*storage, path);
}

}  // namespace

std::optional<FileContents> open_named_arrays(const Location& location,
                                              const DataRequest& request) {
  std::error_code unreadable;
  if (!location.targets_path.empty() || fs::is_directory(location.path, unreadable)) {
    return std::nullopt;
  }
  const StoragePointer storage = open_storage(location.path);
  if (!holds_named_arrays(*storage)) {
    return std::nullopt;
  }
  return read_named_arrays(storage, location, request);
}

std::vector<FileContents> open_files(const DataRequest& request) {
  if (request.recipe.is_synthetic()) {
    return {synthetic_contents(request)};
  }
  const std::vector<Location> locations = locate(request.recipe.path);
  Siblings siblings;
  std::vector<FileContents> files;
  files.reserve(locations.size());
  for (const Location& location : locations) {
    FileContents& contents = files.emplace_back(open_file(location, request, siblings));
    if (!contents.file_name) {
      contents.files.insert(contents.files.begin(), location.path);
    }
  }
  encode_tables(files, request);
  return files;
}

}  // namespace lockstep::data
