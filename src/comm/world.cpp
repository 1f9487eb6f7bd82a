#include "lockstep/comm/world.hpp"

#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "comm/world_impl.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {

Range overlap(Range a, Range b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::max<int64_t>(std::min(a.end(), b.end()) - first, 0)};
}

Range even_range(int64_t total, int64_t parts, int64_t index) {
  const int64_t longer = total % parts;
  return {total / parts * index + std::min(index, longer),
          total / parts + (index < longer ? 1 : 0)};
}

std::string host_name() {
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  return name;
}

World::World() : impl_(std::make_unique<Impl>()) {}

World::~World() = default;

std::unique_ptr<World> World::join() {
  if (const auto fault = launcher_fault()) {
    refuse("{}", *fault);
  }
  auto world = std::make_unique<World>();
  if (!was_launched()) {
    return world;
  }
  Impl& impl = *world->impl_;
  // These calls cannot be polled, and wait without end for a rank that never starts.
  const Watchdog watchdog(
      default_hang_timeout,
      fmt::format("MPI did not start on {} within {}; check that every node runs and reaches the "
                  "others",
                  host_name(), duration_text(default_hang_timeout)));
  int provided = 0;
  CALL_MPI(MPI_Init_thread, nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  CALL_MPI(MPI_Comm_set_errhandler, MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  CALL_MPI(MPI_Comm_rank, MPI_COMM_WORLD, &impl.rank);
  CALL_MPI(MPI_Comm_size, MPI_COMM_WORLD, &impl.size);
  if (impl.size == 1 && launched_ranks() > 1) {
    MPI_Finalize();
    refuse(
        "the launcher started {} copies, but each is alone in its MPI world; use the mpirun of the "
        "Open MPI that lockstep was built with, or srun --mpi=pmix",
        launched_ranks());
  }
  CALL_MPI(MPI_Comm_dup, MPI_COMM_WORLD, &impl.ranks);
  CALL_MPI(MPI_Comm_dup, MPI_COMM_WORLD, &impl.roll_call);
  CALL_MPI(MPI_Comm_dup, MPI_COMM_WORLD, &impl.background);

  MPI_Comm node = MPI_COMM_NULL;
  CALL_MPI(MPI_Comm_split_type, impl.ranks, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  CALL_MPI(MPI_Comm_rank, node, &world->local_rank_);
  CALL_MPI(MPI_Comm_size, node, &world->local_size_);
  CALL_MPI(MPI_Comm_free, &node);
  impl.hosts = world->gather(host_name());
  impl.ring = Ring(impl.ranks, impl.rank, impl.size);
  impl.mpi_exchange = make_mpi_exchange(impl.ranks, impl.rank, impl.size);
  return world;
}

std::unique_ptr<World> World::alone() const {
  auto world = std::make_unique<World>();
  world->local_rank_ = local_rank_;
  world->local_size_ = local_size_;
  return world;
}

void World::leave() {
  if (impl_->ranks != MPI_COMM_NULL) {
    // MPI_Finalize would wait for a missing rank without end.
    MPI_Request request = MPI_REQUEST_NULL;
    CALL_MPI(MPI_Ibarrier, impl_->ranks, &request);
    impl_->wait(request, "the end of the job");
    MPI_Finalize();
  }
  impl_->watchdog.reset();
}

void World::abort(int exit_code) {
  if (size() > 1) {
    const std::lock_guard lock(mpi_mutex);
    MPI_Abort(MPI_COMM_WORLD, exit_code);
  }
  _exit(exit_code);
}

int World::rank() const {
  return impl_->rank;
}

int World::size() const {
  return impl_->size;
}

void World::Impl::all_reduce(void* items, size_t count, MPI_Datatype type, MPI_Op op,
                             std::string_view what) {
  if (size > 1) {
    MPI_Request request = MPI_REQUEST_NULL;
    CALL_MPI(MPI_Iallreduce, MPI_IN_PLACE, items, as_count(count), type, op, ranks, &request);
    wait(request, what);
  }
}

void World::sum(std::span<uint64_t> words) {
  impl_->all_reduce(words.data(), words.size(), MPI_UINT64_T, MPI_SUM, "a sum over the ranks");
}

void World::max(std::span<uint32_t> words) {
  impl_->all_reduce(words.data(), words.size(), MPI_UINT32_T, MPI_MAX, "the ranks to agree");
}

void World::reduce_scatter(std::span<uint64_t> words) {
  start_reduce_scatter(words);
  wait_until([&] { return advance_collective(); }, "the sum of the gradients");
}

void World::all_gather(std::span<float> values) {
  start_all_gather(values);
  wait_until([&] { return advance_collective(); }, "the averaged gradient");
}

void World::reduce(std::span<uint64_t> words, int owner) {
  start_reduce(words, owner);
  wait_until([&] { return advance_collective(); }, "the sum of the gradients");
}

void World::start_reduce(std::span<uint64_t> words, int owner) {
  impl_->exchange->start_reduce(words, owner);
}

void World::start_reduce_scatter(std::span<uint64_t> words) {
  impl_->exchange->start_reduce_scatter(words);
}

void World::start_all_gather(std::span<float> values) {
  impl_->exchange->start_all_gather(values);
}

bool World::advance_collective() {
  return impl_->exchange->advance();
}

int64_t World::ring_bytes_sent() const {
  return impl_->ring.bytes_sent();
}

void World::Impl::broadcast(std::span<std::byte> bytes, int sender) {
  constexpr size_t max_bytes = size_t{1} << 30;
  for (size_t done = 0; size > 1 && done < bytes.size(); done += max_bytes) {
    MPI_Request request = MPI_REQUEST_NULL;
    CALL_MPI(MPI_Ibcast, bytes.data() + done, as_count(std::min(max_bytes, bytes.size() - done)),
             MPI_BYTE, sender, ranks, &request);
    wait(request, fmt::format("word from rank {}", sender));
  }
}

void World::broadcast(std::span<std::byte> bytes, int sender) {
  impl_->broadcast(bytes, sender);
}

void World::broadcast(std::string& text) {
  size_t length = text.size();
  broadcast(std::as_writable_bytes(std::span(&length, 1)));
  text.resize(length);
  broadcast(std::as_writable_bytes(std::span(text)));
}

std::vector<std::string> World::gather(const std::string& text) {
  if (size() == 1) {
    return {text};
  }
  std::vector<uint64_t> lengths(size());
  lengths[rank()] = text.size();
  sum(lengths);
  const size_t total = std::accumulate(lengths.begin(), lengths.end(), size_t{0});
  std::vector<std::string> texts(size());
  // Large texts go one by one, which needs no second copy and has no limit of 2^31 bytes.
  if (total > size_t{1} << 24) {
    texts[rank()] = text;
    for (int sender = 0; sender < size(); ++sender) {
      texts[sender].resize(lengths[sender]);
      impl_->broadcast(std::as_writable_bytes(std::span(texts[sender])), sender);
    }
    return texts;
  }
  const std::vector<int> counts(lengths.begin(), lengths.end());
  std::string all(total, '\0');
  std::vector<int> starts(size());
  std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);

  MPI_Request request = MPI_REQUEST_NULL;
  CALL_MPI(MPI_Iallgatherv, text.data(), counts[rank()], MPI_BYTE, all.data(), counts.data(),
           starts.data(), MPI_BYTE, impl_->ranks, &request);
  impl_->wait(request, "word from every rank");
  for (int other = 0; other < size(); ++other) {
    texts[other] = all.substr(starts[other], counts[other]);
  }
  return texts;
}

void World::together(const std::function<void()>& action) {
  std::string report;  // the exit code in one byte, then the message
  try {
    action();
  } catch (const Error& error) {
    report = static_cast<char>(error.code()) + std::string(error.what());
  }
  const std::vector<std::string> reports = gather(report);
  const auto failed = [](const std::string& text) { return !text.empty(); };
  const auto first = std::find_if(reports.begin(), reports.end(), failed);
  if (first == reports.end()) {
    return;
  }
  // Where other ranks succeeded, it may be this rank's node that is at fault.
  const auto culprit = first - reports.begin();
  const std::string place =
      culprit == 0 ? "" : fmt::format("rank {} on {}: ", culprit, impl_->hosts[culprit]);
  throw SharedError(static_cast<ExitCode>(first->front()), place + first->substr(1));
}

void World::on_root(const std::function<void()>& action) {
  together([&] {
    if (is_root()) {
      action();
    }
  });
}

void World::wait_until(const std::function<bool()>& done, std::string_view what) {
  impl_->wait(done, what);
}

void World::wait_for_disk(const std::function<bool()>& done,
                          const std::function<int64_t()>& progress, std::string_view what) {
  impl_->wait(done, what, progress);
}

void World::set_hang_timeout(double seconds) {
  impl_->timeout = seconds;
  impl_->watchdog.reset();
}

void World::heartbeat() {
  // The margin lets a roll call, which can name the culprit, come first.
  constexpr double margin_seconds = 5;
  if (!impl_->watchdog && impl_->timeout > 0) {
    const double limit = 2 * impl_->timeout + margin_seconds;
    impl_->watchdog.emplace(
        limit, fmt::format("rank {} on {} made no progress for {}. Run the same command again to "
                           "resume; if it was only slow, raise --hang-timeout",
                           rank(), host_name(), duration_text(limit)));
  }
  if (impl_->watchdog) {
    impl_->watchdog->beat();
  }
}

}  // namespace lockstep
