#include "backend/cpu/kernel.hpp"

#include <algorithm>

#include "backend/cpu/workers.hpp"

namespace lockstep::cpu {

int64_t Context::pieces_for(int64_t cost) const {
  // Several for each thread, so that the others make up for a slow one.
  constexpr int64_t max_per_thread = 4;
  const int64_t threads = team.size;
  const int64_t pieces = std::min(cost / min_piece_cost, max_per_thread * threads);
  if (threads == 1 || pieces < 2) {
    return 1;
  }
  return pieces < threads ? pieces : pieces / threads * threads;
}

void Context::share(int64_t items, int64_t item_cost,
                    const std::function<void(Piece)>& body) const {
  const int64_t pieces = std::min(items, pieces_for(items * item_cost));
  if (pieces == 1) {
    return body({0, items, scratch_of(0)});
  }
  workers->share(team, pieces, [&](int64_t piece, int worker) {
    body({piece * items / pieces, (piece + 1) * items / pieces, scratch_of(worker - team.leader)});
  });
}

}  // namespace lockstep::cpu
