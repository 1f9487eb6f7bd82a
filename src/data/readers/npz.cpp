// NumPy's .npz: a zip archive of .npy files. libzip is used only while the file is opened.

#include <zip.h>
#include <zlib.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "data/file_pool.hpp"
#include "data/readers/named_arrays.hpp"
#include "data/spooled_file.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/data/once.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t npz_chunk_bytes = 1 << 17;
// The start-up check reads about this much anyway, so a smaller entry is verified at every start.
constexpr int64_t large_entry_bytes = 256 << 20;

class NpzArchive {
 public:
  NpzArchive(StoragePointer storage, const std::string& path, const std::string& cache_folder)
      : storage_(std::move(storage)),
        stamp_(path),
        cache_folder_(cache_folder),
        stream_(std::fopen(path.c_str(), "rbe")) {
    zip_source_t* source = zip_source_filep_create(stream_, 0, 0, nullptr);
    zip_.reset(zip_open_from_source(source, ZIP_RDONLY, nullptr));
    if (!zip_) {
      zip_source_free(source);
      refuse("{} is a truncated or damaged zip archive; copy it again", path);
    }
  }

  ArrayEntries entries() const {
    ArrayEntries found;
    for (int64_t index = 0; index < zip_get_num_entries(zip_.get(), 0); ++index) {
      const char* entry = zip_get_name(zip_.get(), index, 0);
      const std::string_view name = entry != nullptr ? entry : "";
      if (!name.ends_with(".npy")) {
        continue;
      }
      if (zip_name_locate(zip_.get(), entry, 0) != index) {
        refuse("{} holds {} twice; save it again with one of them", stamp_.path(), excerpt(name));
      }
      found.push_back({std::string(name.substr(0, name.size() - 4))});
    }
    return found;
  }

  StoragePointer open(const std::string& name, const std::string& place) {
    zip_stat_t status;
    const bool is_listed = zip_stat(zip_.get(), (name + ".npy").c_str(), 0, &status) == 0;
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> entry(
        is_listed ? zip_fopen_index(zip_.get(), status.index, 0) : nullptr, zip_fclose);
    if (!entry) {
      refuse("cannot open {}: {}", place, zip_strerror(zip_.get()));
    }
    if (status.comp_method == ZIP_CM_STORE) {
      return stored(entry.get(), status, place);
    }
    return file_once("inflate " + name, {stamp_.path()},
                     [&] { return inflated(entry.get(), place); });
  }

  Names cache_markers;

 private:
  // libzip compares the checksum when it reaches the end.
  static StoragePointer inflated(zip_file_t* entry, const std::string& place) {
    auto spool = std::make_shared<SpooledFile>(place);
    std::vector<std::byte> chunk(npz_chunk_bytes);
    while (const int64_t count = zip_fread(entry, chunk.data(), chunk.size())) {
      if (count < 0) {
        refuse("{} is damaged: {}", place, zip_file_strerror(entry));
      }
      spool->append(std::span(chunk).first(count));
    }
    spool->finish();
    return spool;
  }

  // An uncompressed entry is read straight from the file. libzip has no call for its offset, but
  // reading its first byte leaves the stream just after that byte.
  StoragePointer stored(zip_file_t* entry, const zip_stat_t& status, const std::string& place) {
    char first = 0;
    const int64_t offset = zip_fread(entry, &first, 1) == 1 ? ftello(stream_) - 1 : -1;
    if (offset < 0 || offset > storage_->size() ||
        status.size > static_cast<uint64_t>(storage_->size() - offset)) {
      refuse("{} is damaged: it is empty, or shorter than the archive says", place);
    }
    StoragePointer bytes = concatenate({{storage_, offset, static_cast<int64_t>(status.size)}});
    if (bytes->size() < large_entry_bytes) {
      verify(*bytes, status.crc, place);
      return bytes;
    }
    const std::string marker = fmt::format("verified-{:08x}-{}-{}-{}", status.crc, offset,
                                           stamp_.size(), stamp_.modified());
    std::error_code unreadable;
    if (cache_folder_.empty() || !std::filesystem::exists(cache_folder_ / marker, unreadable)) {
      text_once(marker, {stamp_.path()}, [&] {
        verify(*bytes, status.crc, place);
        return "";
      });
      cache_markers.push_back(marker);
    }
    return bytes;
  }

  static void verify(const Storage& bytes, uint32_t expected, const std::string& place) {
    std::vector<std::byte> chunk(std::min(npz_chunk_bytes, bytes.size()));
    uLong crc = 0;
    for (int64_t at = 0; at < bytes.size(); at += npz_chunk_bytes) {
      const auto piece = std::span(chunk).first(std::min(npz_chunk_bytes, bytes.size() - at));
      bytes.read(at, piece);
      crc = crc32(crc, reinterpret_cast<const Bytef*>(piece.data()), piece.size());
    }
    if (crc != expected) {
      refuse("{} is damaged: its CRC-32 checksum is wrong; copy the file again", place);
    }
  }

  StoragePointer storage_;
  FileStamp stamp_;
  std::filesystem::path cache_folder_;
  std::FILE* stream_;  // owned by zip_
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip_ = {nullptr, zip_discard};
};

}  // namespace

bool is_zip(const Storage& storage) {
  return storage.text(0, 4) == "PK\x03\x04";
}

FileContents read_npz(const StoragePointer& storage, const Location& location,
                      const DataRequest& request) {
  NpzArchive archive(storage, location.path, request.cache_folder);
  const ArrayEntries entries = archive.entries();
  if (entries.empty()) {
    refuse("{} is a zip archive without NumPy arrays; unpack it, or save a workbook as CSV",
           location.path);
  }
  FileContents contents =
      choose_arrays(location, entries, request, [&](const std::string& name, Role /*role*/) {
        const std::string place = location.path + ":" + name;
        return read_npy(archive.open(name, place), place);
      });
  contents.format = "NumPy";
  contents.cache_markers = std::move(archive.cache_markers);
  return contents;
}

}  // namespace lockstep::data
