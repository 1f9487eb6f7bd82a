// What an HDF5 or netCDF-4 file says about its datasets: names, types, dimensions and attributes.

#include <algorithm>
#include <set>

#include "data/readers/hdf5_dataset.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

using hdf5::check;
using hdf5::Handle;

constexpr int64_t max_attribute_values = 1024;

bool has_attribute(hid_t object, const char* name) {
  return check(H5Aexists(object, name)) > 0;
}

int64_t value_count(hid_t attribute) {
  const int64_t count = check(H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute))));
  if (count > max_attribute_values) {
    throw hdf5::Failure(fmt::format("an attribute has more than {} values", max_attribute_values));
  }
  return count;
}

// Of fixed or variable length. None if the attribute is absent or no text.
Names attribute_texts(hid_t object, const char* name) {
  if (!has_attribute(object, name)) {
    return {};
  }
  const Handle attribute(H5Aopen(object, name, H5P_DEFAULT));
  const Handle type(H5Aget_type(attribute));
  if (H5Tget_class(type) != H5T_STRING || value_count(attribute) == 0) {
    return {};
  }
  Names texts;
  if (H5Tis_variable_str(type) > 0) {
    std::vector<char*> pointers(value_count(attribute));
    check(H5Aread(attribute, type, pointers.data()));
    for (char* text : pointers) {
      texts.emplace_back(text != nullptr ? text : "");
      H5free_memory(text);
    }
    return texts;
  }
  std::string characters(H5Aget_storage_size(attribute), '\0');
  check(H5Aread(attribute, type, characters.data()));
  for (size_t at = 0; at < characters.size(); at += H5Tget_size(type)) {
    const std::string padded = characters.substr(at, H5Tget_size(type));
    texts.push_back(padded.substr(0, padded.find('\0')));
  }
  return texts;
}

std::string attribute_text(hid_t object, const char* name) {
  return join(attribute_texts(object, name), " ");
}

// From h5py's dimension labels, or else from the scales that netCDF-4 attaches to each axis.
Names dimension_names(hid_t dataset, size_t axes) {
  if (Names labels = attribute_texts(dataset, "DIMENSION_LABELS"); labels.size() == axes) {
    return labels;
  }
  if (!has_attribute(dataset, "DIMENSION_LIST")) {
    return {};
  }
  const Handle attribute(H5Aopen(dataset, "DIMENSION_LIST", H5P_DEFAULT));
  std::vector<hvl_t> scales(value_count(attribute));
  check(H5Aread(attribute, Handle(H5Tvlen_create(H5T_STD_REF_OBJ)), scales.data()));
  Names names;
  for (const hvl_t& references : scales) {
    char path[1024] = {};
    if (references.len > 0) {
      H5Rget_name(dataset, H5R_OBJECT, references.p, path, sizeof(path) - 1);
    }
    H5free_memory(references.p);
    const std::string_view name = path;
    names.emplace_back(name.substr(name.rfind('/') + 1));
  }
  return names.size() == axes ? names : Names();
}

// Where a soft or external link points, and whether it is the latter.
std::pair<std::string, bool> link_target(hid_t group, const std::string& name) {
  H5L_info_t info;
  check(H5Lget_info(group, name.c_str(), &info, H5P_DEFAULT));
  if (info.type == H5L_TYPE_HARD) {
    return {"an object in this file", false};
  }
  std::vector<char> value(info.u.val_size + 1);
  check(H5Lget_val(group, name.c_str(), value.data(), info.u.val_size, H5P_DEFAULT));
  if (info.type != H5L_TYPE_EXTERNAL) {
    return {value.data(), false};
  }
  const char* file = nullptr;
  const char* object = nullptr;
  check(H5Lunpack_elink_val(value.data(), info.u.val_size, nullptr, &file, &object));
  return {DatasetPath{file, object}.place(), true};
}

struct Hdf5Listing {
  ArrayEntries entries;
  std::set<std::string> coordinates;
};

