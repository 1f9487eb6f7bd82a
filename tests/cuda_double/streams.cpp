// Streams, events and graphs. Work runs only when the host waits for it, only as much as that wait
// needs, and in an order chosen to differ from the order of issue wherever that is allowed.

#include <algorithm>
#include <chrono>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "cuda_double/double.hpp"

namespace cuda_double {

struct Node {
  const char* name;
  Work work;
};

// How many operations of each stream, by its number, have to be finished.
using Progress = std::map<int, int64_t>;

}  // namespace cuda_double

struct CUgraph_st {
  std::vector<cuda_double::Node> nodes;
};

struct CUgraphExec_st {
  std::vector<cuda_double::Node> nodes;
};

struct CUevent_st {
  using Clock = std::chrono::steady_clock;
  cuda_double::Progress recorded;
  std::shared_ptr<Clock::time_point> time;  // null without timing
};

struct CUstream_st {
  struct LoopOptions {
    cuda_double::Node node;
    cuda_double::Progress after;  // on other streams
    int64_t issued_at;
    bool in_graph;
    bool started = false;
  };

  int number;
  int gpu;
  cuda_double::Progress known;  // everything that the next operation comes after
  std::map<int64_t, LoopOptions> pending;
  int64_t finished = 0;
  std::unique_ptr<CUgraph_st> capture;
  bool destroyed = false;

  LoopOptions& next() { return pending.begin()->second; }
};

