#include "backend/cpu/partial_sums.hpp"

#include <algorithm>
#include <bit>

#include "backend/cpu/simd.hpp"

namespace lockstep::cpu {
namespace {

// A power of two, since teams mostly are. The limits keep the last pass short beside the blocks.
int64_t segments_for(int64_t blocks, int64_t floats) {
  constexpr int64_t min_blocks = 4;
  constexpr int64_t max_floats = 1 << 21;
  constexpr int64_t max_segments = 64;
  const int64_t most = std::min({blocks / min_blocks, max_floats / floats, max_segments});
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(most, 1)));
}

}  // namespace

PartialSums::PartialSums(ScratchPlan& plan, int64_t blocks, int64_t floats)
    : blocks_(blocks),
      floats_(floats),
      stride_(round_up(floats, max_lanes)),
      segments_(segments_for(blocks, floats)),
      memory_(plan.take(segments_ * stride_)) {}

float* PartialSums::sum(const Context& ctx, int64_t block_cost, int64_t max_slices,
                        const std::function<void(const Step&)>& add_block) const {
  float* total = memory_.in(ctx);
  const int64_t cost = blocks_ * block_cost;
  const int64_t threads = std::min<int64_t>(ctx.team.size, ctx.pieces_for(cost));
  const int64_t slices = std::min(max_slices, ceil_div(threads, segments_));
  ctx.share(segments_ * slices, ceil_div(cost, segments_ * slices), [&](Piece piece) {
    for (int64_t item = piece.first; item < piece.end; ++item) {
      const int64_t segment = item / slices;
      const int64_t first = segment * blocks_ / segments_;
      for (int64_t block = first; block < (segment + 1) * blocks_ / segments_; ++block) {
        add_block({block, block > first, total + segment * stride_, piece.scratch, item % slices,
                   slices});
      }
    }
  });
  ctx.share(segments_ > 1 ? floats_ : 0, segments_, [&](Piece piece) {
    vectorised([piece, total, stride = stride_, segments = segments_] {
      for (int64_t segment = 1; segment < segments; ++segment) {
        LOCKSTEP_NO_OVERLAP
        for (int64_t i = piece.first; i < piece.end; ++i) {
          total[i] += total[segment * stride + i];
        }
      }
    });
  });
  return total;
}

}  // namespace lockstep::cpu
