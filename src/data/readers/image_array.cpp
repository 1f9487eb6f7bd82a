// Image files as an Array, decoded on demand to one size, channel count and dtype.

#include <algorithm>

#include "data/image/image.hpp"
#include "data/readers/image_files.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/raw_pixels.hpp"

namespace lockstep::data {
namespace {

std::string read_image_file(const std::string& path) {
  const InputFile file(path);
  if (file.size() > max_image_file_bytes) {
    refuse("{} is larger than {}, the limit for an image", path, bytes_text(max_image_file_bytes));
  }
  return file.text(0, file.size());
}

ImageFormat format_of(const std::string& path, Pixels pixels) {
  return image_format(read_image_file(path), path, pixels);
}

bool is_grey_or_rgb(int64_t channels) {
  return channels == 1 || channels == 3;
}

// The value of white; 1 for plain numbers.
double full_scale(DType dtype) {
  return dtype == DType::u8 ? 255 : dtype == DType::u16 ? 65535 : 1;
}

std::string depth_text(DType dtype) {
  return dtype == DType::u8    ? "8 bits"
         : dtype == DType::u16 ? "16 bits"
                               : "floats or plain integers";
}

// What every file of a set is decoded to.
struct SetFormat : ImageFormat {
  Pixels pixels = Pixels::shown;
  bool scales = false;
  bool makes_grey = false;
};

// The first file's format, but in colour or in 16 bits if any of up to 1024 evenly spaced files is.
ImageFormat widest_format(const Paths& paths, Pixels pixels, bool seeks_colour) {
  ImageFormat widest = format_of(paths[0], pixels);
  const size_t stride = ceil_div(std::ssize(paths), 1024);
  for (size_t i = stride; i < paths.size(); i += stride) {
    const bool may_gain_colour = seeks_colour && widest.shape[0] == 1;
    // A JPEG has 8 bits, so most sets of photos are not read here.
    if (may_gain_colour ||
        (widest.dtype == DType::u8 && !is_jpeg(InputFile(paths[i]).text(0, 8)))) {
      const ImageFormat found = format_of(paths[i], pixels);
      widest.shape[0] = may_gain_colour && found.shape[0] == 3 ? 3 : widest.shape[0];
      widest.dtype =
          widest.dtype == DType::u8 && found.dtype == DType::u16 ? DType::u16 : widest.dtype;
    }
  }
  return widest;
}

// Images of 8 and 16 bits are on one scale only if each is divided by its own white.
DType depth_for_model(DType found, const Field& trained, const std::string& place,
                      const DataRequest& request) {
  const DType before = trained.stored_dtype.value_or(DType::f32);
  const double stated = request.recipe.reading.divisor;
  const bool is_restated = stated > 0 && stated != trained.divisor;
  if (found == before || full_scale(found) == 1 || full_scale(before) == 1 || is_restated) {
    return found;
  }
  if (trained.divisor != full_scale(before) || (stated > 0 && found == DType::u16)) {
    refuse("{} has images of {}, but the model was trained on {}, divided by {}; convert them",
           place, depth_text(found), depth_text(before), trained.divisor);
  }
  return DType::u16;
}

// The size and the channels come from the options, else from the model, else from the images.
SetFormat choose_format(const Paths& images, const std::string& place, const DataRequest& request) {
  const ReadingOptions& options = request.recipe.reading;
  const Shape& model = request.input_shape;
  int64_t channels = options.channels;
  if (channels == 0 && model.size() == 3 && is_grey_or_rgb(model[0])) {
    channels = model[0];
  }
  const Pixels pixels = reads_raw_pixels(request) ? Pixels::raw : Pixels::shown;
  SetFormat format = {widest_format(images, pixels, channels == 0), pixels};
  const Field* trained = find_field(request.schema, samples_field);
  if (trained != nullptr) {
    format.dtype = depth_for_model(format.dtype, *trained, place, request);
    const bool was_colour = trained->shape.size() == 3 && trained->shape[0] == 3;
    if (was_colour && format.shape[0] == 1 && options.sample_shape.empty()) {
      format.shape[0] = 3;
    }
  }
  Shape size = options.image_size;
  if (size.empty() && request.recipe.crop_size.empty() && model.size() == 3 &&
      (is_grey_or_rgb(model[0]) || model[0] == format.shape[0])) {
    size = {model[1], model[2]};
  }
  // A crop shows the same part of a picture only at the scale that training had.
  if (size.empty() && !request.recipe.crop_size.empty() && trained != nullptr) {
    size = trained->image_size;
  }
  format.scales = !size.empty();
  format.makes_grey = channels == 1;
  format.shape = batched(channels == 0 ? format.shape[0] : channels,
                         format.scales ? size : Shape{format.shape[1], format.shape[2]});
  return format;
}

class ImageArray final : public Array {
 public:
  // For masks, `images` are the samples that they belong to.
  ImageArray(const std::string& place, const Shape& sample_shape, Paths paths, SetFormat format,
             std::shared_ptr<const ImageArray> images = nullptr)
      : Array({place, format.dtype, batched(std::ssize(paths), sample_shape)}),
        paths_(std::move(paths)),
        format_(std::move(format)),
        images_(std::move(images)) {}

