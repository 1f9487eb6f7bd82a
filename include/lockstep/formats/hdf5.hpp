#pragma once

#include <hdf5.h>

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/core/error.hpp"
#include "lockstep/core/tensor.hpp"

// A thin layer over HDF5's C interface. A site's library may not be thread-safe, so every use of
// it, constants such as H5T_NATIVE_INT included, needs a Lock in scope.

namespace lockstep::hdf5 {

// Holds the one mutex of the process. It may be nested.
class Lock {
 public:
  Lock();

 private:
  std::lock_guard<std::recursive_mutex> guard_;
};

// An error from the library. Its message does not name the file.
class Failure : public Error {
 public:
  explicit Failure(const std::string& reason) : Error(ExitCode::failure, reason) {}
};

// Passes a status or size through, and throws a Failure for a negative one.
int64_t check(int64_t status);

// Both run `action` under the lock, and add the file's name to the message of a Failure.
template <class Action>
auto reading(const std::string& place, const Action& action) {
  const Lock lock;
  try {
    return action();
  } catch (const Failure& failure) {
    refuse("cannot read {}: {}", place, failure.what());
  }
}

template <class Action>
auto writing(const std::string& place, const Action& action) {
  const Lock lock;
  try {
    return action();
  } catch (const Failure& failure) {
    fail("cannot write {}: {}", place, failure.what());
  }
}

// Owns an identifier of any kind.
class Handle {
 public:
  Handle() = default;
  explicit Handle(hid_t id) : id_(check(id)) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, -1)) {}
  Handle& operator=(Handle&& other) noexcept;
  ~Handle();

  operator hid_t() const { return id_; }

  // Closes and checks the status. Writers need this, as a full disk may show only here.
  void close();

 private:
  hid_t id_ = -1;
};

Handle open_file(const std::string& path);
// In the format of HDF5 1.10, whose metadata has checksums, and without timestamps.
Handle create_file(const std::string& path, hid_t access = H5P_DEFAULT, int64_t user_block = 0);
Handle create_group(hid_t parent, const std::string& name);
// Contiguous, placed in the file at once, and never filled with zeros first.
Handle create_dataset(hid_t parent, const std::string& name, hid_t type, const Shape& shape);
void write_dataset(hid_t parent, const std::string& name, hid_t type, const Shape& shape,
                   const void* values);

// A Boolean is a uint8. The caller must not close the type.
hid_t native_type(DType type);
Shape shape_of(hid_t dataset);

// The paths of all links below `group`. Soft and external links are listed, but not followed.
std::vector<std::string> link_paths(hid_t group);
// The paths of all datasets below `group`, sorted.
std::vector<std::string> dataset_paths(hid_t group);
std::vector<std::string> attribute_names(hid_t object);

// Both transfer a hyperslab: the indices [first, first + count) of one axis, and all of the others.
void read_slice(hid_t dataset, hid_t type, int axis, int64_t first, int64_t count, void* out);
void write_rows(hid_t dataset, hid_t type, int64_t first, int64_t count, const void* rows);

// Strings have a fixed length, because the library does not protect the other kind from damage.
void write_text(hid_t parent, const std::string& name, const std::string& text);
std::string read_text(hid_t dataset);
// An empty list makes no dataset.
void write_text_list(hid_t parent, const std::string& name, const std::vector<std::string>& texts);
std::vector<std::string> read_text_list(hid_t dataset);

void write_attribute(hid_t object, const std::string& name, int64_t number);
void write_attribute(hid_t object, const std::string& name, const std::string& text);
int64_t number_attribute(hid_t object, const std::string& name);
std::string text_attribute(hid_t object, const std::string& name);

}  // namespace lockstep::hdf5
