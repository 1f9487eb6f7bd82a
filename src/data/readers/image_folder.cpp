// Images in folders, one folder for each class, as torchvision's ImageFolder reads them.

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "data/image/image.hpp"
#include "data/readers/image_files.hpp"
#include "data/spooled_file.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/once.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

struct Listing {
  Paths images;
  Paths folders;
  Paths others;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Listing, images, folders, others)

// Formats that are not decoded count too, so that they are refused rather than left out. A TIFF
// counts only by its ending, as cameras' raw files and GDAL's overviews start like one.
bool counts_as_image(const fs::path& path) {
  constexpr std::string_view endings[] = {".jpg",  ".jpeg", ".png",  ".bmp",  ".gif", ".tif",
                                          ".tiff", ".webp", ".heic", ".avif", ".ppm", ".pgm"};
  if (std::ranges::count(endings, lower_case(path.extension().string())) > 0) {
    return true;
  }
  std::error_code unreadable;
  const std::string start = fs::is_regular_file(path, unreadable) ? InputFile(path).text(0, 8) : "";
  return is_jpeg(start) || is_png(start);
}

// Without hidden entries, and sorted, as no file system promises an order.
Listing read_listing(const std::string& folder) {
  Listing listing;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with('.') || name == "__MACOSX" || name == "__pycache__") {
      continue;
    }
    std::error_code dangling;
    if (entry->is_directory(dangling)) {
      listing.folders.push_back(entry->path());
    } else {
      (counts_as_image(entry->path()) ? listing.images : listing.others).push_back(entry->path());
    }
  }
  if (error) {
    refuse("cannot list {}: {}", folder, error.message());
  }
  std::ranges::sort(listing.images);
  std::ranges::sort(listing.folders);
  std::ranges::sort(listing.others);
  return listing;
}

Listing list(const std::string& folder) {
  return value_once("listing", {folder}, [&] { return read_listing(folder); });
}

// Adds the files in the folder and below it to `all`. Returns the number of images.
int64_t collect(const std::string& folder, int depth, bool refuses_masks, Listing& all) {
  if (depth > 16) {
    refuse("{} lies more than 16 folders deep; a link may lead in a circle", folder);
  }
  const Listing listing = list(folder);
  all.images.insert(all.images.end(), listing.images.begin(), listing.images.end());
  all.others.insert(all.others.end(), listing.others.begin(), listing.others.end());
  int64_t images = std::ssize(listing.images);
  Paths filled;
  for (const std::string& inner : listing.folders) {
    const int64_t found = collect(inner, depth + 1, refuses_masks, all);
    images += found;
    if (found > 0) {
      filled.push_back(inner);
    }
  }
  if (refuses_masks) {
    check_no_mask_files(listing.images);
    check_no_mask_folder(filled);
  }
  return images;
}

std::string name_of(const std::string& path) {
  return name_as_text(fs::path(path).filename());
}

// A folder of train/ and val/ would otherwise train as two classes. A train is also a vehicle.
void check_not_splits(const std::string& path, const Paths& folders, bool is_strict) {
  const std::set<std::string> held_out = {"test", "testing", "val", "valid", "validation"};
  const bool has_held_out =
      is_strict && std::ranges::any_of(folders, [&](const std::string& folder) {
        return held_out.contains(lower_case(name_of(folder)));
      });
  for (const std::string& folder : folders) {
    const std::string name = lower_case(name_of(folder));
    if (name == "train" || name == "training") {
      const Listing inner = list(folder);
      if (has_held_out || (inner.images.empty() && !inner.folders.empty())) {
        refuse("{} holds the splits of a data set, not its classes; name one, such as {}", path,
               folder);
      }
    }
  }
}

void note_skipped(const Paths& paths, std::string_view noun, FileContents& contents) {
  if (!paths.empty()) {
    contents.notes.push_back(fmt::format("{} skipped, such as {}", counted(std::ssize(paths), noun),
                                         excerpt(name_of(paths[0]))));
  }
}

