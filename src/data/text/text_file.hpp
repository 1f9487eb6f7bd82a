#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace lockstep::data {

using TextSink = std::function<void(std::string_view)>;

// Reads a text file, or its gzip, as UTF-8 with LF line ends and no byte-order mark. Pieces have
// about 1 MiB, and end after a word wherever they hold one. Returns the count of legacy lines:
// those that are not valid UTF-8, and so are read as Windows-1252.
int64_t read_text_pieces(const std::string& path, const TextSink& sink);

// The same text, a line at a time and without the line's end.
int64_t read_each_line(const std::string& path, const TextSink& sink);

}  // namespace lockstep::data
