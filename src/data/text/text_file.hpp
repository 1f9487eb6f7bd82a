#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace lockstep::data {

using TextSink = std::function<void(std::string_view)>;

// Reads a text file, gzipped or not, as UTF-8 with LF line ends and no byte-order mark. Chunks have
// about 1 MiB, and end after a word if they hold one. Returns the number of legacy lines: lines
// that are not valid UTF-8, and so are read as Windows-1252.
int64_t read_text_chunks(const std::string& path, const TextSink& sink);

// The same text, a line at a time and without the line's end.
int64_t read_each_line(const std::string& path, const TextSink& sink);

}  // namespace lockstep::data
