// Images in folders, one folder for each class, as torchvision's ImageFolder reads them.

#include <algorithm>
#include <filesystem>
#include <map>

#include "data/image/image.hpp"
#include "data/readers/readers.hpp"
#include "data/spooled_file.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<std::string>;

struct Listing {
  Paths images;
  Paths folders;
  Paths others;
};

// Formats that are not decoded count too, so that they are refused rather than left out.
bool counts_as_image(const fs::path& path) {
  constexpr std::string_view endings[] = {".jpg",  ".jpeg", ".png",  ".bmp",  ".gif", ".tif",
                                          ".tiff", ".webp", ".heic", ".avif", ".ppm", ".pgm"};
  std::error_code unreadable;
  return std::ranges::count(endings, lower_case(path.extension().string())) > 0 ||
         (fs::is_regular_file(path, unreadable) && is_image(InputFile(path).text(0, 8)));
}

// Without hidden entries, and sorted, as no file system promises an order.
Listing list(const std::string& folder) {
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

void collect(const std::string& folder, int depth, Listing& all) {
  if (depth > 16) {
    refuse("{} lies more than 16 folders deep; a link may lead in a circle", folder);
  }
  const Listing listing = list(folder);
  all.images.insert(all.images.end(), listing.images.begin(), listing.images.end());
  all.others.insert(all.others.end(), listing.others.begin(), listing.others.end());
  for (const std::string& inner : listing.folders) {
    collect(inner, depth + 1, all);
  }
}

std::string read_image_file(const std::string& path) {
  const InputFile file(path);
  if (file.size() > max_image_file_bytes) {
    refuse("{} is larger than {}, the limit for an image", path, bytes_text(max_image_file_bytes));
  }
  return file.text(0, file.size());
}

// The shape that every image is decoded to. It comes from the options, else from the model, else
// from the images themselves.
struct ImageFormat {
  Shape shape;  // {channels, height, width}
  bool scales;
  bool makes_grey;
};

ImageFormat choose_format(const Paths& images, const DataRequest& request) {
  const ReadingOptions& options = request.recipe.reading;
  const Shape& model = request.input_shape;
  Shape size = options.image_size;
  int64_t channels = options.channels;
  if (model.size() == 3 && (model[0] == 1 || model[0] == 3)) {
    channels = channels == 0 ? model[0] : channels;
    if (size.empty() && request.recipe.crop_size.empty()) {
      size = {model[1], model[2]};
    }
  }
  ImageFormat format = {image_shape(read_image_file(images[0]), images[0]), !size.empty(),
                        channels == 1};
  // The set is in colour if any of up to 1024 evenly spaced images is.
  const size_t stride = ceil_div(std::ssize(images), 1024);
  for (size_t i = stride; channels == 0 && format.shape[0] == 1 && i < images.size(); i += stride) {
    format.shape[0] = image_shape(read_image_file(images[i]), images[i])[0];
  }
  format.shape = batched(channels == 0 ? format.shape[0] : channels,
                         format.scales ? size : Shape{format.shape[1], format.shape[2]});
  return format;
}

class ImageArray final : public Array {
 public:
  ImageArray(const std::string& place, Paths images, ImageFormat format)
      : Array({place, DType::u8, batched(std::ssize(images), format.shape)}),
        images_(std::move(images)),
        format_(std::move(format)) {}

  void read(int /*axis*/, int64_t first, int64_t count, std::byte* out) const override {
    const Shape& shape = format_.shape;
    for (const std::string& path : std::span(images_).subspan(first, count)) {
      const std::string file = read_image_file(path);
      const Shape found = image_shape(file, path);
      if (!format_.scales && (found[1] != shape[1] || found[2] != shape[2])) {
        refuse("{} is {}x{}, but {} is {}x{}; give --image-size to scale them all", path, found[1],
               found[2], images_[0], shape[1], shape[2]);
      }
      if (!format_.makes_grey && found[0] > shape[0]) {
        refuse("{} is in colour, among grey images; give --channels 1 or --channels 3", path);
      }
      decode_image(file, path, shape, out);
      out += element_count(shape);
    }
  }

  const std::string& path(int64_t row) const { return images_[row]; }

 private:
  Paths images_;
  ImageFormat format_;
};

std::string name_of(const std::string& path) {
  return valid_utf8(fs::path(path).filename().string());
}

// A folder of train/ and val/ would otherwise train as two classes.
void check_not_splits(const std::string& path, const Paths& folders) {
  for (const std::string& folder : folders) {
    const std::string name = lower_case(name_of(folder));
    if (name == "train" || name == "training") {
      const Listing inner = list(folder);
      if (inner.images.empty() && !inner.folders.empty()) {
        refuse("{} holds the splits of a data set, not its classes; name one, such as {}", path,
               folder);
      }
    }
  }
}

// Fills in the class names and the labels, and adds the classes' files to `all`.
void collect_classes(const Paths& folders, const std::string& path, FileContents& contents,
                     Listing& all) {
  std::map<std::string, std::string> folder_of;
  for (const std::string& folder : folders) {
    contents.class_names.push_back(name_of(folder));
    folder_of[contents.class_names.back()] = folder;
  }
  sort_class_names(contents.class_names);
  const auto labels = std::make_shared<SpooledFile>(path);
  for (int32_t label = 0; label < std::ssize(folders); ++label) {
    const size_t before = all.images.size();
    collect(folder_of[contents.class_names[label]], 1, all);
    const std::vector<int32_t> run(all.images.size() - before, label);
    labels->append(std::as_bytes(std::span(run)));
  }
  if (!all.images.empty()) {
    contents.targets = raw_array({path, DType::i32, {std::ssize(all.images)}}, labels, 0);
  }
}

}  // namespace

FileContents read_image_folder(const std::string& path, const DataRequest& request) {
  FileContents contents = {.format = "images", .axes = Axes::model_order};
  std::error_code unreadable;
  const Listing top = fs::is_directory(path, unreadable) ? list(path) : Listing{{path}};
  Listing all = {top.images, {}, top.others};
  if (top.images.empty()) {
    check_not_splits(path, top.folders);
    collect_classes(top.folders, path, contents, all);
  } else {
    contents.missing_targets = fmt::format(
        "{} has no class; put every image into a folder named for its class", top.images[0]);
    for (const std::string& folder : top.folders) {
      collect(folder, 1, all);
    }
  }
  if (all.images.empty()) {
    refuse("{} holds no JPEG or PNG images{}", path,
           all.others.empty()
               ? ""
               : fmt::format("; for other data name a file, such as {}, or a pattern in quotes",
                             all.others[0]));
  }
  if (!all.others.empty()) {
    contents.notes.push_back(fmt::format("{} skipped, such as {}",
                                         counted(std::ssize(all.others), "other file"),
                                         excerpt(name_of(all.others[0]))));
  }
  ImageFormat format = choose_format(all.images, request);
  const auto images = std::make_shared<ImageArray>(path, std::move(all.images), std::move(format));
  contents.inputs = images;
  contents.divisor = 255;
  contents.file_name = [images](int64_t row) { return images->path(row); };
  return contents;
}

}  // namespace lockstep::data
