#include "lockstep/formats/archive.hpp"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <charconv>
#include <filesystem>
#include <memory>

#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/formats/hdf5.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep {
namespace {

using hdf5::check;
using hdf5::Handle;

constexpr int64_t header_bytes = 512;
constexpr std::string_view header_start = "lockstep archive (HDF5)\nbytes: ";

// The header is a function of the rest, so comparing it whole leaves no byte unchecked.
std::string header_of(int64_t file_bytes, const Hasher& rest) {
  std::string header =
      fmt::format("{}{}\nxxh3-128 from byte 512: {}\n", header_start, file_bytes, rest.hex());
  header.resize(header_bytes, '\0');
  return header;
}

void hash_bytes_between(const InputFile& file, int64_t first, int64_t end, Hasher& hasher) {
  const auto read = [&](int64_t at, std::span<std::byte> out) { file.read(first + at, out); };
  LazyTensor{"", DType::u8, {end - first}, read}.for_each_piece(
      [&](std::span<const std::byte> piece) { hasher.add_bytes(piece); });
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

// Writes all but the header and the tensors' values, for which it leaves holes. Returns the tensors
// that have values, by the place of their hole.
std::map<int64_t, const LazyTensor*> write_outline(const std::string& disk_path,
                                                   const ArchiveFields& fields,
                                                   const std::vector<LazyTensor>& tensors) {
  Handle file = hdf5::create_file(disk_path, H5P_DEFAULT, header_bytes);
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
  std::map<int64_t, const LazyTensor*> holes;
  for (const LazyTensor& tensor : tensors) {
    Handle dataset = hdf5::create_dataset(file, prepare_path(file, tensor.name),
                                          hdf5::native_type(tensor.dtype), tensor.shape);
    if (tensor.bytes() > 0) {
      holes[check(static_cast<int64_t>(H5Dget_offset(dataset)))] = &tensor;
    }
    dataset.close();
  }
  file.close();
  return holes;
}

// Returns the header.
std::string verify_hash(const InputFile& file, const std::string& path) {
  std::string header = file.text(0, header_bytes);
  if (std::ssize(header) < header_bytes &&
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
  Hasher hasher;
  hash_bytes_between(file, header_bytes, file.size(), hasher);
  if (header != header_of(file.size(), hasher)) {
    refuse("{} is damaged: its contents do not match its hash", path);
  }
  return header;
}

DType dtype_in_archive(hid_t stored_type) {
  for (const DType dtype : {DType::f32, DType::f64, DType::i64, DType::i32, DType::u8}) {
    if (H5Tequal(stored_type, hdf5::native_type(dtype)) > 0) {
      return dtype;
    }
  }
  throw hdf5::Failure("a tensor has a type that lockstep does not write");
}

LazyTensor tensor_in_file(const std::shared_ptr<const InputFile>& file, std::string name,
                          hid_t dataset, DType type) {
  const Shape shape = hdf5::shape_of(dataset);
  double bytes = static_cast<double>(byte_size(type));
  for (const int64_t extent : shape) {
    bytes *= static_cast<double>(static_cast<uint64_t>(extent));
  }
  const haddr_t offset = bytes > 0 ? H5Dget_offset(dataset) : 0;
  if (!(static_cast<double>(offset) + bytes <= static_cast<double>(file->size()))) {
    throw hdf5::Failure("a tensor does not lie in the file in one piece");
  }
  const auto read = [file, offset](int64_t first, std::span<std::byte> out) {
    file->read(static_cast<int64_t>(offset) + first, out);
  };
  return {std::move(name), type, shape, read};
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

Archive read_outline(const std::string& disk_path, const std::shared_ptr<const InputFile>& bytes) {
  const Handle file = hdf5::open_file(disk_path);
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
          tensor_in_file(bytes, name_of_path(path), dataset, dtype_in_archive(type)));
    }
  }
  std::ranges::sort(archive.tensors, {}, &LazyTensor::name);
  return archive;
}

}  // namespace

void write_archive(const std::string& path, const ArchiveFields& fields,
                   std::vector<LazyTensor> tensors, const WriteProgress& progress) {
  std::ranges::sort(tensors, {}, &LazyTensor::name);
  AtomicFile file(path);
  const auto holes =
      hdf5::writing(path, [&] { return write_outline(file.partial_path(), fields, tensors); });
  const InputFile outline(file.partial_path());
  Hasher hasher;
  int64_t hashed = header_bytes;
  for (const auto& [offset, tensor] : holes) {
    hash_bytes_between(outline, hashed, offset, hasher);
    file.seek(offset);
    tensor->for_each_piece([&](std::span<const std::byte> piece) {
      hasher.add_bytes(piece);
      file.write(piece);
      if (progress) {
        progress();
      }
    });
    hashed = offset + tensor->bytes();
  }
  hash_bytes_between(outline, hashed, outline.size(), hasher);
  file.seek(0);
  file.write(header_of(outline.size(), hasher));
  file.commit();
}

bool is_archive(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) &&
         InputFile(path).text(0, header_start.size()) == header_start;
}

Archive read_archive(const std::string& path) {
  while (true) {
    const auto file = std::make_shared<const InputFile>(path);
    const std::string header = verify_hash(*file, path);
    Archive archive = hdf5::reading(path, [&] { return read_outline(path, file); });
    // HDF5 opens the file by its name, which a live run may have given to another meanwhile.
    if (InputFile(path).text(0, header_bytes) == header) {
      return archive;
    }
  }
}

}  // namespace lockstep
