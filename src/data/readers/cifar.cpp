// CIFAR's binary files: records of one label (CIFAR-10) or a coarse and a fine one (CIFAR-100),
// each followed by a 3x32x32 image. Having no header, they are detected by their size and labels.

#include <algorithm>

#include "data/readers/readers.hpp"
#include "data/tables/tables.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t image_bytes = 3 * 32 * 32;

bool has_records(const Storage& storage, const std::vector<int>& classes) {
  const int64_t record_bytes = std::ssize(classes) + image_bytes;
  if (storage.size() == 0 || storage.size() % record_bytes != 0) {
    return false;
  }
  const int64_t records = std::min<int64_t>(storage.size() / record_bytes, 32);
  for (int64_t record = 0; record < records; ++record) {
    const std::string labels = storage.text(record * record_bytes, std::ssize(classes));
    if (!std::ranges::equal(labels, classes,
                            [](unsigned char label, int count) { return label < count; })) {
      return false;
    }
  }
  return true;
}

}  // namespace

// An IDX file of mostly zeros may have a fitting size too, but its first extent is far below 2^24.
bool is_cifar(const Storage& storage) {
  const bool seems_idx = is_idx(storage) && storage.text(4, 1) == std::string(1, '\0');
  return !seems_idx && (has_records(storage, {10}) || has_records(storage, {20, 100})) &&
         !is_text(storage);
}

FileContents read_cifar(const StoragePointer& storage, const std::string& path) {
  const int64_t label_bytes = has_records(*storage, {10}) ? 1 : 2;
  const int64_t record_bytes = label_bytes + image_bytes;
  const int64_t samples = storage->size() / record_bytes;
  return {.format = label_bytes == 1 ? "CIFAR-10" : "CIFAR-100, fine labels",
          .inputs =
              raw_array({path, DType::u8, {samples, 3, 32, 32}}, storage, label_bytes, label_bytes),
          .targets =
              raw_array({path, DType::u8, {samples}}, storage, label_bytes - 1, record_bytes - 1),
          .axes = Axes::model_order};
}

}  // namespace lockstep::data
