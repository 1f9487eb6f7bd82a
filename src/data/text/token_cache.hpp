#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "data/spooled_file.hpp"
#include "lockstep/data/dataset.hpp"

namespace lockstep::data {

// The tokens of a corpus, computed once for a run. They are found by a key: the hash of the files'
// bytes, the tokenizer and the encoding. Datasets that are open in one process share them, and
// later jobs read them from KEY.tokens in DataRequest::cache_folder.
class TokenCache {
 public:
  using Tokenize = std::function<void(SpooledFile&)>;

  TokenCache() = default;
  // Calls `tokenize` unless the content is found. What it writes must follow from the key alone,
  // except for synthetic data, which is neither shared nor saved.
  TokenCache(const DataRequest& request, const std::vector<std::string>& paths,
             const Assets& tokenizer, const Tokenize& tokenize);

  // A copy, so the folder may be deleted at any time.
  StoragePointer content() const;

  // Saves the content, and removes the files of keys that no open dataset has. A failure only costs
  // the next job time, so none is reported.
  void write() const;

  struct Entry;

 private:
  std::string folder_;
  std::shared_ptr<Entry> entry_;
};

}  // namespace lockstep::data
