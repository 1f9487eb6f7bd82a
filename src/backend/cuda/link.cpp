#include "backend/cuda/link.hpp"

#include <nccl.h>

namespace lockstep::cuda {
namespace {

// The communicator is non-blocking, so that no call can wait for ever on a dead rank. The price is
// that each call is finished by a thread of NCCL's, and has reached the stream only after settle().
class NcclLink : public Link {
 public:
  NcclLink(World& world, const Stream& stream) : world_(world), stream_(stream) {
    ncclUniqueId id = {};
    world.together([&] {
      comm_ = Owned<ncclComm_t>(LIBRARY_FUNCTION(ncclCommAbort));
      if (world.is_root()) {
        LIBRARY_CALL(ncclGetUniqueId, &id);
      }
    });
    world.broadcast(std::as_writable_bytes(std::span(&id, 1)));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    settle(LIBRARY_FUNCTION(ncclCommInitRankConfig)(comm_.receiver(), world.size(), id,
                                                    world.rank(), &config),
           "ncclCommInitRankConfig");
  }

  // What this rank still has to send goes out first. If that fails, the communicator is aborted.
  ~NcclLink() override {
    tidy_up([&] {
      settle(LIBRARY_FUNCTION(ncclCommFinalize)(comm_), "ncclCommFinalize");
      LIBRARY_CALL(ncclCommDestroy, comm_.disown());
    });
  }

  void reduce_scatter(uint64_t* words, int64_t piece) override {
    settle(LIBRARY_FUNCTION(ncclReduceScatter)(words, words + world_.rank() * piece, piece,
                                               ncclInt64, ncclSum, comm_, stream_),
           "ncclReduceScatter");
  }

  void all_gather(float* values, int64_t piece) override {
    settle(LIBRARY_FUNCTION(ncclAllGather)(values + world_.rank() * piece, values, piece,
                                           ncclFloat32, comm_, stream_),
           "ncclAllGather");
  }

  void sum(uint64_t* words, int64_t count) override {
    all_reduce(words, count, ncclInt64, ncclSum);
  }

  void max(uint32_t* words, int64_t count) override {
    all_reduce(words, count, ncclUint32, ncclMax);
  }

  void poll() override { check(state(), "a collective between the GPUs"); }

 private:
  void all_reduce(void* words, int64_t count, ncclDataType_t type, ncclRedOp_t op) {
    settle(LIBRARY_FUNCTION(ncclAllReduce)(words, words, count, type, op, comm_, stream_),
           "ncclAllReduce");
  }

  ncclResult_t state() const {
    ncclResult_t result = ncclSuccess;
    LIBRARY_CALL(ncclCommGetAsyncError, comm_, &result);
    return result;
  }

  void settle(ncclResult_t status, const char* call) {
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
  Owned<ncclComm_t> comm_;
};

// Through pinned memory and MPI. The host waits for the stream in every call.
class StagedLink : public Link {
 public:
  StagedLink(World& world, const Stream& stream, Wait wait)
      : world_(world), stream_(stream), wait_(std::move(wait)) {}

  void reduce_scatter(uint64_t* words, int64_t piece) override {
    const std::span<uint64_t> all = fetch(words, piece * world_.size(), {0, piece * world_.size()});
    world_.reduce_scatter(all);
    put_back(words + world_.rank() * piece, all.subspan(world_.rank() * piece, piece));
  }

  void all_gather(float* values, int64_t piece) override {
    const std::span<float> all =
        fetch(values, piece * world_.size(), {world_.rank() * piece, piece});
    world_.all_gather(all);
    put_back(values, all);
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
  // Room for `count` elements, with `wanted` filled in. The stream orders this after the last
  // put_back(), so one buffer is enough.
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

std::unique_ptr<Link> make_link(World& world, const CudaOptions& options, const Stream& stream,
                                Wait wait) {
  if (world.size() == 1 && !options.transport_when_alone) {
    return std::make_unique<Link>();
  }
  if (options.transport == Transport::mpi) {
    return std::make_unique<StagedLink>(world, stream, std::move(wait));
  }
  return std::make_unique<NcclLink>(world, stream);
}

}  // namespace lockstep::cuda
