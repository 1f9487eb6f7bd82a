// Virtual datasets. The library would keep every source open, and take one that it cannot open for
// fill values. So the mappings are followed here, and the library reads only the sources.

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cstdlib>
#include <filesystem>

#include "data/readers/hdf5_dataset.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;
using hdf5::check;
using hdf5::Handle;
using Extents = std::vector<hsize_t>;

constexpr int max_virtual_depth = 8;
constexpr hsize_t max_pattern_gap = 1000;

int rank_of(hid_t space) {
  return static_cast<int>(check(H5Sget_simple_extent_ndims(space)));
}

int64_t selected_count(hid_t space) {
  return check(H5Sget_select_npoints(space));
}

// The first and the last corner of the box around a selection.
std::pair<Extents, Extents> selection_bounds(hid_t space) {
  Extents low(rank_of(space));
  Extents high = low;
  check(H5Sget_select_bounds(space, low.data(), high.data()));
  return {low, high};
}

// Everything, but as a hyperslab, which the library's set operations need.
Handle whole_hyperslab(const Shape& shape) {
  Handle space = simple_space(shape);
  const Extents start(shape.size());
  const Extents count(shape.begin(), shape.end());
  check(H5Sselect_hyperslab(space, H5S_SELECT_SET, start.data(), nullptr, count.data(), nullptr));
  return space;
}

// The selection within a space of this shape; an invalid handle if it does not fit.
Handle fitted(hid_t selection, const Shape& shape) {
  if (H5Sget_select_type(selection) == H5S_SEL_ALL) {
    return shape.empty() ? simple_space(shape) : whole_hyperslab(shape);
  }
  if (rank_of(selection) != std::ssize(shape) ||
      !std::ranges::equal(
          selection_bounds(selection).second, shape,
          [](hsize_t last, int64_t size) { return last < static_cast<hsize_t>(size); })) {
    return {};
  }
  Handle space(H5Scopy(selection));
  check(H5Sextent_copy(space, simple_space(shape)));
  return space;
}

// A selection whose blocks may go on without end along one axis.
class UnlimitedSelection {
 public:
  explicit UnlimitedSelection(hid_t space) {
    if (H5Sget_select_type(space) != H5S_SEL_HYPERSLABS || H5Sis_regular_hyperslab(space) <= 0) {
      return;
    }
    start_ = stride_ = count_ = block_ = Extents(rank_of(space));
    check(H5Sget_regular_hyperslab(space, start_.data(), stride_.data(), count_.data(),
                                   block_.data()));
    for (int at = 0; at < std::ssize(start_); ++at) {
      axis_ = count_[at] == H5S_UNLIMITED || block_[at] == H5S_UNLIMITED ? at : axis_;
    }
    if (axis_ >= 0 && block_[axis_] == H5S_UNLIMITED) {
      stride_[axis_] = block_[axis_] = 1;  // the same indices, as blocks of one
    }
  }

  explicit operator bool() const { return axis_ >= 0; }
  hsize_t block() const { return block_[axis_]; }

  // How many indices of the unlimited axis are selected within this shape.
  hsize_t length_within(const Shape& shape) const {
    const auto extent = static_cast<hsize_t>(shape.at(axis_));
    const hsize_t span = extent - std::min(extent, start_[axis_]);
    return span / stride_[axis_] * block() + std::min(span % stride_[axis_], block());
  }

  // `length` of those indices, from the start of a block.
  Handle part(hsize_t first_block, hsize_t length) const {
    Handle space = simple_space(Shape(start_.size(), 1));
    check(H5Sselect_none(space));
    Extents start = start_;
    Extents count = count_;
    Extents size = block_;
    const auto add = [&](hsize_t first, hsize_t blocks, hsize_t block_length) {
      start[axis_] = start_[axis_] + first * stride_[axis_];
      count[axis_] = blocks;
      size[axis_] = block_length;
      if (blocks > 0 && block_length > 0) {
        check(H5Sselect_hyperslab(space, H5S_SELECT_OR, start.data(), stride_.data(), count.data(),
                                  size.data()));
      }
    };
    add(first_block, length / block(), block());
    add(first_block + length / block(), 1, length % block());
    return space;
  }

