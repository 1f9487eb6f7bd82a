#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace lockstep::data {

using TextSink = std::function<void(std::string_view)>;

// Reads a text file, gzipped or not, as UTF-8 with LF line ends and no byte-order mark. `encoding`
// is the value of --encoding. Chunks have about 1 MiB, and end after a word if they hold one.
void read_text_chunks(const std::string& path, const std::string& encoding, const TextSink& sink);

// The same text, a line at a time and without the line's end.
void read_each_line(const std::string& path, const std::string& encoding, const TextSink& sink);

}  // namespace lockstep::data