// Follows external links to groups only from the first file, as links may form a cycle.
void list_group(hid_t group, const std::string& prefix, Hdf5Listing& listing) {
  for (const std::string& link : hdf5::link_paths(group)) {
    const std::string name = prefix + link;
    const hid_t id = H5Oopen(group, link.c_str(), H5P_DEFAULT);
    if (id < 0) {
      listing.entries.push_back({.name = name, .broken_link = link_target(group, link).first});
      continue;
    }
    const Handle object(id);
    if (H5Iget_type(object) == H5I_GROUP && prefix.empty() && link_target(group, link).second) {
      list_group(object, name + "/", listing);
    }
    if (H5Iget_type(object) != H5I_DATASET) {
      continue;
    }
    if (attribute_text(object, "CLASS") == "DIMENSION_SCALE") {
      if (attribute_text(object, "NAME").starts_with("This is a netCDF dimension but not")) {
        continue;
      }
      if (hdf5::shape_of(object).size() == 1) {
        listing.coordinates.insert(name);
      }
    }
    for (const std::string& listed : split(attribute_text(object, "coordinates"), ' ')) {
      listing.coordinates.insert(name.substr(0, name.rfind('/') + 1) + listed);
    }
    listing.entries.push_back({name});
  }
}

}  // namespace

ArrayEntries hdf5_entries(hid_t file) {
  Hdf5Listing listing;
  list_group(file, "", listing);
  for (ArrayEntry& entry : listing.entries) {
    entry.is_coordinate = listing.coordinates.contains(entry.name);
  }
  std::ranges::sort(listing.entries, {}, &ArrayEntry::name);
  return listing.entries;
}

ArrayHeader hdf5_header(hid_t dataset, const std::string& place) {
  Handle type(H5Dget_type(dataset));
  // h5py writes booleans as an enumeration.
  const bool is_enumeration = H5Tget_class(type) == H5T_ENUM;
  const bool is_boolean = is_enumeration && H5Tget_nmembers(type) == 2;
  if (is_enumeration) {
    type = Handle(H5Tget_super(type));
  }
  const auto bytes = static_cast<int64_t>(H5Tget_size(type));
  char kind = '?';
  if (H5Tget_class(type) == H5T_INTEGER && H5Tget_precision(type) == 8 * H5Tget_size(type)) {
    kind = H5Tget_sign(type) == H5T_SGN_NONE ? 'u' : 'i';
  } else if (H5Tget_class(type) == H5T_FLOAT && (bytes != 2 || H5Tget_ebias(type) == 15)) {
    kind = 'f';
  }
  const Shape shape = hdf5::shape_of(dataset);
  return {.place = place,
          .dtype = numpy_dtype(is_boolean && bytes == 1 ? 'b' : kind, bytes, place),
          .shape = shape,
          .big_endian = H5Tget_order(type) == H5T_ORDER_BE,
          .dimensions = dimension_names(dataset, shape.size())};
}

CfAttributes hdf5_cf_attributes(hid_t dataset) {
  CfAttributes attributes;
  for (const char* name : cf_attribute_names) {
    if (!has_attribute(dataset, name)) {
      continue;
    }
    CfAttribute& found = attributes[name] = {.text = attribute_text(dataset, name)};
    const Handle attribute(H5Aopen(dataset, name, H5P_DEFAULT));
    const Handle type(H5Aget_type(attribute));
    const bool is_whole = H5Tget_class(type) == H5T_INTEGER;
    if ((is_whole || H5Tget_class(type) == H5T_FLOAT) && value_count(attribute) > 0) {
      if (H5Tget_size(type) > sizeof(double)) {  // processors would round it differently
        throw hdf5::Failure(fmt::format("its {} has more than 64 bits; store it as float64", name));
      }
      found.dtype = is_whole ? DType::i64 : H5Tget_size(type) == 4 ? DType::f32 : DType::f64;
      found.numbers.resize(value_count(attribute));
      check(H5Aread(attribute, H5T_NATIVE_DOUBLE, found.numbers.data()));
    }
  }
  return attributes;
}

}  // namespace lockstep::data
