#include "lockstep/data/dataset.hpp"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <future>

#include "data/source.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "lockstep/formats/hdf5.hpp"

namespace lockstep {
namespace data {
namespace {

using hdf5::check;
using hdf5::Handle;

constexpr int64_t chunk_bytes = 4 << 20;

// h5py reads this enumeration as NumPy's bool.
Handle stored_type(DType dtype) {
  if (dtype != DType::boolean) {
    return Handle(H5Tcopy(hdf5::native_type(dtype)));
  }
  Handle type(H5Tenum_create(H5T_NATIVE_INT8));
  constexpr int8_t values[] = {0, 1};
  check(H5Tenum_insert(type, "FALSE", &values[0]));
  check(H5Tenum_insert(type, "TRUE", &values[1]));
  return type;
}

struct Chunk {
  int64_t first;
  int64_t count;
  std::vector<std::byte> inputs;
  Tensor targets;
};

Chunk read_chunk(const Source& source, int64_t first, int64_t count) {
  const SourceInfo& info = source.info();
  Chunk chunk = {first, count, std::vector<std::byte>(count * info.sample_bytes())};
  source.read_inputs(first, count, chunk.inputs.data());
  if (info.has_targets) {
    chunk.targets = Tensor::zeros(info.target_dtype(), batched(count, info.target_shape));
    source.read_targets(first, count, chunk.targets.bytes.data());
  }
  return chunk;
}

struct PackedFile {
  Handle root;
  Handle x;
  Handle y;
};

PackedFile create_packed_file(const std::string& path, const SourceInfo& info) {
  // Aligning /x keeps a sample whose size is a multiple of the page size from straddling pages.
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  check(H5Pset_alignment(access, 1 << 20, 4096));
  PackedFile file = {hdf5::create_file(path, access)};
  hdf5::write_attribute(file.root, "lockstep_packed", 1);
  hdf5::write_attribute(file.root, "label_offset_applied", info.is_offset_applied ? 1 : 0);
  hdf5::write_text_list(file.root, "class_names", info.class_names);
  hdf5::write_text_list(file.root, "feature_names", info.feature_names);
  file.x = hdf5::create_dataset(file.root, "x", stored_type(info.dtype),
                                batched(info.samples, info.shape));
  if (info.has_targets) {
    file.y = hdf5::create_dataset(file.root, "y", hdf5::native_type(info.target_dtype()),
                                  batched(info.samples, info.target_shape));
  }
  return file;
}

}  // namespace
}  // namespace data

PackResult pack_dataset(const DataRequest& request, const std::string& path, int threads,
                        const PackProgress& progress) {
  using namespace data;
  const Source source(request);
  const SourceInfo& info = source.info();
  const Scan found = scan(source, request);
  const int64_t chunk_rows = ceil_div(chunk_bytes, info.sample_bytes() + 8 * info.one_hot_width +
                                                       4 * element_count(info.target_shape));
  progress(0, info.samples);
  AtomicFile file(path);
  PackedFile packed =
      hdf5::writing(path, [&] { return create_packed_file(file.partial_path(), info); });
  // Decoding images is slow, so several chunks are read in parallel. They are written in order.
  std::deque<std::future<Chunk>> ahead;
  int64_t requested = 0;
  while (requested < info.samples || !ahead.empty()) {
    while (requested < info.samples && std::ssize(ahead) < std::max(threads, 1)) {
      const int64_t count = std::min(chunk_rows, info.samples - requested);
      ahead.push_back(
          std::async(std::launch::async, read_chunk, std::cref(source), requested, count));
      requested += count;
    }
    const Chunk chunk = ahead.front().get();
    ahead.pop_front();
    hdf5::writing(path, [&] {
      hdf5::write_rows(packed.x, stored_type(info.dtype), chunk.first, chunk.count,
                       chunk.inputs.data());
      if (info.has_targets) {
        hdf5::write_rows(packed.y, hdf5::native_type(info.target_dtype()), chunk.first, chunk.count,
                         chunk.targets.bytes.data());
      }
    });
    progress(chunk.first + chunk.count, info.samples);
  }
  hdf5::writing(path, [&] {
    packed.x.close();
    packed.y.close();
    packed.root.close();
  });
  file.commit();
  return {info.samples, static_cast<int64_t>(std::filesystem::file_size(path)), found.summary,
          found.fingerprint};
}

}  // namespace lockstep
