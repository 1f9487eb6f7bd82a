// Finds the array of each field, and decides whether a set is read by name or as arrays.

#include <algorithm>

#include "data/fields/field_datasets.hpp"
#include "data/fields/fields.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// A run that has read its fields by name has no rule for the scale or the axes of other data.
bool may_read_as_arrays(const DataRequest& request) {
  return has_plain_fields(request) && (request.schema.empty() || request.is_from_other_run);
}

// FILE:GROUP looks for GROUP/NAME.
std::string group_prefix(std::string group) {
  group.erase(0, group.find_first_not_of('/'));
  return group.empty() || group.ends_with('/') ? group : group + "/";
}

void refuse_options_of_arrays(const DataRequest& request) {
  const Names usable = {"data",       "divide-by",      "divide-targets-by",
                        "void-label", "sample-weights", "synthetic-samples"};
  DataRecipe stated = request.recipe;
  DataRecipe unset;
  const std::vector<Setting> defaults = source_settings(unset);
  for (const Setting& setting : source_settings(stated)) {
    if (std::ranges::count(usable, setting.name) == 0 &&
        setting.print() != std::ranges::find(defaults, setting.name, &Setting::name)->print()) {
      refuse(
          "--{} has no meaning for {}, whose arrays go to the model by name and as they are "
          "stored; leave it out{}",
          setting.name, request.recipe.path,
          may_read_as_arrays(request)
              ? ", or give the data as FILE:x to read it as the built-in models do"
              : "");
    }
  }
}

}  // namespace

FileContents bind_fields(const Location& location, const ArrayEntries& entries,
                         const DataRequest& request, const OpenArray& open) {
  const std::string prefix = group_prefix(location.array);
  const auto find = [&](const std::string& field) {
    return std::ranges::find(entries, prefix + field, &ArrayEntry::name);
  };
  FileContents contents;
  if (may_read_as_arrays(request) && find(samples_field) == entries.end()) {
    return contents;
  }
  Names missing;
  for (const Field& field : fields_to_read(request)) {
    const auto entry = find(field.name);
    if (entry == entries.end()) {
      missing.push_back(prefix + field.name);
    } else if (!entry->broken_link.empty()) {
      refuse("{}:/{} is a link to {}, which is missing or unreadable; restore it", location.path,
             entry->name, entry->broken_link);
    } else {
      contents.extra_inputs[field.name] = open(entry->name, field.role);
    }
  }
  Names present;
  Names unused;
  for (const ArrayEntry& entry : entries) {
    present.push_back(entry.name);
    if (entry.name.starts_with(prefix) && !entry.is_coordinate &&
        !contents.extra_inputs.contains(entry.name.substr(prefix.size()))) {
      unused.push_back(entry.name);
    }
  }
  if (!missing.empty()) {
    refuse(
        "the model takes {}, but {} holds only {}; store each argument of the model under its "
        "name, as lockstep.pack() does{}",
        name_list(missing), location.path, name_list(present),
        may_read_as_arrays(request) ? ", or give the data as FILE:x and the targets as --y-name"
                                    : "");
  }
  if (!unused.empty()) {
    contents.notes.push_back("unused: " + name_list(unused));
  }
  return contents;
}

std::unique_ptr<Dataset> open_fields(const DataRequest& request) {
  if (request.recipe.is_synthetic()) {
    return open_field_dataset({synthetic_fields(request)}, request);
  }
  if (has_plain_fields(request) && request.assets.contains(array_rules_asset)) {
    return open_array_adapter(request);
  }
  std::vector<FileContents> named;
  Names others;
  for (const Location& location : locate(request.recipe.path)) {
    std::optional<FileContents> contents = open_named_arrays(location, request);
    if (contents && !contents->extra_inputs.empty()) {
      contents->files.insert(contents->files.begin(), location.path);
      named.push_back(std::move(*contents));
    } else {
      others.push_back(location.path);
    }
  }
  if (others.empty()) {
    refuse_options_of_arrays(request);
    return open_field_dataset(std::move(named), request);
  }
  if (!may_read_as_arrays(request)) {
    Names names;
    for (const Field& field : fields_to_read(request)) {
      names.push_back(field.name);
    }
    refuse(
        "{} takes {} by name from plain arrays in HDF5, netCDF or .npz, which {} does not hold; "
        "write them with Python's lockstep.pack(dataset, path)",
        has_plain_fields(request) ? "this run" : "the model", name_list(names), others[0]);
  }
  if (!named.empty()) {
    refuse(
        "{} has an array x, which the model would take as stored, but {} would be read as for a "
        "built-in model; store all files of a set alike",
        named[0].files[0], others[0]);
  }
  return open_array_adapter(request);
}

}  // namespace lockstep::data
