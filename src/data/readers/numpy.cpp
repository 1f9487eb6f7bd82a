// NumPy's .npy, and .npz, which is a zip archive of them.

#include <zip.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <mutex>

#include "data/readers/readers.hpp"
#include "data/spooled_file.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// The header is a Python dictionary: {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }.
// Returns what follows this key's colon.
std::string_view value_of(std::string_view header, std::string_view key, const std::string& place) {
  const size_t colon = header.find(':', header.find(key));
  if (colon == std::string_view::npos) {
    refuse("{} is damaged: its NumPy header lacks '{}'", place, key);
  }
  return trimmed(header.substr(colon + 1));
}

Shape parse_shape(std::string_view text, const std::string& place) {
  const size_t end = text.find(')');
  bool is_valid = text.starts_with('(') && end != std::string_view::npos;
  Shape shape;
  for (const std::string& item : split(is_valid ? text.substr(1, end - 1) : "", ',')) {
    if (!item.empty()) {
      const auto [rest, error] =
          std::from_chars(item.data(), item.data() + item.size(), shape.emplace_back());
      // Python 2 wrote "3L".
      is_valid = is_valid && error == std::errc() && (*rest == '\0' || *rest == 'L');
    }
  }
  if (!is_valid) {
    refuse("{} is damaged: its NumPy header has the shape {}", place, excerpt(text));
  }
  return shape;
}

ArrayHeader parse_header(std::string_view text, const std::string& place) {
  const std::string_view type = value_of(text, "descr", place);  // '<f4', with its quotes
  const bool is_simple =
      type.size() >= 5 && (type[0] == '\'' || type[0] == '"') && type[4] == type[0];
  const std::string_view order = value_of(text, "fortran_order", place);
  if (!order.starts_with("True") && !order.starts_with("False")) {
    refuse("{} is damaged: its NumPy header has the order {}", place, excerpt(order));
  }
  ArrayHeader header = {
      .place = place,
      .dtype = numpy_dtype(is_simple ? type[2] : '?', is_simple ? type[3] - '0' : 0, place),
      .shape = parse_shape(value_of(text, "shape", place), place),
      .reversed = order.starts_with("True"),
      .big_endian = type[1] == '>'};
  if (header.reversed) {
    std::ranges::reverse(header.shape);
  }
  return header;
}

// The entries of an archive share its file position, and so its lock.
struct ZipArchive {
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip = {nullptr, zip_discard};
  std::mutex mutex;
};

class ZipEntry final : public Storage {
 public:
  ZipEntry(std::shared_ptr<ZipArchive> archive, const zip_stat_t& status, std::string place)
      : archive_(std::move(archive)),
        file_(zip_fopen_index(archive_->zip.get(), status.index, 0), zip_fclose),
        size_(static_cast<int64_t>(status.size)),
        place_(std::move(place)) {
    if (!file_) {
      refuse("cannot open {}: {}", place_, zip_strerror(archive_->zip.get()));
    }
  }

  int64_t size() const override { return size_; }

  // Only an entry that is not compressed can seek.
  void read(int64_t offset, std::span<std::byte> out) const override {
    const std::lock_guard lock(archive_->mutex);
    if (zip_fseek(file_.get(), offset, SEEK_SET) != 0 || read_next(out) != std::ssize(out)) {
      refuse("{} is damaged: it is shorter than the archive says", place_);
    }
  }

  int64_t read_next(std::span<std::byte> out) const {
    const int64_t count = zip_fread(file_.get(), out.data(), out.size());
    if (count < 0) {
      refuse("{} is damaged: {}", place_, zip_file_strerror(file_.get()));
    }
    return count;
  }

 private:
  std::shared_ptr<ZipArchive> archive_;
  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_;
  int64_t size_;
  std::string place_;
};

StoragePointer open_entry(const std::shared_ptr<ZipArchive>& archive, const std::string& name,
                          const std::string& path, const std::string& place) {
  zip_stat_t status;
  if (zip_stat(archive->zip.get(), (name + ".npy").c_str(), 0, &status) != 0) {
    refuse("cannot open {}: {}", place, zip_strerror(archive->zip.get()));
  }
  const bool is_stored = status.comp_method == ZIP_CM_STORE;
  if (is_stored && status.size > static_cast<uint64_t>(InputFile(path).size())) {
    refuse("{} is damaged: the archive says that it is larger than the whole file", place);
  }
  auto entry = std::make_shared<ZipEntry>(archive, status, place);
  if (is_stored) {
    return entry;
  }
  auto spool = std::make_shared<SpooledFile>(place);
  std::vector<std::byte> chunk(1 << 17);
  while (const int64_t count = entry->read_next(chunk)) {
    spool->append(std::span(chunk).first(count));
  }
  return spool;
}

}  // namespace

bool is_npy(const Storage& storage) {
  return storage.text(0, 6) == "\x93NUMPY";
}

ArrayPointer read_npy(const StoragePointer& storage, const std::string& place) {
  const std::string start = storage->text(0, 12);
  if (!is_npy(*storage) || start.size() < 12) {
    refuse("{} is truncated, or not a NumPy array", place);
  }
  // After the version comes the header's length: in two bytes for version 1, and later in four.
  const int64_t header_start = start[6] == 1 ? 10 : 12;
  int64_t length = 0;
  std::memcpy(&length, &start[8], header_start - 8);
  if (length > max_header_bytes) {
    refuse("{} has a NumPy header of {}, beyond the limit of {}", place, bytes_text(length),
           bytes_text(max_header_bytes));
  }
  if (header_start + length > storage->size()) {
    refuse("{} is truncated within its NumPy header", place);
  }
  return raw_array(parse_header(storage->text(header_start, length), place), storage,
                   header_start + length);
}

bool is_zip(const Storage& storage) {
  return storage.text(0, 4) == "PK\x03\x04";
}

FileContents read_npz(const std::string& path, const ArrayChoice& choice) {
  const auto archive = std::make_shared<ZipArchive>();
  archive->zip.reset(zip_open(path.c_str(), ZIP_RDONLY, nullptr));
  if (!archive->zip) {
    refuse("{} is a truncated or damaged zip archive; copy it again", path);
  }
  std::vector<std::string> names;
  for (int64_t index = 0; index < zip_get_num_entries(archive->zip.get(), 0); ++index) {
    const char* entry = zip_get_name(archive->zip.get(), index, 0);
    if (const std::string_view name = entry != nullptr ? entry : ""; name.ends_with(".npy")) {
      names.emplace_back(name.substr(0, name.size() - 4));
    }
  }
  if (names.empty()) {
    refuse("{} is a zip archive without NumPy arrays; unpack it, or save a workbook as CSV", path);
  }
  FileContents contents = choose_arrays(path, names, choice, [&](const std::string& name) {
    const std::string place = path + ":" + name;
    return read_npy(open_entry(archive, name, path, place), place);
  });
  contents.format = "NumPy";
  return contents;
}

}  // namespace lockstep::data
