#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "lockstep/formats/input_file.hpp"

namespace lockstep {

// The results of the passes over whole files that opening data takes: listing, unpacking, parsing,
// tokenising and checking. While an instance exists, the process's readers leave their results in
// it, and skip each pass whose result it has. So one rank can do the work for all. A key holds the
// stamps of its files, so a node with its own copy finds none and does the work itself.
class SharedWork {
 public:
  SharedWork();
  ~SharedWork();
  SharedWork(const SharedWork&) = delete;
  SharedWork& operator=(const SharedWork&) = delete;

  // Adds a file, whose content `read_next` gives in order.
  void add_file(const std::string& key, int64_t bytes,
                const std::function<void(std::span<std::byte>)>& read_next);
  // Grows while any thread unpacks or tokenises.
  static int64_t progress();

  // Both by key.
  std::map<std::string, std::string> texts;
  std::map<std::string, std::shared_ptr<const Storage>> files;

  // What `read_next` is asked for, but for the last piece.
  static constexpr int64_t piece_bytes = 1 << 22;
};

}  // namespace lockstep