 private:
  int axis_ = -1;
  Extents start_;
  Extents stride_;
  Extents count_;
  Extents block_;
};

// In the names of a source, %b is the number of the block and %% a percent sign.
std::string expand_pattern(const std::string& pattern, hsize_t block) {
  std::string name;
  for (size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] != '%') {
      name += pattern[at];
    } else {
      name += pattern[++at] == 'b' ? std::to_string(block) : "%";
    }
  }
  return name;
}

// In the order in which the library searches (see H5Pset_virtual). Empty if there is none.
std::string find_source_file(const fs::path& name, const std::string& holder) {
  std::error_code unreadable;
  if (name == "." || (name.is_absolute() && fs::exists(name, unreadable))) {
    return name == "." ? holder : name.string();
  }
  Names folders = prefix_folders("HDF5_VDS_PREFIX", holder);
  folders.insert(folders.end(), {fs::path(holder).parent_path(), "",
                                 fs::canonical(holder, unreadable).parent_path()});
  for (const std::string& folder : folders) {
    const fs::path path = folder / (name.is_absolute() ? name.filename() : name);
    if (fs::exists(path, unreadable)) {
      return path;
    }
  }
  return "";
}

// Invalid if the file or the dataset is missing or damaged.
Handle try_to_open(const DatasetPath& path) {
  try {
    return path.file.empty() ? Handle() : open_hdf5_dataset(hdf5::open_file(path.file), path.name);
  } catch (const hdf5::Failure&) {
    return {};
  }
}

class VirtualDataset final : public LibraryDataset {
 public:
  VirtualDataset(hid_t dataset, hid_t creation, std::string place, Names& files, int depth)
      : place_(std::move(place)), holder_(holding_file(dataset)), depth_(depth) {
    shape = hdf5::shape_of(dataset);
    slabs.assign(shape.size(), 4096);
    if (shape.empty() || depth == max_virtual_depth) {
      refuse("{} is a virtual dataset without axes, or nested more than {} deep, as in a cycle",
             place_, max_virtual_depth);
    }
    slabs[0] = 1;
    size_t count = 0;
    check(H5Pget_virtual_count(creation, &count));
    for (size_t index = 0; index < count; ++index) {
      add_stated_mapping(creation, index, files);
    }
    check_all_is_mapped();
  }

  // Where mappings overlap the later one wins, as in the library.
  void read(hid_t type, hid_t in_memory, hid_t in_file, void* out) const override {
    const auto [low, high] = selection_bounds(in_file);
    for (const Mapping& mapping : mappings_) {
      if (mapping.last_row < low[0] || mapping.first_row > high[0]) {
        continue;
      }
      const Handle to(H5Sselect_project_intersection(in_file, in_memory, mapping.target));
      if (selected_count(to) > 0) {
        const Handle from(H5Sselect_project_intersection(mapping.target, mapping.origin, in_file));
        mapping.source->read(type, to, from, out);
      }
    }
  }

 private:
  struct Mapping {
    hsize_t first_row;  // of `target`
    hsize_t last_row;
    Handle target;  // a selection in this dataset
    Handle origin;  // as many values in the source
    DatasetPointer source;
  };

