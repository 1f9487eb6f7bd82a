// Times World::reduce_scatter against MPI's own reduce-scatter, in turns:
//   make build/ring-bench && mpirun -np 2 build/ring-bench

#include <mpi.h>

#include <algorithm>
#include <vector>

#include "lockstep/comm/world.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/stopwatch.hpp"

namespace {

using Sum = std::function<void()>;

// The median of each, in milliseconds.
std::vector<double> time_in_turns(const std::vector<Sum>& sums) {
  constexpr int rounds = 15;
  std::vector<std::vector<double>> samples(sums.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < sums.size(); ++i) {
      MPI_Barrier(MPI_COMM_WORLD);
      const lockstep::Stopwatch stopwatch;
      sums[i]();
      MPI_Barrier(MPI_COMM_WORLD);
      samples[i].push_back(1e3 * stopwatch.seconds());
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& times : samples) {
    std::ranges::sort(times);
    medians.push_back(times[rounds / 2]);
  }
  return medians;
}

void compare_sums(lockstep::World& world, int wanted_words) {
  const int piece = wanted_words / world.size();
  std::vector<uint64_t> words(static_cast<size_t>(piece) * world.size(), 1);
  std::vector<uint64_t> own(piece);
  const Sum ring = [&] { world.reduce_scatter(words); };
  const Sum blocking = [&] {
    MPI_Reduce_scatter_block(words.data(), own.data(), piece, MPI_UINT64_T, MPI_SUM,
                             MPI_COMM_WORLD);
  };
  const Sum polled = [&] {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ireduce_scatter_block(words.data(), own.data(), piece, MPI_UINT64_T, MPI_SUM,
                              MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  };
  const std::vector<double> times = time_in_turns({ring, blocking, polled});
  if (world.is_root()) {
    fmt::print(
        "{:>9} words: ring {:.3f} ms, MPI_Reduce_scatter_block {:.3f} ms, "
        "MPI_Ireduce_scatter_block {:.3f} ms\n",
        words.size(), times[0], times[1], times[2]);
  }
}

}  // namespace

int main() {
  const auto world = lockstep::World::join();
  if (world->size() == 1) {
    fmt::print(stderr, "start this with mpirun, on two ranks or more\n");
    world->leave();
    return 2;
  }
  for (const int words : {1 << 16, 1 << 20, 1 << 23}) {
    compare_sums(*world, words);
  }
  world->leave();
}
