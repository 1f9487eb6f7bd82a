// Runs a kernel's threads. A fiber runs one thread after another until one has to wait, so a kernel
// without barriers or shuffles needs one fiber. Threads and blocks go forwards and backwards by
// turns, and a warp runs as far ahead of the others as it may, so that races give wrong results.

#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <deque>
#include <vector>

#include "cuda_double/device_code.hpp"
#include "cuda_double/double.hpp"

namespace cuda_double {
namespace {

namespace context = boost::context;

constexpr int warp_threads = 32;
constexpr int max_threads = 1024;
constexpr size_t max_argument_bytes = 4096;
constexpr size_t stack_bytes = 128 << 10;

struct Fiber {
  context::fiber self;
  int thread = 0;
  uint3 index = {};
};

// Threads that wait for each other at one line of source.
struct Meeting {
  std::vector<Fiber*> waiting;
  int line = 0;
};

struct Warp {
  Meeting meeting;
  std::array<uint64_t, warp_threads> offered;
  std::array<uint64_t, warp_threads> published;
};

class Block {
 public:
  void run(const std::function<void()>& body, bool backwards) {
    body_ = &body;
    backwards_ = backwards;
    threads_ = static_cast<int>(blockDim.x * blockDim.y * blockDim.z);
    started_ = 0;
    finished_ = 0;
    while (finished_ < threads_) {
      require(!ready_.empty() || started_ < threads_,
              "threads wait at a barrier or shuffle that others of their block never reach");
      running_ = next_fiber();
      threadIdx = running_->index;
      running_->self = std::move(running_->self).resume();
    }
  }

  void barrier(int line) {
    arrive(barrier_, threads_, line);
    pause();
  }

  uint64_t shuffle(uint64_t value, int lane_xor, int line) {
    const int lane = running_->thread % warp_threads;
    Warp& warp = warps_[running_->thread / warp_threads];
    warp.offered[lane] = value;
    if (arrive(warp.meeting, warp_threads, line)) {
      warp.published = warp.offered;
    }
    pause();
    return warp.published[lane ^ lane_xor];
  }

 private:
  void pause() { scheduler_ = std::move(scheduler_).resume(); }

  // The last to arrive wakes them all, ahead of whoever else is ready.
  bool arrive(Meeting& meeting, size_t expected, int line) {
    require(meeting.waiting.empty() || meeting.line == line,
            "threads wait for each other at different lines, {} and {}", meeting.line, line);
    meeting.line = line;
    meeting.waiting.push_back(running_);
    if (meeting.waiting.size() < expected) {
      return false;
    }
    ready_.insert(ready_.begin(), meeting.waiting.begin(), meeting.waiting.end());
    meeting.waiting.clear();
    return true;
  }

  Fiber* next_fiber() {
    if (ready_.empty() && idle_.empty()) {
      add_fiber();
    }
    std::deque<Fiber*>& queue = ready_.empty() ? idle_ : ready_;
    Fiber* fiber = queue.front();
    queue.pop_front();
    return fiber;
  }

  void add_fiber() {
    Fiber* fiber = &fibers_.emplace_back();
    fiber->self =
        context::fiber(std::allocator_arg, context::protected_fixedsize_stack(stack_bytes),
                       [this, fiber](context::fiber&& scheduler) -> context::fiber {
                         scheduler_ = std::move(scheduler);
                         while (true) {
                           run_fresh_threads(*fiber);
                           idle_.push_front(fiber);
                           pause();
                         }
                       });
    idle_.push_front(fiber);
  }

  void run_fresh_threads(Fiber& fiber) {
    while (started_ < threads_ && ready_.empty()) {
      const unsigned thread = backwards_ ? threads_ - 1 - started_ : started_;
      ++started_;
      fiber.thread = static_cast<int>(thread);
      fiber.index = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                     thread / blockDim.x / blockDim.y};
      threadIdx = fiber.index;
      (*body_)();
      ++finished_;
    }
  }

  const std::function<void()>* body_ = nullptr;
  bool backwards_ = false;
  int threads_ = 0;
  int started_ = 0;
  int finished_ = 0;
  context::fiber scheduler_;
  std::deque<Fiber> fibers_;
  std::deque<Fiber*> idle_;
  std::deque<Fiber*> ready_;
  Fiber* running_ = nullptr;
  Meeting barrier_;
  std::array<Warp, max_threads / warp_threads> warps_;
};

// Never destroyed: its fibers have no end to unwind to.
Block& block = *new Block;

void run_grid(dim3 grid, dim3 threads, const std::function<void()>& body) {
  gridDim = grid;
  blockDim = threads;
  const int64_t turn = ++counters().kernels + seed();
  const int64_t blocks = only_counts() ? 0 : int64_t{grid.x} * grid.y * grid.z;
  for (int64_t count = 0; count < blocks; ++count) {
    const int64_t index = turn / 2 % 2 == 0 ? count : blocks - 1 - count;
    blockIdx = {static_cast<unsigned>(index % grid.x),
                static_cast<unsigned>(index / grid.x % grid.y),
                static_cast<unsigned>(index / grid.x / grid.y)};
    block.run(body, (turn + index) % 2 == 0);
  }
  if (breaks_now("kernel", counters().kernels)) {
    break_gpu(cudaErrorECCUncorrectable);
  }
}

bool within(dim3 size, dim3 most) {
  return size.x >= 1 && size.y >= 1 && size.z >= 1 && size.x <= most.x && size.y <= most.y &&
         size.z <= most.z;
}

}  // namespace

cudaError_t launch_threads(const cudaLaunchConfig_t& config,
                           std::initializer_list<ArgumentBytes> arguments,
                           const std::function<void()>& thread) {
  const auto held = lock();
  const dim3 grid = config.gridDim;
  const dim3 threads = config.blockDim;
  require(within(grid, {0x7fffffff, 65535, 65535}), "a grid of {}x{}x{} blocks cannot be launched",
          grid.x, grid.y, grid.z);
  require(within(threads, {max_threads, max_threads, 64}) &&
              threads.x * threads.y * threads.z <= max_threads,
          "a block of {}x{}x{} threads cannot be launched", threads.x, threads.y, threads.z);
  require(config.dynamicSmemBytes == 0 && config.numAttrs == 0,
          "dynamic shared memory and launch attributes are not modelled");
  size_t bytes = 0;
  int64_t array_bytes = 0;
  for (const ArgumentBytes argument : arguments) {
    require_no_host_pointer(argument.data(), argument.size());
    bytes += argument.size();
    array_bytes += array_bytes_in(argument.data(), argument.size());
  }
  require(bytes <= max_argument_bytes, "a kernel's arguments take {} bytes", bytes);
  return enqueue(config.stream, "a kernel", [=] {
    counters().bytes_on_device += array_bytes;
    run_grid(grid, threads, thread);
    return true;
  });
}

void wait_for_block(int line) {
  block.barrier(line);
}

uint64_t swap_with_lane(unsigned mask, uint64_t value, int lane_xor, int line) {
  require(mask == 0xffffffff, "only shuffles of a whole warp are modelled");
  return block.shuffle(value, lane_xor, line);
}

}  // namespace cuda_double
