#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "lockstep/core/grain.hpp"

namespace lockstep {

// Prefetches grains on background threads, and returns them in order.
class Loader {
 public:
  // Returns the next span to read, or nullopt at the end. One thread calls it at a time.
  using Spans = std::function<std::optional<GrainSpan>()>;
  // Several threads call it at once.
  using Reader = std::function<Grain(const GrainSpan&)>;

  // At most `depth` grains are held or being read.
  Loader(Reader read, Spans spans, int threads, int depth);
  ~Loader();
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;

  // Waits for the next grain, or throws what reading it threw.
  Grain next();

 private:
  struct Queue;
  std::unique_ptr<Queue> queue_;
};

}  // namespace lockstep
