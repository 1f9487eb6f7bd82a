#include "lockstep/data/shared_work.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <mutex>

#include "data/spooled_file.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/data/once.hpp"

namespace lockstep {
namespace {

SharedWork* current_work = nullptr;
std::mutex work_mutex;

// Empty for work that is not shared. Stamping a folder of images would cost more than it saves.
std::string key_of_work(const std::string& what, const std::vector<std::string>& paths) {
  constexpr size_t max_files = 4096;
  if (current_work == nullptr || paths.empty() || paths.size() > max_files) {
    return "";
  }
  Hasher hasher;
  hasher.add_text(what);
  for (const std::string& path : paths) {
    struct stat file = {};
    if (stat(path.c_str(), &file) != 0) {
      return "";
    }
    hasher.add_text(path);
    for (const int64_t number :
         {static_cast<int64_t>(file.st_ino), file.st_size, file.st_mtim.tv_sec,
          file.st_mtim.tv_nsec, file.st_ctim.tv_sec, file.st_ctim.tv_nsec}) {
      hasher.add_number(number);
    }
  }
  return hasher.hex();
}

template <class Result>
Result found_or_done(std::map<std::string, Result> SharedWork::*results, const std::string& key,
                     const std::function<Result()>& work) {
  if (key.empty()) {
    return work();
  }
  std::unique_lock lock(work_mutex);
  if (!(current_work->*results).contains(key)) {
    lock.unlock();
    Result result = work();
    lock.lock();
    (current_work->*results)[key] = std::move(result);
  }
  return (current_work->*results)[key];
}

}  // namespace

SharedWork::SharedWork() {
  current_work = this;
}

SharedWork::~SharedWork() {
  current_work = nullptr;
}

void SharedWork::add_file(const std::string& key, int64_t bytes,
                          const std::function<void(std::span<std::byte>)>& read_next) {
  const auto spool = std::make_shared<data::SpooledFile>("the data that rank 0 has unpacked");
  std::vector<std::byte> piece;
  for (int64_t done = 0; done < bytes; done += piece_bytes) {
    piece.resize(std::min(piece_bytes, bytes - done));
    read_next(piece);
    spool->append(piece);
  }
  spool->finish();
  files[key] = spool;
}

int64_t SharedWork::progress() {
  return data::SpooledFile::pages_so_far();
}

bool data::is_work_shared() {
  return current_work != nullptr;
}

std::string data::text_once(const std::string& what, const std::vector<std::string>& paths,
                            const std::function<std::string()>& work) {
  return found_or_done(&SharedWork::texts, key_of_work(what, paths), work);
}

data::StoragePointer data::file_once(const std::string& what, const std::vector<std::string>& paths,
                                     const std::function<StoragePointer()>& work) {
  return found_or_done(&SharedWork::files, key_of_work(what, paths), work);
}

}  // namespace lockstep
