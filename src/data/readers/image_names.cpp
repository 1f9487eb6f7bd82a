// What the names of image files and their folders say.

#include <unicode/unistr.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "data/readers/image_files.hpp"
#include "data/unicode_forms.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// Checkpoint formats 1 and 2 read a name that is not UTF-8 as Windows-1252, and as Latin-1 from the
// first byte that has no meaning there.
std::string format_2_spelling(const std::string& name) {
  const size_t split = std::min(name.find_first_of("\x81\x8D\x8F\x90\x9D"), name.size());
  std::string text;
  icu::UnicodeString(name.substr(0, split).c_str(), "windows-1252").toUTF8String(text);
  icu::UnicodeString(name.substr(split).c_str(), "ISO-8859-1").toUTF8String(text);
  return text;
}

std::string folder_name(const std::string& folder, const DataRequest& request) {
  const std::string name = std::filesystem::path(folder).filename();
  return reads_raw_pixels(request) && !is_utf8(name) ? format_2_spelling(name) : name_as_text(name);
}

// The letters "A" and "a" are two classes, but "Cat" and "cat" may be one.
void check_cases_differ(const Paths& folders, const Names& classes,
                        const std::set<std::string>& trained, const DataRequest& request) {
  const std::set<std::string> distinct(classes.begin(), classes.end());
  std::map<std::string, size_t> first_of;
  for (size_t i = 0; i < classes.size() && std::ssize(distinct) != request.classes; ++i) {
    const std::string& name = classes[i];
    const size_t first = first_of.emplace(case_folded(name), i).first->second;
    const bool is_letter = std::all_of(name.begin() + 1, name.end(), is_continuation_byte);
    if (name != classes[first] && !is_letter &&
        !(trained.contains(name) && trained.contains(classes[first]))) {
      refuse(
          "{} and {} differ only in case, so they could be one class or two; merge them, or "
          "rename one, or train with --classes {} to keep every folder apart",
          name_as_text(folders[first]), name_as_text(folders[i]), distinct.size());
    }
  }
}

Paths::const_iterator folder_named(const Paths& folders, const std::set<std::string>& names) {
  return std::ranges::find_if(folders, [&](const std::string& folder) {
    return names.contains(lower_case(std::filesystem::path(folder).filename().string()));
  });
}

}  // namespace

std::string name_as_text(const std::string& name) {
  if (is_utf8(name)) {
    return name;
  }
  std::string text;
  for (const unsigned char byte : name) {
    text += byte < 0x80 ? fmt::format("{:c}", byte) : fmt::format("\\x{:02X}", byte);
  }
  return text;
}

Names folder_classes(const Paths& folders, const DataRequest& request) {
  const Names model_classes = class_names(request.schema);
  const std::set<std::string> trained(model_classes.begin(), model_classes.end());
  std::map<std::string, std::string> trained_spelling;
  for (const std::string& name : trained) {
    trained_spelling.emplace(composed(name), name);
  }
  Names classes;
  for (const std::string& folder : folders) {
    std::string name = folder_name(folder, request);
    if (!trained.contains(name) && !(trained.empty() && reads_raw_pixels(request))) {
      name = composed(name);
      name = trained_spelling.contains(name) ? trained_spelling.at(name) : name;
    }
    classes.push_back(name);
  }
  if (request.wants_targets()) {
    check_cases_differ(folders, classes, trained, request);
  }
  return classes;
}

// "mask" alone is a common class, so it takes a folder of images beside it.
void check_no_mask_folder(const Paths& folders) {
  const auto images = folder_named(folders, {"images", "image", "imgs", "img", "jpegimages"});
  const auto masks = folder_named(
      folders, {"masks", "mask", "labels", "label", "annotations", "gt", "ground_truth",
                "groundtruth", "segmentations", "segmentationclass", "trimaps"});
  if (images != folders.end() && masks != folders.end()) {
    refuse(
        "{1} seems to hold the masks for {0}, which are no samples; to learn them give --data "
        "{0}+{1}, or else move or rename that folder",
        name_as_text(*images), name_as_text(*masks));
  }
}

// Such as "7_mask.png" or "7-seg-2.png" beside "7.jpg".
void check_no_mask_files(const Paths& images) {
  const std::set<std::string> words = {"mask", "masks", "seg", "segmentation", "label", "gt"};
  constexpr std::string_view separators = "_-. ";
  for (const std::string& mask : images) {
    const size_t start = mask.rfind('/') + 1;
    for (size_t at = mask.find_first_of(separators, start); at != std::string::npos;) {
      const size_t next = mask.find_first_of(separators, at + 1);
      if (words.contains(lower_case(mask.substr(at + 1, next - at - 1)))) {
        const std::string stem = mask.substr(0, at);
        const auto image = std::ranges::lower_bound(images, stem + ".");
        if (image != images.end() && without_ending(*image) == stem) {
          refuse(
              "{} seems to be the mask for {}, and no sample; move the masks to a folder of their "
              "own, and to learn them name each as its image and give --data IMAGES+MASKS",
              name_as_text(mask), name_as_text(*image));
        }
      }
      at = next;
    }
  }
}

std::string without_ending(const std::string& path) {
  return std::filesystem::path(path).replace_extension();
}

}  // namespace lockstep::data
