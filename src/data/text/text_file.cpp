#include "data/text/text_file.hpp"

#include <algorithm>

#include "data/readers/readers.hpp"
#include "data/spooled_file.hpp"
#include "data/utf8_storage.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/tokenizer.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep {
namespace data {
namespace {

constexpr int64_t text_chunk_bytes = 1 << 20;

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

StoragePointer open_text(const std::string& path, const std::string& encoding) {
  const StoragePointer stored = open_storage(path, false);  // the others get its tokens
  try {
    return as_utf8(stored, path, encoding);
  } catch (const Error& error) {
    if (stored->text(0, text_chunk_bytes).find('\0') == std::string::npos) {
      throw;
    }
    refuse("{}. A file of tokens is named *.bin, and gpt reads raw bytes with --tokens bytes",
           error.what());
  }
}

}  // namespace

void read_text_chunks(const std::string& path, const std::string& encoding, const TextSink& sink) {
  const StoragePointer file = open_text(path, encoding);
  const std::string start = file->text(0, text_chunk_bytes);
  const bool lone_returns_end_lines = start.find('\n') == std::string::npos;
  int64_t offset = start.starts_with(utf8_mark) ? std::ssize(utf8_mark) : 0;
  std::string pending;
  while (offset < file->size()) {
    pending += file->text(offset, text_chunk_bytes);
    offset += text_chunk_bytes;
    const size_t length = offset >= file->size() ? pending.size() : chunk_length(pending);
    sink(with_line_feeds(pending.substr(0, length), lone_returns_end_lines));
    pending.erase(0, length);
  }
}

void read_each_line(const std::string& path, const std::string& encoding, const TextSink& sink) {
  std::string line;
  int64_t number = 1;
  read_text_chunks(path, encoding, [&](std::string_view chunk) {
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
}

}  // namespace data

std::vector<TextLine> read_input_lines(const std::string& data, const std::string& encoding) {
  if (names_synthetic_data(data)) {
    refuse("there is no synthetic text to start from; give --prompt, or a text file as --data");
  }
  std::vector<TextLine> lines;
  for (const data::Location& location : data::locate(data)) {
    int64_t number = 0;
    data::read_each_line(location.path, encoding, [&](std::string_view line) {
      lines.push_back({std::string(line), fmt::format("{}, line {}", location.path, ++number)});
    });
  }
  return lines;
}

std::string plain_sentence(std::string_view line) {
  std::string sentence(line);
  std::ranges::replace_if(
      sentence, [](unsigned char c) { return c < ' '; }, ' ');
  return std::string(without_blanks(sentence));
}

}  // namespace lockstep
