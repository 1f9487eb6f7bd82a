#include "backend/cuda/communicator.hpp"

#include <nccl.h>

#include <chrono>
#include <future>
#include <thread>

#include "backend/cuda/versions.hpp"

namespace lockstep::cuda {
namespace {

#define NCCL_CALL(name, ...) wait_until_enqueued(LIBRARY_FUNCTION(name)(__VA_ARGS__), #name)

// Ends this rank's unfinished collectives, as NCCL requires after an error. The call may itself
// wait for a rank that is stuck, so it gets a thread, which is left behind after a few seconds.
// Either way the error that led here is reported.
struct AbortNccl {
  void operator()(ncclComm_t comm) const {
    constexpr std::chrono::seconds patience(3);
    std::packaged_task<ncclResult_t(ncclComm_t)> task(LIBRARY_FUNCTION(ncclCommAbort));
    const std::future<ncclResult_t> aborted = task.get_future();
    std::thread thread(std::move(task), comm);
    if (aborted.wait_for(patience) == std::future_status::ready) {
      thread.join();
    } else {
      thread.detach();
    }
  }
};

// The communicator is non-blocking: an NCCL thread finishes each call, which is on the stream only
// after wait_until_enqueued(). So a rank that waits for a dead one obeys the hang timeout and can
// name it. That costs a thread for each collective, while the host is ahead of the GPU anyway.
// With NCCL_COMM_BLOCKING=1 the same code serves, but a call can outlast the hang timeout.
class NcclCommunicator : public Communicator {
 public:
  NcclCommunicator(World& world, const Stream& stream) : world_(world), stream_(stream) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = is_set_to_one("NCCL_COMM_BLOCKING") ? 1 : 0;
    ncclUniqueId id = {};
    world.together([&] {
      refuse_old_nccl(config.blocking == 1);
      if (world.is_root()) {
        LIBRARY_CALL(ncclGetUniqueId, &id);
      }
    });
    world.broadcast(std::as_writable_bytes(std::span(&id, 1)));
    ncclComm_t comm = nullptr;
    const ncclResult_t status =
        LIBRARY_FUNCTION(ncclCommInitRankConfig)(&comm, world.size(), id, world.rank(), &config);
    comm_.reset(comm);
    wait_until_enqueued(status, "ncclCommInitRankConfig");
  }

  // Finalising flushes this rank's pending sends. If that fails or is skipped, comm_ aborts.
  ~NcclCommunicator() override {
    run_in_destructor([&] {
      NCCL_CALL(ncclCommFinalize, comm_.get());
      LIBRARY_CALL(ncclCommDestroy, comm_.release());
    });
  }

  void reduce_scatter(uint64_t* words, int64_t shard) override {
    NCCL_CALL(ncclReduceScatter, words, words + world_.rank() * shard, shard, ncclInt64, ncclSum,
              comm_.get(), stream_);
  }

  void all_gather(float* values, int64_t shard) override {
    NCCL_CALL(ncclAllGather, values + world_.rank() * shard, values, shard, ncclFloat32,
              comm_.get(), stream_);
  }

  void reduce(uint64_t* words, int64_t count, int owner) override {
    NCCL_CALL(ncclReduce, words, words, count, ncclInt64, ncclSum, owner, comm_.get(), stream_);
  }

  void broadcast(float* values, int64_t count, int owner) override {
    NCCL_CALL(ncclBroadcast, values, values, count, ncclFloat32, owner, comm_.get(), stream_);
  }

  void sum(uint64_t* words, int64_t count) override {
    NCCL_CALL(ncclAllReduce, words, words, count, ncclInt64, ncclSum, comm_.get(), stream_);
  }

  void max(uint32_t* words, int64_t count) override {
    NCCL_CALL(ncclAllReduce, words, words, count, ncclUint32, ncclMax, comm_.get(), stream_);
  }

  void poll() override { check(state(), "a collective between the GPUs"); }

 private:
  ncclResult_t state() const {
    ncclResult_t result = ncclSuccess;
    LIBRARY_CALL(ncclCommGetAsyncError, comm_.get(), &result);
    return result;
  }

  void wait_until_enqueued(ncclResult_t status, const char* call) {
    if (status == ncclSuccess || status == ncclInProgress) {
      const auto done = [&] {
        status = state();
        return status != ncclInProgress;
      };
      world_.wait_until(done, call);
    }
    check(status, call);
  }

  World& world_;
  const Stream& stream_;
  std::unique_ptr<ncclComm, AbortNccl> comm_;
};

// Through pinned memory and MPI. The host waits for the stream in every call.
class MpiCommunicator : public Communicator {
 public:
  MpiCommunicator(World& world, const Stream& stream, Wait wait)
      : world_(world), stream_(stream), wait_(std::move(wait)) {}

  void reduce_scatter(uint64_t* words, int64_t shard) override {
    const std::span<uint64_t> all = fetch(words, shard * world_.size(), {0, shard * world_.size()});
    world_.reduce_scatter(all);
    put_back(words + world_.rank() * shard, all.subspan(world_.rank() * shard, shard));
  }

  void all_gather(float* values, int64_t shard) override {
    const std::span<float> all =
        fetch(values, shard * world_.size(), {world_.rank() * shard, shard});
    world_.all_gather(all);
    put_back(values, all);
  }

  void reduce(uint64_t* words, int64_t count, int owner) override {
    const std::span<uint64_t> all = fetch(words, count, {0, count});
    world_.reduce(all, owner);
    put_back(words, all.first(owner == world_.rank() ? count : 0));
  }

  void broadcast(float* values, int64_t count, int owner) override {
    const bool sends = owner == world_.rank();
    const std::span<float> all = fetch(values, count, {0, sends ? count : 0});
    world_.broadcast(std::as_writable_bytes(all), owner);
    put_back(values, all.first(sends ? 0 : count));
  }

  void sum(uint64_t* words, int64_t count) override {
    const std::span<uint64_t> all = fetch(words, count, {0, count});
    world_.sum(all);
    put_back(words, all);
  }

  void max(uint32_t* words, int64_t count) override {
    const std::span<uint32_t> all = fetch(words, count, {0, count});
    world_.max(all);
    put_back(words, all);
  }

 private:
  // Returns a host buffer of `count` elements, with the range `wanted` downloaded. The stream
  // orders this after the last put_back(), so one buffer is enough.
  template <class T>
  std::span<T> fetch(const T* device, int64_t count, Range wanted) {
    const int64_t bytes = count * int64_t{sizeof(T)};
    if (staging_.bytes() < bytes) {
      wait_(stream_);
      staging_ = Memory::pinned(bytes);
    }
    stream_.download(staging_.as<T>() + wanted.first, device + wanted.first,
                     wanted.count * int64_t{sizeof(T)});
    wait_(stream_);
    return {staging_.as<T>(), static_cast<size_t>(count)};
  }

  template <class T>
  void put_back(T* device, std::span<T> values) {
    stream_.upload(device, values.data(), static_cast<int64_t>(values.size_bytes()));
  }

  World& world_;
  const Stream& stream_;
  Wait wait_;
  Memory staging_;
};

}  // namespace

std::unique_ptr<Communicator> make_communicator(World& world, const CudaOptions& options,
                                                const Stream& stream, Wait wait) {
  if (world.size() == 1 && !options.transport_when_alone) {
    return std::make_unique<Communicator>();
  }
  if (options.transport == Transport::mpi) {
    return std::make_unique<MpiCommunicator>(world, stream, std::move(wait));
  }
  return std::make_unique<NcclCommunicator>(world, stream);
}

}  // namespace lockstep::cuda
