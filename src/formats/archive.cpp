#include "lockstep/formats/archive.hpp"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <charconv>
#include <cstring>
#include <filesystem>

#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/formats/hdf5.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep {
namespace {

using hdf5::check;
using hdf5::Handle;
using Image = std::vector<std::byte>;  // the whole file, user block included

constexpr size_t header_bytes = 512;
constexpr std::string_view header_start = "lockstep archive (HDF5)\nbytes: ";

// The header is a function of the rest, so comparing it whole leaves no byte unchecked.
std::string header_of(const Image& image) {
  Hasher hasher;
  hasher.add_bytes(std::span(image).subspan(header_bytes));
  std::string header =
      fmt::format("{}{}\nxxh3-128 from byte 512: {}\n", header_start, image.size(), hasher.hex());
  header.resize(header_bytes, '\0');
  return header;
}

// Access properties that make the library work on `image` in place.
Handle access_to(Image& image) {
  using ImageOp = H5FD_file_image_op_t;
  H5FD_file_image_callbacks_t callbacks = {};
  callbacks.udata = &image;
  callbacks.udata_copy = [](void* owner) { return owner; };
  callbacks.udata_free = [](void*) -> herr_t { return 0; };
  callbacks.image_free = [](void*, ImageOp, void*) -> herr_t { return 0; };
  callbacks.image_memcpy = [](void* to, const void*, size_t, ImageOp, void*) { return to; };
  callbacks.image_malloc = [](size_t, ImageOp, void* owner) -> void* {
    return static_cast<Image*>(owner)->data();
  };
  callbacks.image_realloc = [](void*, size_t size, ImageOp, void* owner) -> void* {
    try {
      static_cast<Image*>(owner)->resize(size);
      return static_cast<Image*>(owner)->data();
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  };
  Handle access(H5Pcreate(H5P_FILE_ACCESS));
  // Growing byte by byte leaves the image at the file's exact length.
  check(H5Pset_fapl_core(access, 1, false));
  check(H5Pset_file_image_callbacks(access, &callbacks));
  return access;
}

// HDF5 tries to open even an in-memory file's name on disk, and treats equal names as one file. So
// the name must be unique, and must not exist.
std::string impossible_path(const Image& image) {
  return fmt::format("/dev/null/{}", static_cast<const void*>(&image));
}

// Percent-encodes what HDF5 forbids in a link's name: a slash, and the names "" and ".".
std::string link_name(std::string_view name) {
  if (name.empty() || name == ".") {
    return name.empty() ? "%" : "%2E";
  }
  return boost::replace_all_copy(boost::replace_all_copy(std::string(name), "%", "%25"), "/",
                                 "%2F");
}

std::string name_of_path(std::string_view path) {
  std::string name;
  for (size_t at = 0; at < path.size(); ++at) {
    const std::string_view rest = path.substr(at);
    if (path[at] != '%') {
      name += path[at];
    } else if (rest.starts_with("%25") || rest.starts_with("%2E") || rest.starts_with("%2F")) {
      name += rest[2] == '5' ? '%' : rest[2] == 'E' ? '.' : '/';
      at += 2;
    }
  }
  return name;
}

// Returns the dataset path for `name`. Its part before the first slash is a group, created here.
std::string prepare_path(hid_t file, std::string_view name) {
  const size_t slash = name.find('/');
  if (slash == std::string_view::npos) {
    return link_name(name);
  }
  const std::string group = link_name(name.substr(0, slash));
  if (check(H5Lexists(file, group.c_str(), H5P_DEFAULT)) == 0) {
    hdf5::create_group(file, group);
  }
  return group + "/" + link_name(name.substr(slash + 1));
}

Handle start_file(Image& image, const ArchiveFields& fields) {
  const hdf5::Lock lock;
  Handle file = hdf5::create_file(impossible_path(image), access_to(image), header_bytes);
  for (const auto& [name, number] : fields.numbers) {
    hdf5::write_attribute(file, name, number);
  }
  for (const auto& [name, label] : fields.labels) {
    hdf5::write_attribute(file, name, label);
  }
  for (const auto& [name, text] : fields.texts) {
    hdf5::write_text(file, prepare_path(file, name), text);
  }
  for (const auto& [name, target] : fields.links) {
    const std::string path = prepare_path(file, name);
    check(H5Lcreate_external(target.c_str(), ("/" + path).c_str(), file, path.c_str(), H5P_DEFAULT,
                             H5P_DEFAULT));
  }
  return file;
}

// The lock is taken per tensor, so that threads which read data wait only briefly.
void build_image(Image& image, const ArchiveFields& fields, std::vector<TensorView> tensors) {
  std::ranges::sort(tensors, {}, &TensorView::name);
  size_t expected_bytes = (1 << 16) + fields.links.size() * 1024;
  for (const TensorView& tensor : tensors) {
    expected_bytes += tensor.bytes.size() + 4096;
  }
  for (const auto& [name, text] : fields.texts) {
    expected_bytes += text.size() + 4096;
  }
  image.reserve(expected_bytes);

  Handle file = start_file(image, fields);
  for (const TensorView& tensor : tensors) {
    if (std::ssize(tensor.bytes) != element_count(tensor.shape) * byte_size(tensor.dtype)) {
      fail("tensor '{}' of shape {} cannot have {} bytes", tensor.name, shape_text(tensor.shape),
           tensor.bytes.size());
    }
    const hdf5::Lock lock;
    hdf5::write_dataset(file, prepare_path(file, tensor.name), hdf5::native_type(tensor.dtype),
                        tensor.shape, tensor.bytes.data());
  }
  const hdf5::Lock lock;
  // Only a flush brings the image to its full length.
  check(H5Fflush(file, H5F_SCOPE_LOCAL));
  file.close();
}

Image read_verified_image(const std::string& path) {
  const InputFile file(path);
  const std::string header = file.text(0, header_bytes);
  if (header.size() < header_bytes &&
      header_start.starts_with(header.substr(0, header_start.size()))) {
    refuse("{} is truncated: it has only {} bytes", path, file.size());
  }
  if (!header.starts_with(header_start)) {
    refuse("{} is not a lockstep archive, or its header is damaged", path);
  }
  int64_t promised = 0;
  std::from_chars(&header[header_start.size()], header.data() + header.size(), promised);
  if (file.size() != promised) {
    refuse("{} is {}: it has {} bytes, and its header says {}", path,
           file.size() < promised ? "truncated" : "damaged", file.size(), promised);
  }
  Image image(file.size());
  file.read(0, image);
  if (header != header_of(image)) {
    refuse("{} is damaged: its contents do not match its hash", path);
  }
  return image;
}

// Archives hold these five types. HDF5 converts any other to one of them.
DType dtype_in_archive(hid_t stored_type) {
  const size_t bytes = H5Tget_size(stored_type);
  if (H5Tget_class(stored_type) == H5T_FLOAT) {
    return bytes == 8 ? DType::f64 : DType::f32;
  }
  return bytes == 8 ? DType::i64 : (bytes == 1 ? DType::u8 : DType::i32);
}

Tensor read_tensor(hid_t dataset, DType type, int64_t file_bytes) {
  const Shape shape = hdf5::shape_of(dataset);
  double bytes = static_cast<double>(byte_size(type));
  for (const int64_t extent : shape) {
    bytes *= static_cast<double>(static_cast<uint64_t>(extent));
  }
  if (!(bytes <= static_cast<double>(file_bytes))) {
    throw hdf5::Failure("a tensor is larger than the file");
  }
  Tensor tensor = Tensor::zeros(type, shape);
  if (!tensor.bytes.empty()) {
    check(H5Dread(dataset, hdf5::native_type(type), H5S_ALL, H5S_ALL, H5P_DEFAULT,
                  tensor.bytes.data()));
  }
  return tensor;
}

// Empty unless the link is an external one.
std::string linked_file(hid_t file, const std::string& path) {
  H5L_info_t link;
  check(H5Lget_info(file, path.c_str(), &link, H5P_DEFAULT));
  if (link.type != H5L_TYPE_EXTERNAL) {
    return "";
  }
  std::vector<char> value(link.u.val_size);
  check(H5Lget_val(file, path.c_str(), value.data(), value.size(), H5P_DEFAULT));
  const char* target = nullptr;
  check(H5Lunpack_elink_val(value.data(), value.size(), nullptr, &target, nullptr));
  return target;
}

Archive parse_image(Image& image) {
  const Handle access = access_to(image);
  check(H5Pset_file_image(access, image.data(), image.size()));
  const Handle file(H5Fopen(impossible_path(image).c_str(), H5F_ACC_RDONLY, access));

  Archive archive;
  for (const std::string& name : hdf5::attribute_names(file)) {
    const Handle attribute(H5Aopen(file, name.c_str(), H5P_DEFAULT));
    if (H5Tget_class(Handle(H5Aget_type(attribute))) == H5T_STRING) {
      archive.fields.labels[name] = hdf5::text_attribute(file, name);
    } else {
      archive.fields.numbers[name] = hdf5::number_attribute(file, name);
    }
  }
  for (const std::string& path : hdf5::link_paths(file)) {
    if (std::string target = linked_file(file, path); !target.empty()) {
      archive.fields.links[name_of_path(path)] = std::move(target);
      continue;
    }
    const Handle dataset(H5Oopen(file, path.c_str(), H5P_DEFAULT));
    if (H5Iget_type(dataset) != H5I_DATASET) {
      continue;
    }
    const Handle type(H5Dget_type(dataset));
    if (H5Tget_class(type) == H5T_STRING) {
      archive.fields.texts[name_of_path(path)] = hdf5::read_text(dataset);
    } else {
      archive.tensors.push_back(
          {name_of_path(path), read_tensor(dataset, dtype_in_archive(type), std::ssize(image))});
    }
  }
  std::ranges::sort(archive.tensors, {}, &NamedTensor::name);
  return archive;
}

}  // namespace

void write_archive(const std::string& path, const ArchiveFields& fields,
                   const std::vector<TensorView>& tensors, const WriteProgress& progress) {
  Image image;
  try {
    build_image(image, fields, tensors);
  } catch (const hdf5::Failure& failure) {
    fail("cannot assemble {}: {}", path, failure.what());
  }
  std::memcpy(image.data(), header_of(image).data(), header_bytes);

  constexpr size_t chunk_bytes = 4 << 20;
  AtomicFile file(path);
  for (size_t at = 0; at < image.size(); at += chunk_bytes) {
    file.write(std::span(image).subspan(at, std::min(chunk_bytes, image.size() - at)));
    if (progress) {
      progress();
    }
  }
  file.commit();
}

bool is_archive(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) &&
         InputFile(path).text(0, header_start.size()) == header_start;
}

Archive read_archive(const std::string& path) {
  Image image = read_verified_image(path);
  return hdf5::reading(path, [&] { return parse_image(image); });
}

}  // namespace lockstep