// Fills in the class names and the labels, and adds the classes' files to `all`.
void collect_classes(const Paths& folders, const std::string& path, const DataRequest& request,
                     FileContents& contents, Listing& all) {
  const bool is_strict = request.wants_targets() && !reads_raw_pixels(request);
  check_not_splits(path, folders, is_strict);
  const Names classes = folder_classes(folders, request);
  const Names model_classes = class_names(request.schema);
  const std::set<std::string> trained(model_classes.begin(), model_classes.end());
  // A model without names counts on the empty folders to number the others.
  const bool keeps_empty = trained.empty() && request.classes == std::ssize(folders);
  std::map<std::string, Paths> images_of;
  Paths filled;
  Paths empty;
  for (size_t i = 0; i < folders.size(); ++i) {
    Listing found;
    if (collect(folders[i], 1, is_strict, found) > 0) {
      filled.push_back(folders[i]);
    }
    all.others.insert(all.others.end(), found.others.begin(), found.others.end());
    if (found.images.empty() && !keeps_empty && !trained.contains(classes[i])) {
      empty.push_back(folders[i]);
    } else {
      std::ranges::move(found.images, std::back_inserter(images_of[classes[i]]));
    }
  }
  if (is_strict) {
    check_no_mask_folder(filled);
  }
  note_skipped(empty, "imageless folder", contents);

  for (const auto& [name, images] : images_of) {
    contents.class_names.push_back(name);
  }
  sort_class_names(contents.class_names);
  const auto labels = std::make_shared<SpooledFile>(path);
  for (int32_t label = 0; label < std::ssize(contents.class_names); ++label) {
    Paths& images = images_of[contents.class_names[label]];
    const std::vector<int32_t> run(images.size(), label);
    labels->append(std::as_bytes(std::span(run)));
    std::ranges::move(images, std::back_inserter(all.images));
  }
  if (!all.images.empty()) {
    contents.targets = raw_array({path, DType::i32, {std::ssize(all.images)}}, labels, 0);
  }
}

void check_has_images(const std::string& path, const Listing& all) {
  if (all.images.empty()) {
    refuse("{} holds no JPEG, PNG or TIFF images{}", path,
           all.others.empty()
               ? ""
               : fmt::format("; for other data name a file, such as {}, or a pattern in quotes",
                             all.others[0]));
  }
}

// The mask of each image.
Paths paired_masks(const Paths& images, const Location& location, FileContents& contents) {
  const auto name_within = [](const std::string& path, const std::string& folder) {
    return without_ending(fs::path(path).lexically_relative(folder));
  };
  Listing listing;
  collect(location.targets_path, 0, false, listing);
  std::map<std::string, std::string> mask_of;
  for (const std::string& mask : listing.images) {
    const auto [first, is_new] = mask_of.emplace(name_within(mask, location.targets_path), mask);
    if (!is_new) {
      refuse("{} and {} are masks for the same image; remove one", first->second, mask);
    }
  }
  Paths masks;
  std::map<std::string, std::string> image_of;
  for (const std::string& image : images) {
    const std::string name = name_within(image, location.path);
    if (!mask_of.contains(name)) {
      refuse("{} has no mask; it would be {}.png, or that name with another ending", image,
             (fs::path(location.targets_path) / name).string());
    }
    if (const auto [first, is_new] = image_of.emplace(name, image); !is_new) {
      refuse("{} and {} would share the mask {}; rename or remove one", first->second, image,
             mask_of.at(name));
    }
    masks.push_back(mask_of.at(name));
  }
  Paths unused;
  for (const auto& [name, mask] : mask_of) {
    if (!image_of.contains(name)) {
      unused.push_back(mask);
    }
  }
  note_skipped(unused, "unpaired mask", contents);
  return masks;
}

}  // namespace

FileContents read_image_folder(const std::string& path, const DataRequest& request) {
  FileContents contents = {.format = "images", .axes = Axes::model_order};
  std::error_code unreadable;
  const Listing top = fs::is_directory(path, unreadable) ? list(path) : Listing{{path}};
  Listing all = {top.images, {}, top.others};
  if (top.images.empty()) {
    collect_classes(top.folders, path, request, contents, all);
  } else {
    contents.missing_targets = fmt::format(
        "{} has no class; put every image into a folder named for its class, or name a folder of "
        "masks as --data {}+MASKS",
        top.images[0], path);
    for (const std::string& folder : top.folders) {
      collect(folder, 1, false, all);
    }
  }
  check_has_images(path, all);
  note_skipped(all.others, "other file", contents);
  open_images(path, std::move(all.images), {}, request, contents);
  return contents;
}

FileContents read_images_and_masks(const Location& location, const DataRequest& request) {
  FileContents contents = {.format = "images and masks", .axes = Axes::model_order};
  Listing all;
  collect(location.path, 0, false, all);
  check_has_images(location.path, all);
  note_skipped(all.others, "other file", contents);
  Paths masks = request.wants_targets() ? paired_masks(all.images, location, contents) : Paths();
  open_images(location.path, std::move(all.images), std::move(masks), request, contents);
  return contents;
}

}  // namespace lockstep::data
