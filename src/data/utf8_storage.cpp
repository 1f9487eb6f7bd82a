#include "data/utf8_storage.hpp"

#include <iconv.h>

#include <algorithm>

#include "data/spooled_file.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t utf8_block_bytes = 1 << 16;

// The length of the longest prefix that is UTF-8 without NUL. No text has NUL, but UTF-16 that is
// taken for UTF-8 does.
int64_t utf8_text_length(const Storage& text) {
  int64_t offset = 0;
  while (offset < text.size()) {
    const std::string block = text.text(offset, utf8_block_bytes);
    // A character that the block's end cuts in two is read again with the next block.
    const size_t valid = utf8_length(std::string_view(block).substr(0, block.find('\0')));
    if (valid == 0) {
      break;
    }
    offset += static_cast<int64_t>(valid);
  }
  return offset;
}

bool is_ascii_text(const Storage& text) {
  for (int64_t at = 0; at < text.size(); at += utf8_block_bytes) {
    if (std::ranges::any_of(text.text(at, utf8_block_bytes),
                            [](unsigned char byte) { return byte >= 0x80; })) {
      return false;
    }
  }
  return true;
}

// The number of the line that holds the byte at `offset`. Lines end in LF, or else in CR.
int64_t line_at(const Storage& text, int64_t offset) {
  int64_t feeds = 0;
  int64_t returns = 0;
  for (int64_t at = 0; at < offset; at += utf8_block_bytes) {
    const std::string block = text.text(at, std::min(utf8_block_bytes, offset - at));
    feeds += std::ranges::count(block, '\n');
    returns += std::ranges::count(block, '\r');
  }
  return 1 + (feeds > 0 ? feeds : returns);
}

[[noreturn]] void refuse_encoding(const std::string& path, int64_t line,
                                  const std::string& encoding, bool at_nul = false) {
  refuse("{}, line {} is not {} text{}; name the file's --encoding, such as cp1252 or utf-16", path,
         line, encoding, at_nul ? " (it has a NUL byte)" : "");
}

StoragePointer converted_to_utf8(const Storage& text, const std::string& path,
                                 const std::string& encoding) {
  iconv_t opened = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(opened) == -1) {
    refuse("--encoding {} is unknown; 'iconv -l' lists the names", excerpt(encoding));
  }
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  auto spool = std::make_shared<SpooledFile>(path);
  std::string buffer(4 * utf8_block_bytes, '\0');
  const auto convert = [&](char** in, size_t* in_left) {
    char* out = buffer.data();
    size_t out_left = buffer.size();
    iconv(converter.get(), in, in_left, &out, &out_left);
    spool->append(std::as_bytes(std::span(buffer.data(), out)));
  };
  for (int64_t offset = 0; offset < text.size();) {
    std::string block = text.text(offset, utf8_block_bytes);
    char* in = block.data();
    size_t in_left = block.size();
    convert(&in, &in_left);
    if (in == block.data()) {
      refuse_encoding(path, line_at(*spool, spool->size()), encoding);
    }
    offset += in - block.data();
  }
  convert(nullptr, nullptr);  // some encodings hold a letter back, in case an accent follows
  return spool;
}

}  // namespace

StoragePointer as_utf8(StoragePointer text, const std::string& path, const std::string& encoding) {
  const std::string name = lower_case(encoding);
  const bool converts = !name.empty() && name != "utf-8" && name != "utf8";
  if (converts) {
    const StoragePointer stored = std::move(text);
    text = converted_to_utf8(*stored, path, encoding);
    // A run's --encoding also applies to its validation data, eval and predict. A code page takes
    // any bytes, and would garble UTF-8 without an error.
    if (utf8_text_length(*stored) == stored->size() && !is_ascii_text(*stored)) {
      refuse(
          "{} is UTF-8, but --encoding is {}; give --encoding utf-8, and convert any files that "
          "are not",
          path, encoding);
    }
  }
  if (const int64_t valid = utf8_text_length(*text); valid < text->size()) {
    refuse_encoding(path, line_at(*text, valid), converts ? encoding : "UTF-8",
                    text->text(valid, 1)[0] == '\0');
  }
  return text;
}

}  // namespace lockstep::data