  void add_stated_mapping(hid_t creation, size_t index, Names& files) {
    const auto text = [&](const auto& get) {
      std::string name(check(get(creation, index, nullptr, 0)), '\0');
      check(get(creation, index, name.data(), name.size() + 1));
      return name;
    };
    const DatasetPath pattern = {text(H5Pget_virtual_filename), text(H5Pget_virtual_dsetname)};
    const auto source = [&](hsize_t block) {
      return DatasetPath{expand_pattern(pattern.file, block), expand_pattern(pattern.name, block)};
    };
    const Handle target(H5Pget_virtual_vspace(creation, index));
    if (H5Sget_select_type(target) == H5S_SEL_NONE) {
      return;
    }
    const Handle origin(H5Pget_virtual_srcspace(creation, index));
    const UnlimitedSelection targets(target);
    if (!targets) {
      add(target, origin, source(0), files);
      return;
    }
    const hsize_t length = targets.length_within(shape);
    if (const UnlimitedSelection origins(origin); origins) {
      if (length > 0) {
        add(targets.part(0, length), origins.part(0, length), source(0), files);
      }
      return;
    }
    // Each block has its own source. The library ends the dataset at the first that is missing.
    const hsize_t blocks = length / targets.block();
    for (hsize_t block = 0; block < blocks; ++block) {
      add(targets.part(block, targets.block()), origin, source(block), files);
    }
    for (hsize_t block = blocks; block <= blocks + max_pattern_gap; ++block) {
      const DatasetPath later = {find_source_file(source(block).file, holder_), source(block).name};
      const bool has_own_file = source(0).file != source(1).file;
      if (has_own_file ? !later.file.empty() : try_to_open(later) >= 0) {
        refuse_missing(source(blocks));
      }
    }
    if (blocks == 0 && shape[0] == 0) {
      refuse_missing(source(0));
    }
  }

  [[noreturn]] void refuse_missing(const DatasetPath& stated) const {
    refuse("{} is a virtual dataset, and its source {} is missing or unreadable; restore it",
           place_, stated.place());
  }

  void add(hid_t target, hid_t origin, const DatasetPath& stated, Names& files) {
    const DatasetPath path = {find_source_file(stated.file, holder_), stated.name};
    Handle dataset = try_to_open(path);
    if (dataset < 0) {
      refuse_missing(stated);
    }
    files.push_back(path.file);
    DatasetPointer source = library_dataset(std::move(dataset), path, files, depth_ + 1);
    Handle to = fitted(target, shape);
    Handle from = fitted(origin, source->shape);
    if (to < 0 || from < 0 || selected_count(to) != selected_count(from)) {
      refuse(
          "{} is a virtual dataset, and its source {} has the shape {}, which does not fit the "
          "part that it should fill; restore the source, or make the virtual dataset again",
          place_, path.place(), shape_text(source->shape));
    }
    if (source->shape.size() == shape.size()) {
      slabs[0] = std::max(slabs[0], source->slabs[0]);
    }
    const auto [low, high] = selection_bounds(to);
    mappings_.push_back({low[0], high[0], std::move(to), std::move(from), std::move(source)});
  }

  void check_all_is_mapped() const {
    if (std::ranges::count(shape, 0) > 0) {
      return;
    }
    const Handle unmapped = whole_hyperslab(shape);
    for (const Mapping& mapping : mappings_) {
      check(H5Smodify_select(unmapped, H5S_SELECT_NOTB, mapping.target));
      if (selected_count(unmapped) == 0) {
        return;
      }
    }
    refuse(
        "{} is a virtual dataset, and no source fills {} of its values, from row {} on; map them, "
        "or make it smaller",
        place_, count_text(selected_count(unmapped)), selection_bounds(unmapped).first[0]);
  }

  std::string place_;
  std::string holder_;
  int depth_;
  std::vector<Mapping> mappings_;
};

}  // namespace

Names prefix_folders(const char* variable, const std::string& file) {
  const char* value = std::getenv(variable);
  const std::string origin = fs::absolute(file).parent_path();
  return split(
      boost::replace_all_copy(std::string(value != nullptr ? value : ""), "${ORIGIN}", origin),
      ':');
}

DatasetPointer virtual_dataset(hid_t dataset, hid_t creation, const std::string& place,
                               Names& files, int depth) {
  return std::make_shared<VirtualDataset>(dataset, creation, place, files, depth);
}

}  // namespace lockstep::data
