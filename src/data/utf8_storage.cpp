#include "data/utf8_storage.hpp"

#include "data/spooled_file.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {

StoragePointer as_utf8(StoragePointer text, const std::string& path, const std::string&) {
  const char* encoding = utf16_encoding(text->text(0, 2));
  if (encoding == nullptr) {
    return text;
  }
  auto spool = std::make_shared<SpooledFile>(path);
  for (int64_t offset = 0; offset < text->size();) {
    const std::string chunk = text->text(offset, 1 << 16);
    std::string_view rest = chunk;
    const std::string converted = take_as_utf8(rest, encoding);
    if (rest.size() == chunk.size()) {
      refuse("{} is not valid UTF-16 at byte {}; save it as UTF-8", path, offset);
    }
    spool->append(std::as_bytes(std::span(converted)));
    offset += std::ssize(chunk) - std::ssize(rest);
  }
  return spool;
}

}  // namespace lockstep::data
