#pragma once

#include <string>
#include <vector>

#include "data/array.hpp"
#include "lockstep/data/dataset.hpp"

namespace lockstep::data {

// One file's tokens, as little-endian integers.
struct TokenFile {
  std::string path;
  StoragePointer bytes;
  DType dtype = DType::u8;
  int64_t offset = 0;  // of the first token in `bytes`
  int64_t count = 0;
  int64_t stated_vocabulary = 0;  // 0 if the format names none
};

// Whether the name is that of a file of token numbers, and not of text.
bool is_token_file(const std::string& path);

// Opens llm.c's files, whose header states the width, and bare ones. A bare file has the width of
// --token-dtype; or else the one that its numbers show; or else that of the other files, or of the
// request's schema. Refuses it if none of these decides.
std::vector<TokenFile> open_token_files(const std::vector<std::string>& paths,
                                        const DataRequest& request);

}  // namespace lockstep::data
