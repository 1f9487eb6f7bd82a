#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <span>

#include "lockstep/comm/world.hpp"

namespace lockstep {

// Messages between background threads, one on each rank, while the main threads go on training.
// They match no message of the World's. A call waits until its message has left or arrived, and
// throws after the hang timeout.
class Courier {
 public:
  explicit Courier(World& world) : world_(world) {}

  void send(int to, std::span<const std::byte> bytes);
  // The message must have the length of `bytes`.
  void receive(int from, std::span<std::byte> bytes);
  // Until receive() would find a message. This alone has no timeout.
  void wait_for_message(int from) const;

  // For the main thread, when it has failed and another rank may be dead: from now on, a call that
  // waits for some seconds throws.
  void lose_patience() { is_impatient_ = true; }

 private:
  void wait_until(const std::function<bool()>& done, int peer, double timeout) const;

  World& world_;
  std::atomic<bool> is_impatient_ = false;
};

}  // namespace lockstep
