#include "backend/cpu/packed_weights.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::cpu {

PackedWeights::Source PackedWeights::add(const Operand& weights, const std::string& format,
                                         int64_t floats, Pack pack, int parts) {
  if (weights.region == Region::arena) {
    const auto pack_now = [&weights, floats, parts, pack = std::move(pack)](const Context& ctx) {
      auto* copy = reinterpret_cast<float*>(ctx.scratch);
      ctx.share(parts, floats / parts, [&](Piece piece) {
        for (int64_t part = piece.first; part < piece.end; ++part) {
          pack(ctx.at(weights), copy, static_cast<int>(part));
        }
      });
      return copy;
    };
    return {pack_now, round_up(floats * byte_size(DType::f32), alignment_bytes)};
  }
  auto found = std::find_if(copies_.begin(), copies_.end(), [&](const Copy& other) {
    return other.weights.region == weights.region && other.weights.offset == weights.offset &&
           other.weights.shape == weights.shape && other.format == format;
  });
  if (found == copies_.end()) {
    copies_.push_back({weights, format, std::move(pack), parts, AlignedArray<float>(floats)});
    found = std::prev(copies_.end());
  }
  return {[copy = found->memory.data()](const Context& /*ctx*/) { return copy; }};
}

void PackedWeights::invalidate(Region region) {
  for (Copy& copy : copies_) {
    copy.stale = copy.stale || copy.weights.region == region;
  }
}

void PackedWeights::pack(const std::byte* parameters, const std::byte* buffers, Workers& workers) {
  std::vector<std::pair<const Copy*, int>> stale;
  for (Copy& copy : copies_) {
    for (int part = 0; copy.stale && part < copy.parts; ++part) {
      stale.emplace_back(&copy, part);
    }
    copy.stale = false;
  }
  // The largest first, so that the workers end together.
  std::ranges::stable_sort(stale, std::greater(), [](const auto& item) {
    return item.first->memory.size() / item.first->parts;
  });
  workers.for_each(std::ssize(stale), [&](int64_t index, int /*worker*/) {
    const auto [copy, part] = stale[index];
    const std::byte* region = copy->weights.region == Region::parameters ? parameters : buffers;
    copy->pack(reinterpret_cast<const float*>(region + copy->weights.offset), copy->memory.data(),
               part);
  });
}

int64_t PackedWeights::bytes() const {
  int64_t floats = 0;
  for (const Copy& copy : copies_) {
    floats += copy.memory.size();
  }
  return floats * byte_size(DType::f32);
}

}  // namespace lockstep::cpu
