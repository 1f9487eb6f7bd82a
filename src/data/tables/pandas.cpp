// DataFrame.to_hdf() in its default, fixed format: a group with the column names in axis0, and for
// each type a pair of blockN_items (names) and blockN_values {rows, items}.

#include <algorithm>
#include <map>

#include "data/tables/parsed_table.hpp"
#include "data/tables/tables.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

std::string frame_attribute(hid_t object, const char* name) {
  const bool exists = hdf5::check(H5Aexists(object, name)) > 0;
  return exists ? hdf5::text_attribute(object, name) : "";
}

hdf5::Handle open_member(hid_t parent, const std::string& name) {
  return hdf5::Handle(H5Oopen(parent, name.c_str(), H5P_DEFAULT));
}

[[noreturn]] void refuse_frame(const std::string& place, const std::string& cause) {
  refuse("{} {}; save the frame with to_csv", place, cause);
}

Names read_frame_labels(hid_t frame, const std::string& name, const std::string& place) {
  const hdf5::Handle dataset = open_member(frame, name);
  const std::string kind = frame_attribute(dataset, "kind");
  const Shape shape = hdf5::shape_of(dataset);
  if (shape.size() != 1 || shape[0] > max_columns ||
      (kind != "string" && kind != "integer" && kind != "float")) {
    refuse_frame(place, "has column names that are neither all text nor all numbers");
  }
  if (kind == "string") {
    Names names = hdf5::read_text_list(dataset);
    if (!std::ranges::all_of(names, is_utf8)) {
      refuse_frame(place, "has column names that are not UTF-8");
    }
    return names;
  }
  std::vector<double> numbers(shape[0]);
  hdf5::read_slice(dataset, H5T_NATIVE_DOUBLE, 0, 0, shape[0], numbers.data());
  Names names;
  for (const double number : numbers) {
    names.push_back(fmt::format("{}", number));
  }
  return names;
}

// The columns of one type.
struct FrameBlock {
  hdf5::Handle values;
  int64_t rows = 0;
  int64_t width = 0;
  bool is_boolean = false;
  bool is_date = false;
  double ticks = 1;  // in a second, for dates and durations
  std::vector<double> chunk;

  void read(int64_t first, int64_t count) {
    chunk.resize(count * width);
    if (!is_boolean) {
      hdf5::read_slice(values, H5T_NATIVE_DOUBLE, 0, first, count, chunk.data());
      return;
    }
    std::vector<uint8_t> bytes(chunk.size());
    hdf5::read_slice(values, H5T_NATIVE_B8, 0, first, count, bytes.data());
    std::ranges::copy(bytes, chunk.begin());
  }

  void add_cell(int64_t at, TableBuilder& builder) const {
    const double value = chunk[at];
    if (is_boolean) {
      builder.add_text(value != 0 ? "True" : "False");
    } else if (ticks != 1 || is_date) {
      const double seconds = value == -0x1p63 ? NAN : value / ticks;  // the lowest int64 is NaT
      builder.add_number(is_date ? date_number(seconds) : Number{seconds});
    } else {
      builder.add_number({value});
    }
  }
};

// Nullopt for Python objects, which are stored as a pickle.
std::optional<FrameBlock> open_block(hid_t frame, int64_t index, int64_t items,
                                     const std::string& place) {
  FrameBlock block = {open_member(frame, fmt::format("block{}_values", index))};
  const hdf5::Handle type(H5Dget_type(block.values));
  const H5T_class_t type_class = H5Tget_class(type);
  if (type_class != H5T_INTEGER && type_class != H5T_FLOAT && type_class != H5T_BITFIELD) {
    return std::nullopt;
  }
  // HDF5 would round them with this processor's long double, or else in another way in software.
  if (H5Tget_size(type) > sizeof(double)) {
    refuse("{} has columns of more than 64 bits; convert them to float64", place);
  }
  const Shape shape = hdf5::shape_of(block.values);
  if (shape.size() != 2 || shape[1] != items || H5Aexists(block.values, "shape") > 0 ||
      H5Dget_storage_size(block.values) == 0) {
    refuse("{} has no rows, or a damaged block of values", place);
  }
  block.rows = shape[0];
  block.width = items;
  block.is_boolean = type_class == H5T_BITFIELD;
  const std::string time = frame_attribute(block.values, "value_type");
  block.is_date = time.starts_with("datetime64");
  if (block.is_date || time.starts_with("timedelta64")) {
    const auto is_in = [&](const char* unit) { return time.find(unit) != std::string::npos; };
    block.ticks = is_in("[s") ? 1 : is_in("[ms") ? 1e3 : is_in("[us") ? 1e6 : 1e9;
  }
  return block;
}

