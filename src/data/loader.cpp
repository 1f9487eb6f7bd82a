#include "lockstep/data/loader.hpp"

#include <malloc.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "lockstep/core/error.hpp"

namespace lockstep {

struct Loader::Queue {
  struct Slot {
    bool is_ready = false;
    Grain grain;
    std::exception_ptr error;
  };

  Queue(Reader reader, Spans next_span, int max_slots)
      : read(std::move(reader)), spans(std::move(next_span)), depth(std::max(max_slots, 1)) {}

  ~Queue() {
    {
      const std::lock_guard lock(mutex);
      has_ended = true;
    }
    has_room.notify_all();
    for (std::thread& reader : readers) {
      reader.join();
    }
  }

  // A thread takes a span and its slot under one lock, so the slots are in the order of the spans.
  void read_grains() {
    std::unique_lock lock(mutex);
    while (true) {
      has_room.wait(lock, [&] { return has_ended || slots.size() < depth; });
      if (has_ended) {
        return;
      }
      Slot& slot = slots.emplace_back();
      try {
        const std::optional<GrainSpan> span = spans();
        if (!span) {
          fail("the loader was asked for a grain after its last one");
        }
        lock.unlock();
        slot.grain = read(*span);
      } catch (...) {
        slot.error = std::current_exception();
      }
      if (!lock.owns_lock()) {
        lock.lock();
      }
      has_ended = has_ended || slot.error;
      slot.is_ready = true;
      has_grain.notify_all();
    }
  }

  const Reader read;
  const Spans spans;
  const size_t depth;
  std::mutex mutex;
  std::condition_variable has_room;
  std::condition_variable has_grain;
  std::deque<Slot> slots;
  bool has_ended = false;
  std::vector<std::thread> readers;
};

Loader::Loader(Reader read, Spans spans, int threads, int depth)
    : queue_(std::make_unique<Queue>(std::move(read), std::move(spans), depth)) {
#ifdef __GLIBC__
  // By default glibc returns a freed grain of images to the kernel, and the next grain page-faults.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // the most it allows
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
#endif
  for (int i = 0; i < std::max(threads, 1); ++i) {
    queue_->readers.emplace_back(&Queue::read_grains, queue_.get());
  }
}

Loader::~Loader() = default;

Grain Loader::next() {
  std::deque<Queue::Slot>& slots = queue_->slots;
  std::unique_lock lock(queue_->mutex);
  queue_->has_grain.wait(lock, [&] { return !slots.empty() && slots.front().is_ready; });
  // The failed slot stays, so that every later call throws too.
  if (slots.front().error) {
    std::rethrow_exception(slots.front().error);
  }
  Grain grain = std::move(slots.front().grain);
  slots.pop_front();
  lock.unlock();
  queue_->has_room.notify_one();
  queue_->has_grain.notify_one();  // another caller may be waiting for the grain behind this one
  return grain;
}

}  // namespace lockstep
