#include "train/state_supply.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"

namespace lockstep {

StateSupply::StateSupply(const RankContext& context, bool has_snapshot)
    : world_(context.world),
      device_(context.device),
      courier_(context.world),
      has_snapshot_(has_snapshot) {
  const StateLayout& layout = device_.layout();
  for (const StateArray array : state_arrays) {
    for (const auto [range, owner] : layout.parts(array, {0, layout.floats(array)})) {
      if (has_snapshot && owner == world_.rank()) {
        snapshot_.push_back({array, range});
      }
    }
  }
}

void StateSupply::take_snapshot() {
  for (Copy& copy : snapshot_) {
    copy.values.resize(copy.range.count);
    device_.read(copy.array, copy.range.first, copy.values);
  }
}

void StateSupply::attend() {
  const std::lock_guard lock(mutex_);
  if (unattended_) {
    const auto [request, values] = *unattended_;
    device_.read(request.array, request.range.first,
                 {values, static_cast<size_t>(request.range.count)});
    unattended_.reset();
    attended_.notify_one();
  }
}

void StateSupply::abandon() {
  courier_.lose_patience();
  const std::lock_guard lock(mutex_);
  is_abandoned_ = true;
  attended_.notify_one();
}

void StateSupply::read_own(const Request& request, float* values) {
  if (!has_snapshot_) {
    std::unique_lock lock(mutex_);
    unattended_ = {request, values};
    attended_.wait(lock, [&] { return !unattended_ || is_abandoned_; });
    if (is_abandoned_) {
      fail("the job ended during a save");
    }
  }
  for (const Copy& copy : snapshot_) {
    if (const Range both = overlap(copy.range, request.range);
        copy.array == request.array && both.count > 0) {
      std::copy_n(copy.values.begin() + (both.first - copy.range.first), both.count,
                  values + (both.first - request.range.first));
    }
  }
}

void StateSupply::fetch(StateArray array, int64_t first, std::span<float> values) {
  for (const auto [range, owner] : device_.layout().parts(array, {first, std::ssize(values)})) {
    const Request request = {array, range};
    const std::span<float> part = values.subspan(range.first - first, range.count);
    if (owner == world_.rank()) {
      read_own(request, part.data());
    } else {
      courier_.send(owner, std::as_bytes(std::span(&request, 1)));
      courier_.receive(owner, std::as_writable_bytes(part));
    }
  }
}

void StateSupply::dismiss() {
  const Request last;
  for (int rank = 1; device_.layout().is_sharded() && rank < world_.size(); ++rank) {
    courier_.send(rank, std::as_bytes(std::span(&last, 1)));
  }
}

void StateSupply::serve() {
  std::vector<float> values;
  for (Request request;;) {
    courier_.wait_for_message(0);
    courier_.receive(0, std::as_writable_bytes(std::span(&request, 1)));
    if (request.range.count == 0) {
      return;
    }
    values.resize(request.range.count);
    read_own(request, values.data());
    courier_.send(0, std::as_bytes(std::span(values)));
  }
}

}  // namespace lockstep
