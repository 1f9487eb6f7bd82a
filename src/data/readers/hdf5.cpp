// Samples in HDF5 files, among them netCDF-4, MATLAB's version 7.3 and packed files.

#include <algorithm>
#include <map>
#include <set>

#include "data/readers/hdf5_dataset.hpp"
#include "data/tables/tables.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/schema_json.hpp"

namespace lockstep::data {
namespace {

using hdf5::check;
using hdf5::Handle;

// A packed file has fixed names and axes, whatever options the original needed.
FileContents read_packed(hid_t file, const StoragePointer& storage, const std::string& path,
                         const DataRequest& request) {
  FileContents contents = {.format = "packed HDF5", .axes = Axes::model_order};
  const auto has = [&](const std::string& name) {
    return check(H5Lexists(file, name.c_str(), H5P_DEFAULT)) > 0;
  };
  const auto array = [&](const std::string& name) {
    const DatasetPath where = {path, name};
    Handle dataset = open_hdf5_dataset(file, name);
    ArrayHeader header = hdf5_header(dataset, where.place());
    return hdf5_array(std::move(dataset), where, std::move(header), storage, contents.files);
  };
  const auto texts = [&](const char* name) {
    return has(name) ? hdf5::read_text_list(open_hdf5_dataset(file, name)) : Names();
  };
  contents.inputs = array(samples_field);
  if (!has(targets_field)) {
    contents.missing_targets = path + " was packed without targets; pack it again with them";
  } else if (request.wants_targets()) {
    contents.targets = array(targets_field);
    const ReadingOptions& options = request.recipe.reading;
    if (has(packed_weights_array) && !options.sample_weights.empty()) {
      contents.weights = array(packed_weights_array);
    } else if (has(packed_weights_array) &&
               std::ranges::count(options.ignored_arrays, packed_weights_array) == 0) {
      refuse(
          "{0} was packed with sample weights; train with --sample-weights {1}, or give "
          "--ignore-arrays {1} to go without them",
          path, packed_weights_array);
    }
  }
  contents.is_offset_applied = hdf5::number_attribute(file, "label_offset_applied") != 0;
  contents.class_names = texts("class_names");
  if (!has("schema")) {
    for (const std::string& name : texts("feature_names")) {
      contents.columns.push_back({.name = name});
    }
    return contents;
  }
  const Schema& schema = contents.packed_from =
      parse_schema(hdf5::read_text(open_hdf5_dataset(file, "schema")), path);
  if (const Field* samples = find_field(schema, samples_field)) {
    contents.columns = samples->columns;
    contents.divisor = samples->divisor;
  }
  if (const Field* targets = find_field(schema, targets_field)) {
    contents.target_columns = targets->columns;
    contents.target_divisor = targets->shape.empty() ? 0 : targets->divisor;
  }
  return contents;
}

FileContents read_datasets(hid_t file, const StoragePointer& storage, const Location& location,
                           const DataRequest& request) {
  const bool is_matlab = storage->text(0, 6) == "MATLAB";
  bool is_netcdf = check(H5Aexists(file, "_NCProperties")) > 0;
  ArrayEntries entries = hdf5_entries(file);
  std::erase_if(entries, [&](const auto& entry) { return is_matlab && entry.name[0] == '#'; });
  // netCDF-4 stores a variable under this prefix if a dimension has its name.
  constexpr std::string_view prefix = "_nc4_non_coord_";
  std::map<std::string, std::string> stored_names;
  for (ArrayEntry& entry : entries) {
    const std::string stored = entry.name;
    if (const size_t at = stored.find(prefix); at != std::string::npos) {
      entry.name.erase(at, prefix.size());
    }
    stored_names[entry.name] = stored;
  }

  Names files;
  Names notes;
  bool has_metadata = false;
  FileContents contents =
      choose_arrays(location, entries, request, [&](const std::string& name, Role role) {
        const DatasetPath path = {location.path, stored_names.at(name)};
        Handle dataset = open_hdf5_dataset(file, path.name);
        is_netcdf = is_netcdf || check(H5Aexists(dataset, "_Netcdf4Coordinates")) > 0;
        ArrayHeader header = hdf5_header(dataset, location.path + ":/" + name);
        header.reversed = is_matlab;
        const CfAttributes attributes = hdf5_cf_attributes(dataset);
        has_metadata =
            has_metadata || is_netcdf || !attributes.empty() || !header.dimensions.empty();
        return apply_cf_conventions(hdf5_array(std::move(dataset), path, header, storage, files),
                                    attributes, is_netcdf, role, request, notes);
      });
  contents.format = is_matlab ? "MATLAB 7.3" : is_netcdf ? "netCDF-4" : "HDF5";
  contents.axes = is_matlab ? Axes::samples_first_or_last : Axes::samples_first;
  contents.files = std::move(files);
  contents.needs_old_rules |= has_metadata && is_migrated(request.schema);
  contents.notes.insert(contents.notes.end(), notes.begin(), notes.end());
  return contents;
}

FileContents read_contents(const StoragePointer& storage, const Location& location,
                           const DataRequest& request) {
  register_lzf_filter();
  const std::string& path = location.path;
  const Handle file = hdf5::open_file(path);
  const std::string& key = location.array.empty() ? request.recipe.reading.x_name : location.array;
  if (std::optional<FileContents> frame = read_pandas_frame(file, path, key, request)) {
    return std::move(*frame);
  }
  FileContents contents = check(H5Aexists(file, "lockstep_packed")) > 0
                              ? read_packed(file, storage, path, request)
                              : read_datasets(file, storage, location, request);
  // Each file once, and not this one, which open_files() adds.
  std::set<std::string> seen = {path, holding_file(file)};
  Names others;
  for (const std::string& other : contents.files) {
    if (seen.insert(other).second) {
      others.push_back(other);
    }
  }
  contents.files = std::move(others);
  return contents;
}

}  // namespace

// The signature follows a user block of 0, 512, 1024, ... bytes.
bool is_hdf5(const Storage& storage) {
  for (int64_t offset = 0; offset < storage.size(); offset = std::max<int64_t>(512, 2 * offset)) {
    if (storage.text(offset, 8) == "\x89HDF\r\n\x1A\n") {
      return true;
    }
  }
  return false;
}

FileContents read_hdf5(const StoragePointer& storage, const Location& location,
                       const DataRequest& request) {
  const std::string& path = location.path;
  const hdf5::Lock lock;
  try {
    return read_contents(storage, location, request);
  } catch (const hdf5::Failure& failure) {
    if (std::string_view(failure.what()).starts_with("truncated")) {
      refuse("{} is truncated: it is shorter than its HDF5 header says; copy it again", path);
    }
    refuse(
        "cannot read {} with HDF5 {}.{}: {}. The file is damaged, still open for writing, or from "
        "a newer HDF5; in that case save it without libver='latest'",
        path, H5_VERS_MAJOR, H5_VERS_MINOR, failure.what());
  }
}

}  // namespace lockstep::data