  void read(int /*axis*/, int64_t first, int64_t count, std::byte* out) const override {
    for (int64_t row = first; row < first + count; ++row) {
      read_box(row, {0, 0, format_.shape[1], format_.shape[2]}, out);
      out += element_count(format_.shape) * byte_size(format_.dtype);
    }
  }

  void read_box(int64_t row, const Box& box, std::byte* out) const override {
    const std::string file = read_image_file(path(row));
    checked_shape(row, file);
    decode_image(file, path(row), format_.pixels, format_, box, out);
  }

  bool holds_photos() const override { return true; }

  Shape photo_size(int64_t row) const override {
    const Shape whole = format_of(path(row), format_.pixels).shape;
    return {whole[1], whole[2]};
  }

  void read_cut(int64_t row, const BoxChooser& choose, const Shape& size,
                std::byte* out) const override {
    const std::string file = read_image_file(path(row));
    const Shape whole = checked_shape(row, file);
    const ImageFormat format = {batched(format_.shape[0], size), format_.dtype};
    decode_cut(file, path(row), format_.pixels, format, choose(whole[1], whole[2]), out);
  }

  const std::string& path(int64_t row) const { return paths_[row]; }

 private:
  Shape checked_shape(int64_t row, const std::string& file) const {
    const ImageFormat found = image_format(file, path(row), format_.pixels);
    check_size(row, found.shape);
    check_channels(path(row), found.shape[0]);
    check_depth(path(row), found.dtype);
    return found.shape;
  }

  void check_size(int64_t row, const Shape& found) const {
    if (images_) {
      const Shape image = format_of(images_->path(row), images_->format_.pixels).shape;
      if (found[1] != image[1] || found[2] != image[2]) {
        refuse("{} is {}x{}, but its image {} is shown as {}x{}; give both one size", path(row),
               found[1], found[2], images_->path(row), image[1], image[2]);
      }
    } else if (!format_.scales && (found[1] != format_.shape[1] || found[2] != format_.shape[2])) {
      refuse("{} is {}x{}, but {} is {}x{}; give --image-size to scale them all", path(row),
             found[1], found[2], path(0), format_.shape[1], format_.shape[2]);
    }
  }

  void check_channels(const std::string& file, int64_t found) const {
    const int64_t wanted = format_.shape[0];
    if (found != wanted && !(is_grey_or_rgb(found) && is_grey_or_rgb(wanted))) {
      refuse("{} has {}, but the set is read with {}; only grey and RGB convert to each other",
             file, counted(found, "band"), wanted);
    }
    if (found > wanted && !format_.makes_grey) {
      refuse("{} is in colour, among grey images; {}", file,
             images_ ? "convert or remove it" : "give --channels 1 or --channels 3");
    }
  }

  void check_depth(const std::string& file, DType found) const {
    const bool widens = found == DType::u8 && format_.dtype == DType::u16;
    if (found != format_.dtype && !widens) {
      refuse("{} has {}, but {} has {}; convert or remove one of them", file, depth_text(found),
             path(0), depth_text(format_of(path(0), format_.pixels).dtype));
    }
  }

  Paths paths_;
  SetFormat format_;
  std::shared_ptr<const ImageArray> images_;
};

ArrayPointer mask_array(const std::string& place, Paths masks, const SetFormat& image_format,
                        std::shared_ptr<const ImageArray> images, const DataRequest& request) {
  const bool are_labels = request.cross_entropy || request.integer_targets;
  const bool has_one_channel = are_labels || request.binary_targets;
  for (size_t i = 0; are_labels && i < masks.size(); ++i) {
    if (is_jpeg(InputFile(masks[i]).text(0, 8))) {
      refuse("{} is a JPEG, whose compression changes the labels; save the masks as PNG", masks[i]);
    }
  }
  SetFormat format = {widest_format(masks, Pixels::labels, !has_one_channel), Pixels::labels};
  format.makes_grey = has_one_channel;
  const Shape size = {image_format.shape[1], image_format.shape[2]};
  format.shape = batched(has_one_channel && format.shape[0] == 3 ? 1 : format.shape[0], size);
  const Shape sample_shape = are_labels && format.shape[0] == 1 ? size : format.shape;
  return std::make_shared<ImageArray>(place, sample_shape, std::move(masks), std::move(format),
                                      std::move(images));
}

}  // namespace

bool reads_raw_pixels(const DataRequest& request) {
  return request.assets.contains(raw_pixels_asset);
}

void open_images(const std::string& place, Paths images, Paths masks, const DataRequest& request,
                 FileContents& contents) {
  const SetFormat format = choose_format(images, place, request);
  const auto inputs = std::make_shared<ImageArray>(place, format.shape, std::move(images), format);
  contents.inputs = inputs;
  contents.divisor = full_scale(format.dtype);
  contents.file_name = [inputs](int64_t row) { return inputs->path(row); };
  contents.row_name = [inputs](int64_t row) { return name_as_text(inputs->path(row)); };
  if (format.pixels == Pixels::raw) {
    contents.notes.emplace_back("read as when the run began: in 8 bits, without EXIF or alpha");
  }
  if (!masks.empty()) {
    contents.files = masks;
    contents.targets = mask_array(place, std::move(masks), format, inputs, request);
    contents.row_name = [inputs, paths = contents.files](int64_t row) {
      return name_as_text(inputs->path(row) + " with " + paths[row]);
    };
  }
}

}  // namespace lockstep::data