ParsedTable parse_frame(hid_t file, const std::string& key, const std::string& place,
                        const Parsing& parsing, const ReadingOptions& options) {
  const hdf5::Handle frame = open_member(file, key);
  if (frame_attribute(frame, "pandas_type") != "frame") {
    refuse(
        "{} is in pandas' table format, which pickles the column names; save the frame with "
        "to_csv, or with to_hdf(format=\"fixed\")",
        place);
  }
  if (frame_attribute(frame, "axis0_variety") != "regular") {
    refuse_frame(place, "has several levels of column names");
  }
  const Names names = read_frame_labels(frame, "axis0", place);
  std::vector<FrameBlock> blocks;
  std::map<std::string, std::pair<size_t, int64_t>> places;  // a column's block, and its item
  for (int64_t index = 0; index < hdf5::number_attribute(frame, "nblocks"); ++index) {
    const Names items = read_frame_labels(frame, fmt::format("block{}_items", index), place);
    if (std::optional<FrameBlock> block = open_block(frame, index, std::ssize(items), place)) {
      for (int64_t item = 0; item < std::ssize(items); ++item) {
        places[items[item]] = {blocks.size(), item};
      }
      blocks.push_back(std::move(*block));
    }
  }
  std::vector<std::optional<std::pair<size_t, int64_t>>> sources;
  for (const std::string& name : names) {
    const auto found = places.find(name);
    if (found == places.end() &&
        std::ranges::count(options.ignored_columns, folded_name(name), folded_name) == 0) {
      refuse(
          "{0} stores the column {1} as a Python pickle, which cannot be read safely; save the "
          "frame with to_csv, or give --ignore-columns {1}",
          place, excerpt(name));
    }
    sources.push_back(found == places.end() ? std::nullopt : std::optional(found->second));
  }
  if (blocks.empty() || names.empty() || blocks[0].rows == 0 ||
      std::ranges::count(blocks, blocks[0].rows, &FrameBlock::rows) != std::ssize(blocks)) {
    refuse("{} has no rows, or a damaged block of values", place);
  }
  TableBuilder builder({.path = place, .names = names}, std::ssize(names), parsing,
                       options.missing_values);
  const int64_t chunk_rows = ceil_div(1 << 18, std::ssize(names));
  for (int64_t row = 0; row < blocks[0].rows; ++row) {
    const int64_t within = row % chunk_rows;
    for (size_t i = 0; within == 0 && i < blocks.size(); ++i) {
      blocks[i].read(row, std::min(chunk_rows, blocks[0].rows - row));
    }
    if (!builder.begin_row(row + 1)) {
      continue;
    }
    for (const auto& source : sources) {
      if (source) {
        const FrameBlock& block = blocks[source->first];
        block.add_cell(within * block.width + source->second, builder);
      } else {
        builder.add_text("");
      }
    }
  }
  return builder.finish();
}

// The groups that hold a frame, in either format.
Names frame_keys(hid_t file, const Names& datasets) {
  Names keys;
  for (const std::string& path : datasets) {
    const bool marks_frame = path.ends_with("/block0_values") || path.ends_with("/table");
    const std::string key = path.substr(0, path.rfind('/'));
    if (marks_frame &&
        frame_attribute(open_member(file, key), "pandas_type").starts_with("frame")) {
      keys.push_back(key);
    }
  }
  return keys;
}

}  // namespace

std::optional<FileContents> read_pandas_frame(hid_t file, const std::string& path,
                                              const std::string& key, const DataRequest& request) {
  const Names datasets = hdf5::dataset_paths(file);
  const auto is_plain_array = [](const std::string& name) {
    return name.find('/') == std::string::npos;
  };
  if (key.empty() && std::ranges::any_of(datasets, is_plain_array)) {
    return std::nullopt;
  }
  Names keys = frame_keys(file, datasets);
  if (!key.empty()) {
    std::erase_if(keys, [&](const std::string& name) { return name != key && "/" + name != key; });
  }
  if (keys.empty()) {
    return std::nullopt;
  }
  if (keys.size() > 1) {
    refuse("{} holds several frames; give one as FILE:KEY or with --x-name: {}", path,
           name_list(keys));
  }
  const std::string place = path + ":/" + keys[0];
  const ReadingOptions& options = request.recipe.reading;
  auto table = std::make_shared<ParsedTable>(parse_frame(file, keys[0], place, {}, options));
  table->parse = [path, name = keys[0], place, options](const Parsing& parsing) {
    return hdf5::reading(
        place, [&] { return parse_frame(hdf5::open_file(path), name, place, parsing, options); });
  };
  return FileContents{
      .format = "pandas HDF5", .axes = Axes::model_order, .table = std::move(table)};
}

}  // namespace lockstep::data
