// NCCL over MPI. A call on a non-blocking communicator returns ncclInProgress and reaches its
// stream only once it has been polled to success. When a collective runs, the ranks first compare
// their calls, then exchange all inputs, and each sums them in an order that changes every time.

#include <mpi.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "cuda_double/double.hpp"
#include "lockstep/comm/mpi_mutex.hpp"

struct ncclComm {
  MPI_Comm mpi = MPI_COMM_NULL;
  int rank = 0;
  int size = 1;
  cudaEvent_t previous = nullptr;  // a communicator's collectives run in the order of issue
  bool blocking = false;
  int polls_left = 0;
  std::vector<std::function<void()>> when_polled;
  ncclResult_t error = ncclSuccess;
  bool aborted = false;
};

using namespace cuda_double;

namespace {

constexpr int polls_needed = 2;

enum class Kind { all_reduce, reduce_scatter, all_gather, reduce, broadcast };

struct Call {
  Kind kind;
  ncclDataType_t type;
  ncclRedOp_t op;
  int count;  // as passed
  int root = 0;

  bool operator==(const Call&) const = default;
  std::string text() const {
    constexpr std::array names = {"ncclAllReduce", "ncclReduceScatter", "ncclAllGather",
                                  "ncclReduce", "ncclBroadcast"};
    return fmt::format("{} of {} elements of type {} with operation {} and root {}",
                       names[static_cast<int>(kind)], count, static_cast<int>(type),
                       static_cast<int>(op), root);
  }
};

int64_t element_bytes(ncclDataType_t type) {
  require(type == ncclInt64 || type == ncclUint32 || type == ncclFloat32,
          "NCCL type {} is not modelled", static_cast<int>(type));
  return type == ncclInt64 ? 8 : 4;
}

class Collective {
 public:
  Collective(ncclComm& comm, Call call, const void* send, void* receive)
      : comm_(comm),
        call_(call),
        send_(static_cast<const char*>(send)),
        receive_(static_cast<char*>(receive)),
        piece_(call.count * element_bytes(call.type)),
        sent_(piece_ * (call.kind == Kind::reduce_scatter ? comm.size : 1)),
        received_(piece_ * (call.kind == Kind::all_gather ? comm.size : 1)) {
    require_device_memory(send, sent_, "what NCCL sends");
    require_device_memory(receive, received_, "what NCCL receives");
    const int64_t own = comm.rank * piece_;
    const bool in_place =
        send_ + (sent_ > piece_ ? own : 0) == receive_ + (received_ > piece_ ? own : 0);
    require(in_place || send_ + sent_ <= receive_ || receive_ + received_ <= send_,
            "the buffers of {} overlap, but not at this rank's offset", call.text());
  }

  // True once the result is written. After an error it hangs until the abort, as a real one does.
  bool progress() {
    if (comm_.aborted) {
      return true;
    }
    if (calls_.empty()) {
      start();
    }
    int done = 0;
    if (request_ != MPI_REQUEST_NULL) {
      const std::lock_guard mpi_lock(lockstep::mpi_mutex);
      MPI_Test(&request_, &done, MPI_STATUS_IGNORE);
    }
    if (request_ != MPI_REQUEST_NULL || comm_.error != ncclSuccess) {
      return false;
    }
    open_device_memory(true);
    if (inputs_.empty()) {
      exchange_inputs();
      return false;
    }
    write_result();
    return true;
  }

 private:
  void start() {
    counters().overlapped_collectives += earlier_graph_is_unfinished() ? 1 : 0;
    calls_.resize(comm_.size, call_);
    if (breaks_now("nccl", ++counters().collectives)) {
      comm_.error = ncclRemoteError;
      collective_hangs() = true;
      return;
    }
    gather(calls_.data(), sizeof(Call));
  }

  // A rank that is alone may not have started MPI.
  void gather(void* all, int64_t bytes_each) {
    if (comm_.size > 1) {
      const std::lock_guard mpi_lock(lockstep::mpi_mutex);
      MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, all, static_cast<int>(bytes_each), MPI_BYTE,
                     comm_.mpi, &request_);
    }
  }

  void exchange_inputs() {
    for (int rank = 0; rank < comm_.size; ++rank) {
      require(calls_[rank] == call_, "mismatched collectives: rank {} called {}, rank {} called {}",
              comm_.rank, call_.text(), rank, calls_[rank].text());
    }
    inputs_.resize(sent_ * comm_.size);
    std::memcpy(&inputs_[sent_ * comm_.rank], send_, sent_);
    gather(inputs_.data(), sent_);
  }

  void write_result() {
    if (call_.kind == Kind::all_gather) {
      std::memcpy(receive_, inputs_.data(), received_);
    } else if (call_.kind == Kind::broadcast) {
      std::memcpy(receive_, &inputs_[call_.root * sent_], received_);
    } else if (call_.kind == Kind::reduce && call_.root != comm_.rank) {
      return;
    } else if (call_.type == ncclInt64) {
      call_.op == ncclSum ? reduce<uint64_t>() : reduce<int64_t>();  // sums wrap around
    } else {
      call_.type == ncclUint32 ? reduce<uint32_t>() : reduce<float>();
    }
  }

  template <class T>
  void reduce() {
    std::vector<int> order(comm_.size);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::mt19937_64(random_number()));
    const int64_t own = call_.kind == Kind::reduce_scatter ? comm_.rank * piece_ : 0;
    T* result = reinterpret_cast<T*>(receive_);
    std::memcpy(result, &inputs_[order[0] * sent_ + own], piece_);
    for (int turn = 1; turn < comm_.size; ++turn) {
      const T* input = reinterpret_cast<const T*>(&inputs_[order[turn] * sent_ + own]);
      for (int i = 0; i < call_.count; ++i) {
        result[i] = call_.op == ncclSum ? result[i] + input[i] : std::max(result[i], input[i]);
      }
    }
  }

  ncclComm& comm_;
  Call call_;
  const char* send_;
  char* receive_;
  int64_t piece_;  // these three in bytes
  int64_t sent_;
  int64_t received_;
  std::vector<Call> calls_;
  std::vector<char> inputs_;
  MPI_Request request_ = MPI_REQUEST_NULL;
};

