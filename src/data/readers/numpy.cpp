// NumPy's .npy: a header, and then the values.

#include <algorithm>
#include <charconv>
#include <cstring>

#include "data/readers/readers.hpp"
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
  const int64_t offset = header_start + length;
  ArrayPointer array =
      raw_array(parse_header(storage->text(header_start, length), place), storage, offset);
  if (const int64_t extra = storage->size() - offset - array->bytes(); extra > 0) {
    refuse(
        "{} has {} more than the {} values of its NumPy header, so it is damaged or was appended "
        "to; save it again as one array",
        place, counted(extra, "byte"), shape_text(array->logical_shape()));
  }
  return array;
}

}  // namespace lockstep::data