namespace cuda_double {
namespace {

std::vector<std::unique_ptr<CUstream_st>> streams;
std::set<CUstream_st*> busy_streams;
int captures = 0;
int64_t issue_clock = 0;
int64_t running_issued_at = 0;
cudaError_t sticky_error = cudaSuccess;

CUstream_st& checked(cudaStream_t stream) {
  require(stream != nullptr, "work on the default stream would serialise the others");
  require(!stream->destroyed, "a stream was used after cudaStreamDestroy");
  require(stream->gpu == current_gpu(), "a stream of another GPU was used");
  return *stream;
}

CUstream_st& outside_capture(cudaStream_t stream, std::string_view call) {
  require(!is_capturing(stream), "{} on a stream is illegal during its capture", call);
  return *stream;
}

void push(CUstream_st& stream, Node node, bool in_graph) {
  const int64_t place = stream.known[stream.number];
  stream.pending[place] = {std::move(node), stream.known, ++issue_clock, in_graph};
  stream.known[stream.number] = place + 1;
  busy_streams.insert(&stream);
}

bool reached(const Progress& goal) {
  return std::all_of(goal.begin(), goal.end(), [](const auto& entry) {
    return streams[entry.first]->finished >= entry.second;
  });
}

// Runs one operation that the goal needs; false if none can finish now.
bool advance(const Progress& goal) {
  std::vector<CUstream_st*> ready;
  for (const auto& [number, count] : goal) {
    CUstream_st* stream = streams[number].get();
    if (stream->finished < count && reached(stream->next().after)) {
      ready.push_back(stream);
    }
  }
  std::sort(ready.begin(), ready.end(), [](CUstream_st* left, CUstream_st* right) {
    return left->next().issued_at > right->next().issued_at;
  });
  if (seed() != 0 && !ready.empty()) {
    std::swap(ready.front(), ready[random_number() % ready.size()]);
  }
  for (CUstream_st* stream : ready) {
    running_issued_at = stream->next().issued_at;
    if (!std::exchange(stream->next().started, true)) {
      open_device_memory(true);
    }
    if (stream->next().node.work()) {
      open_device_memory(true);
      require_intact_guards(stream->next().node.name);
      stream->pending.erase(stream->finished++);
      if (stream->pending.empty()) {
        busy_streams.erase(stream);
      }
      return true;
    }
  }
  return false;
}

cudaError_t query(const Progress& goal) {
  if (sticky_error != cudaSuccess || reached(goal)) {
    return sticky_error;
  }
  while (sticky_error == cudaSuccess && advance(goal)) {
  }
  open_device_memory(false);
  counters().host_waits += reached(goal) ? 1 : 0;
  return cudaErrorNotReady;  // even if it has just finished: one question is not a wait
}

cudaError_t wait(const Progress& goal) {
  cudaError_t status = query(goal);
  while (status == cudaErrorNotReady) {
    std::this_thread::yield();
    status = query(goal);
  }
  return status;
}

}  // namespace

cudaError_t enqueue(cudaStream_t stream, const char* name, Work work) {
  if (is_planted("wrong", name)) {
    work = [] { return true; };
  } else if (is_planted("hang", name)) {
    work = [] {
      std::this_thread::sleep_for(std::chrono::hours(1));
      return false;
    };
  }
  if (is_capturing(stream)) {
    stream->capture->nodes.push_back({name, std::move(work)});
  } else {
    ++counters().launches;
    push(*stream, {name, std::move(work)}, false);
  }
  return sticky_error;
}

void finish_all_work() {
  Progress everything;
  for (const CUstream_st* stream : busy_streams) {
    everything[stream->number] = stream->known.at(stream->number);
  }
  wait(everything);
}

void break_gpu(cudaError_t error) {
  sticky_error = error;
}

bool is_capturing(cudaStream_t stream) {
  return checked(stream).capture != nullptr;
}

void require_no_capture(std::string_view call) {
  require(captures == 0, "{} is illegal during capture", call);
}

bool earlier_graph_is_unfinished() {
  for (const CUstream_st* stream : busy_streams) {
    for (const auto& [place, operation] : stream->pending) {
      if (operation.in_graph && operation.issued_at < running_issued_at) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace cuda_double

using namespace cuda_double;

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  *leastPriority = 0;
  *greatestPriority = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned int flags,
                                         int /*priority*/) {
  const auto held = lock();
  require(flags == cudaStreamNonBlocking, "a blocking stream waits for the default stream");
  streams.push_back(std::make_unique<CUstream_st>(
      CUstream_st{.number = static_cast<int>(streams.size()), .gpu = current_gpu()}));
  *pStream = streams.back().get();
  ++counters().allocations;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto held = lock();
  outside_capture(stream, "cudaStreamDestroy").destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto held = lock();
  return query(outside_capture(stream, "cudaStreamQuery").known);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto held = lock();
  return wait(outside_capture(stream, "cudaStreamSynchronize").known);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  const auto held = lock();
  current_gpu();
  *event = new CUevent_st;
  if ((flags & cudaEventDisableTiming) == 0) {
    (*event)->time = std::make_shared<CUevent_st::Clock::time_point>();
  }
  ++counters().allocations;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

// Graphs are chains here: a real runtime would let an event fork a capture.
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto held = lock();
  CUstream_st& queue = outside_capture(stream, "cudaEventRecord");
  if (event->time != nullptr) {
    const auto note_time = [time = event->time] {
      *time = CUevent_st::Clock::now();
      return true;
    };
    push(queue, {"an event", note_time}, false);
  }
  event->recorded = queue.known;
  return sticky_error;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  const auto held = lock();
  for (cudaEvent_t event : {start, end}) {
    require(event->time != nullptr && !event->recorded.empty() && reached(event->recorded),
            "cudaEventElapsedTime needs two timing events that have happened");
  }
  *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
  const auto held = lock();
  require(flags == cudaEventWaitDefault, "cudaStreamWaitEvent takes no flags outside capture");
  Progress& known = outside_capture(stream, "cudaStreamWaitEvent").known;
  for (const auto& [number, count] : event->recorded) {
    known[number] = std::max(known[number], count);
  }
  return sticky_error;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto held = lock();
  require_no_capture("cudaEventQuery");
  return query(event->recorded);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const auto held = lock();
  outside_capture(stream, "cudaStreamBeginCapture").capture = std::make_unique<CUgraph_st>();
  ++captures;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  const auto held = lock();
  require(is_capturing(stream), "cudaStreamEndCapture on a stream that is not capturing");
  *pGraph = stream->capture.release();
  --captures;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  const auto held = lock();
  require_no_capture("cudaGraphInstantiateWithFlags");
  *pGraphExec = new CUgraphExec_st{graph->nodes};
  ++counters().allocations;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  const auto held = lock();
  for (const Node& node : graphExec->nodes) {
    push(outside_capture(stream, "cudaGraphLaunch"), node, true);
  }
  ++counters().launches;
  ++counters().graph_launches;
  return sticky_error;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  delete graphExec;
  return cudaSuccess;
}