void meet_other_ranks(ncclComm& made, int nranks, ncclUniqueId commId, int rank) {
  MPI_Comm_dup(MPI_COMM_WORLD, &made.mpi);
  MPI_Comm_rank(made.mpi, &made.rank);
  MPI_Comm_size(made.mpi, &made.size);
  require(made.rank == rank && made.size == nranks, "NCCL's ranks are not those of MPI");
  ncclUniqueId first = commId;
  MPI_Bcast(&first, sizeof first, MPI_BYTE, 0, made.mpi);
  require(std::memcmp(&first, &commId, sizeof first) == 0, "the ranks have different NCCL ids");
  // Two ranks count as sharing a GPU only if they also claim the same host.
  const uint64_t own = std::hash<std::string>()(
      fmt::format("{} {}", setting("NCCL_HOSTID", ""), current_gpu_identity()));
  std::vector<uint64_t> gpus(made.size);
  MPI_Allgather(&own, 1, MPI_UINT64_T, gpus.data(), 1, MPI_UINT64_T, made.mpi);
  std::sort(gpus.begin(), gpus.end());
  if (std::adjacent_find(gpus.begin(), gpus.end()) != gpus.end()) {
    made.error = ncclInvalidUsage;
  }
}

void start_pending(ncclComm& comm) {
  for (const auto& start : std::exchange(comm.when_polled, {})) {
    start();
  }
}

ncclResult_t begin_call(ncclComm& comm) {
  if (comm.blocking) {
    start_pending(comm);
    return comm.error;
  }
  comm.polls_left = polls_needed;
  return ncclInProgress;
}

void require_idle(const ncclComm& comm) {
  require(!comm.aborted, "a communicator was used after ncclCommAbort");
  require(comm.polls_left == 0, "a communicator was used while its last call was in progress");
}

ncclResult_t issue(ncclComm* comm, Call call, const void* send, void* receive,
                   cudaStream_t stream) {
  const auto held = lock();
  require_idle(*comm);
  require(call.count > 0 && (call.op == ncclSum || call.op == ncclMax), "{} is not modelled",
          call.text());
  require(call.root >= 0 && call.root < comm->size, "{} names no rank", call.text());
  require(!is_capturing(stream), "collectives inside graphs are not modelled");
  const auto collective = std::make_shared<Collective>(*comm, call, send, receive);
  comm->when_polled.emplace_back([=] {
    cudaStreamWaitEvent(stream, comm->previous, cudaEventWaitDefault);
    enqueue(stream, "NCCL", [collective] { return collective->progress(); });
    cudaEventRecord(comm->previous, stream);
  });
  return begin_call(*comm);
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

ncclResult_t ncclGetVersion(int* version) {
  *version =
      std::stoi(setting("CUDA_DOUBLE_NCCL_VERSION", std::to_string(NCCL_VERSION_CODE).c_str()));
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  std::random_device entropy;
  std::generate_n(uniqueId->internal, NCCL_UNIQUE_ID_BYTES, [&] { return entropy(); });
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  const auto held = lock();
  require(config->magic == 0xcafebeef, "the NCCL configuration was not initialised");
  ncclComm& made = *(*comm = new ncclComm);
  const std::string forced = setting("NCCL_COMM_BLOCKING", "");
  require(config->blocking == 0 || forced == "1",
          "a blocking communicator, which ignores the hang timeout, was not asked for");
  made.blocking = forced == "1";
  if (nranks > 1) {
    meet_other_ranks(made, nranks, commId, rank);
  }
  cudaEventCreateWithFlags(&made.previous, cudaEventDisableTiming);
  return begin_call(made);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const auto held = lock();
  if (comm->polls_left > 0 && --comm->polls_left == 0) {
    start_pending(*comm);
  }
  *asyncError = comm->polls_left > 0 ? ncclInProgress : comm->error;
  return ncclSuccess;
}

// Unfinished collectives refer to the communicator, so it stays in memory. While one hangs, this
// never returns: the real call can wait for the node's other ranks.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  auto held = lock();
  require(!std::exchange(comm->aborted, true), "a communicator was aborted twice");
  if (comm->error != ncclSuccess) {
    fmt::print(stderr, "NCCL: rank {} aborts its failed communicator\n", comm->rank);
  }
  if (collective_hangs()) {
    held.unlock();
    while (true) {
      pause();
    }
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const auto held = lock();
  require_idle(*comm);
  return begin_call(*comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const auto held = lock();
  require_idle(*comm);
  require(cudaEventQuery(comm->previous) == cudaSuccess, "a busy communicator was destroyed");
  cudaEventDestroy(comm->previous);
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return issue(comm, {Kind::all_reduce, datatype, op, static_cast<int>(count)}, sendbuff, recvbuff,
               stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return issue(comm, {Kind::reduce_scatter, datatype, op, static_cast<int>(recvcount)}, sendbuff,
               recvbuff, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, {Kind::all_gather, datatype, ncclSum, static_cast<int>(sendcount)}, sendbuff,
               recvbuff, stream);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, {Kind::reduce, datatype, op, static_cast<int>(count), root}, sendbuff,
               recvbuff, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return issue(comm, {Kind::broadcast, datatype, ncclSum, static_cast<int>(count), root}, sendbuff,
               recvbuff, stream);
}
