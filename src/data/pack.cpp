#include "lockstep/data/dataset.hpp"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <future>

#include "data/scan.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "lockstep/formats/decode.hpp"
#include "lockstep/formats/hdf5.hpp"
#include "lockstep/formats/schema_json.hpp"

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

// Labels become class indices. Float targets become float32, unless it would round large ids.
DType packed_dtype(const Field& field) {
  const DType stored = field.stored_dtype.value();
  if (is_label(field)) {
    return DType::i32;
  }
  const bool is_small = std::max(-field.low, field.high) < 0x1p24;
  return field.role == Role::target && is_float(stored) && is_small ? DType::f32 : stored;
}

struct Chunk {
  int64_t first;
  int64_t count;
  std::vector<Tensor> fields;
};

Chunk read_chunk(const Source& source, const Schema& schema, int64_t first, int64_t count) {
  Chunk chunk = {first, count};
  for (const Field& field : schema) {
    const size_t index = chunk.fields.size();
    Tensor& packed =
        chunk.fields.emplace_back(Tensor::zeros(packed_dtype(field), batched(count, field.shape)));
    if (is_label(field)) {
      source.read_labels(first, packed.as<int32_t>());
    } else if (packed.dtype == field.stored_dtype) {
      source.read_stored(index, first, count, packed.bytes.data());
    } else {
      std::vector<std::byte> stored(count * source.info().bytes(index));
      source.read_stored(index, first, count, stored.data());
      decode(field.stored_dtype.value(), stored.data(), packed.as<float>());
    }
  }
  if (source.info().has_weights) {
    source.read_weights(first,
                        chunk.fields.emplace_back(Tensor::zeros(DType::f32, {count})).as<float>());
  }
  return chunk;
}

// One name for each feature, as "age", "port=Cobh" and "age is missing"; none without a header.
Names feature_names(const std::vector<Column>& columns) {
  Names names;
  for (const Column& column : columns) {
    if (column.name.empty()) {
      return {};
    }
    if (column.categories.empty()) {
      names.push_back(column.name);
    }
    for (const std::string& category : column.categories) {
      names.push_back(column.name + "=" + category);
    }
    if (column.has_gaps) {
      names.push_back(column.name + " is missing");
    }
  }
  return names;
}

struct PackedFile {
  Handle root;
  std::vector<Handle> fields;
};

PackedFile create_packed_file(const std::string& path, const SourceInfo& info,
                              const Schema& schema) {
  // Aligning /x keeps a sample whose size is a multiple of the page size from straddling pages.
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  check(H5Pset_alignment(access, 1 << 20, 4096));
  PackedFile file = {hdf5::create_file(path, access)};
  hdf5::write_attribute(file.root, "lockstep_packed", 2);
  hdf5::write_attribute(file.root, "label_offset_applied", info.is_offset_applied ? 1 : 0);
  hdf5::write_text(file.root, "schema", schema_json(schema));
  hdf5::write_text_list(file.root, "class_names", class_names(schema));
  hdf5::write_text_list(file.root, "feature_names", feature_names(schema[0].columns));
  for (const Field& field : schema) {
    file.fields.push_back(hdf5::create_dataset(file.root, field.name,
                                               stored_type(packed_dtype(field)),
                                               batched(info.samples, field.shape)));
  }
  if (info.has_weights) {
    file.fields.push_back(hdf5::create_dataset(file.root, packed_weights_array,
                                               stored_type(DType::f32), {info.samples}));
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
  int64_t sample_bytes = 8 * info.one_hot_width;
  for (size_t field = 0; field < info.fields.size(); ++field) {
    sample_bytes += info.bytes(field);
  }
  const int64_t chunk_rows = ceil_div(chunk_bytes, sample_bytes);
  progress(0, info.samples);
  AtomicFile file(path);
  PackedFile packed = hdf5::writing(
      path, [&] { return create_packed_file(file.partial_path(), info, found.schema); });
  // Decoding images is slow, so several chunks are read in parallel. They are written in order.
  std::deque<std::future<Chunk>> ahead;
  int64_t requested = 0;
  while (requested < info.samples || !ahead.empty()) {
    while (requested < info.samples && std::ssize(ahead) < std::max(threads, 1)) {
      const int64_t count = std::min(chunk_rows, info.samples - requested);
      ahead.push_back(std::async(std::launch::async, read_chunk, std::cref(source),
                                 std::cref(found.schema), requested, count));
      requested += count;
    }
    const Chunk chunk = ahead.front().get();
    ahead.pop_front();
    hdf5::writing(path, [&] {
      for (size_t field = 0; field < chunk.fields.size(); ++field) {
        const Tensor& rows = chunk.fields[field];
        hdf5::write_rows(packed.fields[field], stored_type(rows.dtype), chunk.first, chunk.count,
                         rows.bytes.data());
      }
    });
    progress(chunk.first + chunk.count, info.samples);
  }
  hdf5::writing(path, [&] {
    std::ranges::for_each(packed.fields, &Handle::close);
    packed.root.close();
  });
  file.commit();
  return {info.samples, static_cast<int64_t>(std::filesystem::file_size(path)), found.summary,
          found.fingerprint};
}

}  // namespace lockstep
