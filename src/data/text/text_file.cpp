#include "data/text/text_file.hpp"

#include <algorithm>
#include <utility>

#include "data/readers/readers.hpp"
#include "data/spooled_file.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/tokenizer.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep {
namespace data {
namespace {

constexpr int64_t text_chunk_bytes = 1 << 20;

// Falls back to Windows-1252 line by line, so that one stray byte does not garble other lines.
class Utf8Repair {
 public:
  int64_t legacy_lines() const { return legacy_lines_; }

  std::string operator()(std::string_view text) {
    if (is_utf8(text) && !line_is_counted_) {
      return std::string(text);
    }
    std::string repaired;
    while (!text.empty()) {
      const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
      const bool is_legacy = !is_utf8(line);
      legacy_lines_ += is_legacy && !line_is_counted_ ? 1 : 0;
      line_is_counted_ = (is_legacy || line_is_counted_) && !line.ends_with('\n');
      repaired += valid_utf8(line);
      text.remove_prefix(line.size());
    }
    return repaired;
  }

 private:
  int64_t legacy_lines_ = 0;
  bool line_is_counted_ = false;  // a line may continue in the next chunk
};

// A lone CR ends a line only in a file without LF. Corpora hold stray ones within sentences.
std::string with_line_feeds(std::string text, bool lone_returns_end_lines) {
  size_t kept = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') {
      text[kept++] = text[i] == '\r' && lone_returns_end_lines ? '\n' : text[i];
    }
  }
  text.resize(kept);
  return text;
}

// A chunk ends after its last whole word, or else before its last character, which may be
// incomplete.
size_t chunk_length(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const size_t word_end = text.substr(0, text.find_last_of(blanks) + 1).find_last_not_of(blanks);
  if (word_end != std::string_view::npos) {
    return word_end + 1;
  }
  size_t length = text.size() - 1;
  while (length + 4 > text.size() &&
         (is_continuation_byte(text[length]) || text[length - 1] == '\r')) {
    --length;
  }
  return length;
}

}  // namespace

int64_t read_text_chunks(const std::string& path, const TextSink& sink) {
  const StoragePointer file = open_storage(path);
  const std::string start = file->text(0, text_chunk_bytes);
  const char* wide_encoding = utf16_encoding(start);
  const bool lone_returns_end_lines = start.find('\n') == std::string::npos;
  int64_t offset = wide_encoding != nullptr ? 2 : 0;
  if (start.starts_with(utf8_mark)) {
    offset = std::ssize(utf8_mark);
  }

  Utf8Repair repair;
  std::string pending;
  while (offset < file->size()) {
    const std::string bytes = file->text(offset, text_chunk_bytes);
    std::string_view unread = bytes;
    if (wide_encoding != nullptr) {
      pending += take_as_utf8(unread, wide_encoding);
      if (unread.size() == bytes.size()) {
        refuse("{} is not valid UTF-16 at byte {}; save it as UTF-8", path, offset + 1);
      }
    } else {
      pending += std::exchange(unread, {});
    }
    offset += std::ssize(bytes) - std::ssize(unread);
    if (pending.find('\0') != std::string::npos) {
      refuse(
          "{} contains NUL bytes, so it is not text; save it as UTF-8. A file of tokens is named "
          "*.bin, and gpt reads raw bytes with --tokens bytes",
          path);
    }
    if (offset == file->size() || std::ssize(pending) > text_chunk_bytes / 4) {
      const size_t length = offset == file->size() ? pending.size() : chunk_length(pending);
      sink(repair(with_line_feeds(pending.substr(0, length), lone_returns_end_lines)));
      pending.erase(0, length);
    }
  }
  return repair.legacy_lines();
}

int64_t read_each_line(const std::string& path, const TextSink& sink) {
  std::string line;
  int64_t number = 1;
  const int64_t legacy_lines = read_text_chunks(path, [&](std::string_view chunk) {
    for (size_t end = chunk.find('\n'); end != std::string_view::npos; end = chunk.find('\n')) {
      sink(line.append(chunk.substr(0, end)));
      line.clear();
      ++number;
      chunk.remove_prefix(end + 1);
    }
    line += chunk;
    if (std::ssize(line) > max_line_bytes) {
      refuse("{}, line {} is longer than {}", path, number, bytes_text(max_line_bytes));
    }
  });
  if (!line.empty()) {
    sink(line);
  }
  return legacy_lines;
}

}  // namespace data

InputLines read_input_lines(const std::string& data) {
  if (data == "synthetic") {
    refuse("there is no synthetic text to start from; give --prompt, or a text file as --data");
  }
  InputLines input;
  for (const data::Location& location : data::locate(data)) {
    int64_t number = 0;
    input.legacy_lines += data::read_each_line(location.path, [&](std::string_view line) {
      input.lines.push_back(
          {std::string(line), fmt::format("{}, line {}", location.path, ++number)});
    });
  }
  return input;
}

std::string legacy_lines_text(int64_t count) {
  return fmt::format("read {} of invalid UTF-8 as Windows-1252", counted(count, "line"));
}

std::string plain_sentence(std::string_view line) {
  std::string sentence(line);
  std::ranges::replace_if(
      sentence, [](unsigned char c) { return c < ' '; }, ' ');
  return std::string(without_blanks(sentence));
}

}  // namespace lockstep
