#include "data/text/token_cache.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <mutex>

#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/data/once.hpp"
#include "lockstep/formats/atomic_file.hpp"

namespace lockstep::data {

struct TokenCache::Entry {
  std::string key;
  StoragePointer content;
  std::string saved_path;  // of a file that was read or written intact
};

namespace {

// Raise it when the same text gives other tokens, or when the content is laid out differently.
constexpr int64_t token_cache_version = 1;
constexpr int64_t hash_digits = 32;

std::mutex open_entries_mutex;
std::map<std::string, std::weak_ptr<TokenCache::Entry>> open_entries;

void for_each_block(const Storage& storage, int64_t bytes,
                    const std::function<void(std::span<const std::byte>)>& sink) {
  constexpr int64_t block_bytes = 1 << 20;
  std::vector<std::byte> block;
  for (int64_t at = 0; at < bytes; at += block_bytes) {
    block.resize(std::min(block_bytes, bytes - at));
    storage.read(at, block);
    sink(block);
  }
}

std::string cache_key(const DataRequest& request, const std::vector<std::string>& paths,
                      const Assets& tokenizer) {
  Hasher hasher;
  hasher.add_number(token_cache_version);
  hasher.add_number(static_cast<int64_t>(request.samples));
  hasher.add_text(request.recipe.reading.encoding);
  for (const auto& [name, bytes] : tokenizer) {
    hasher.add_text(bytes);
  }
  for (const std::string& path : paths) {
    const InputFile file(path);
    hasher.add_number(file.size());
    for_each_block(file, file.size(), [&](auto block) { hasher.add_bytes(block); });
  }
  return hasher.hex();
}

std::string cache_file(const std::string& folder, const std::string& key) {
  return folder + "/" + key + ".tokens";
}

// A cache file is the content, and then the hash of the key and the content. Null if the file is
// missing, unreadable or damaged.
StoragePointer read_cache_file(const std::string& path, const std::string& key) {
  try {
    const InputFile file(path);
    const int64_t bytes = std::max<int64_t>(file.size() - hash_digits, 0);
    auto content = std::make_shared<SpooledFile>(path);
    Hasher hasher;
    hasher.add_text(key);
    for_each_block(file, bytes, [&](auto block) {
      hasher.add_bytes(block);
      content->append(block);
    });
    return file.text(bytes, hash_digits) == hasher.hex() ? content : nullptr;
  } catch (const Error&) {
    return nullptr;
  }
}

void write_cache_file(const std::string& path, const std::string& key, const Storage& content) {
  AtomicFile file(path);
  Hasher hasher;
  hasher.add_text(key);
  for_each_block(content, content.size(), [&](auto block) {
    hasher.add_bytes(block);
    file.write(block);
  });
  file.write(hasher.hex());
  file.commit();
}

void remove_outdated_cache_files(const std::string& folder) {
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    const std::string name = file.path().filename();
    const std::string key = name.substr(0, name.find_first_not_of("0123456789abcdef"));
    const bool is_ours = std::ssize(key) == hash_digits && file.is_regular_file() &&
                         (name == key + ".tokens" || name == key + ".tokens.partial");
    if (is_ours && (name.ends_with(".partial") || open_entries[key].expired())) {
      std::filesystem::remove(file.path());
    }
  }
}

}  // namespace

TokenCache::TokenCache(const DataRequest& request, const std::vector<std::string>& paths,
                       const Assets& tokenizer, const Tokenize& tokenize)
    : folder_(request.cache_folder) {
  if (request.recipe.is_synthetic()) {
    const auto content = std::make_shared<SpooledFile>(request.recipe.path);
    tokenize(*content);
    entry_ = std::make_shared<Entry>(Entry{.content = content});
    folder_.clear();
    return;
  }
  const std::string key = text_once("key " + cache_key(request, {}, tokenizer), paths,
                                    [&] { return cache_key(request, paths, tokenizer); });
  const std::lock_guard lock(open_entries_mutex);
  entry_ = open_entries[key].lock();
  if (entry_) {
    return;
  }
  entry_ = std::make_shared<Entry>(Entry{key});
  entry_->content = file_once("tokens " + key, paths, [&]() -> StoragePointer {
    if (auto saved = folder_.empty() ? nullptr : read_cache_file(cache_file(folder_, key), key)) {
      entry_->saved_path = cache_file(folder_, key);
      return saved;
    }
    const auto content = std::make_shared<SpooledFile>(request.recipe.path);
    tokenize(*content);
    if (cache_key(request, paths, tokenizer) != key) {
      refuse("{} changed while it was read; run the command again", request.recipe.path);
    }
    return content;
  });
  open_entries[key] = entry_;
}

StoragePointer TokenCache::content() const {
  return entry_->content;
}

void TokenCache::write() const {
  if (!entry_ || folder_.empty()) {
    return;
  }
  const std::lock_guard lock(open_entries_mutex);
  const std::string path = cache_file(folder_, entry_->key);
  try {
    std::filesystem::create_directories(folder_);
    remove_outdated_cache_files(folder_);
    const bool is_saved = entry_->saved_path == path && std::filesystem::exists(path);
    // The checkpoints need the disk more.
    const bool has_room = std::filesystem::space(folder_).available / 2 >=
                          static_cast<uintmax_t>(entry_->content->size());
    if (!is_saved && has_room) {
      write_cache_file(path, entry_->key, *entry_->content);
      entry_->saved_path = path;
    }
  } catch (const std::runtime_error&) {
    entry_->saved_path.clear();
  }
}

}  // namespace lockstep::data
