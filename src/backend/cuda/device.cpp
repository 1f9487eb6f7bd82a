// A step on one GPU. The main stream clears the sums, the workers' streams run the grains, and the
// main stream takes each bucket across the ranks as soon as every worker has added to it. Events
// keep that order; the host only puts work on streams, and waits once, at the end of finish().

#include <cstring>
#include <optional>

#include "backend/cuda/choice.hpp"
#include "backend/cuda/passes.hpp"
#include "backend/cuda/program.hpp"
#include "backend/cuda/reducer.hpp"
#include "backend/cuda/state.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace cuda {
namespace {

class CudaDevice : public Device {
 public:
  CudaDevice(World& world, const CudaOptions& options, TakenGpu gpu)
      : world_(world),
        tf32_(options.tf32),
        info_(std::move(gpu.info)),
        workers_(gpu.sharers, wait_),
        link_(make_link(world, options, main_, wait_)) {}

  // The last update may still use memory that is about to be freed.
  ~CudaDevice() override {
    tidy_up([&] { wait_(main_); });
  }

  const DeviceInfo& info() const override { return info_; }

  void load(const ModelSpec& spec, const ModelState& state) override {
    wait_(main_);
    workers_.reset();
    state_.reset();
    reducer_.reset();
    const int64_t bytes = ResidentState::device_bytes(state) + Reducer::device_bytes(spec);
    if (const int64_t room = usable_memory(); bytes > room) {
      refuse(
          "the model's weights, optimizer state and gradient need {} of GPU memory, but {} is "
          "left on {}; use a smaller model or a larger GPU",
          bytes_text(bytes), bytes_text(room), info_.description);
    }
    spec_ = spec;
    state_.emplace(spec, state, main_, wait_);
    reducer_.emplace(spec, world_, main_, *link_);
  }

  void store(ModelState& state) override { state_->store(state); }

  void replace(const ModelState& state) override {
    drain_workers();
    state_->replace(state);
  }

  void store_gradient(std::vector<float>& gradient) override {
    gradient.resize(reducer_->parameter_floats());
    wait_(main_);
    main_.download(gradient.data(), reducer_->gradient(),
                   std::ssize(gradient) * int64_t{sizeof(float)});
    wait_(main_);
  }

  std::unique_ptr<Program> compile(Graph graph) override {
    const SharedArrays shared = {&*state_, reducer_->accumulator(), reducer_->totals(),
                                 reducer_->largest()};
    auto program = std::make_unique<CudaProgram>(lower(std::move(graph), passes), spec_,
                                                 reducer_->buckets(), shared, workers_, tf32_);
    main_.record(begun_);  // in mid-step too, workers have to wait for new copies of weights
    return program;
  }

  void begin(const StepConstants& constants) override {
    constants_ = constants;
    reducer_->begin(constants);
    main_.record(begun_);
  }

  // Every grain marks its buckets, and a later mark replaces an earlier one. So the last pass needs
  // no treatment of its own: finish() follows whichever marks are the latest.
  void run(std::span<const GrainJob> jobs) override {
    const ProfiledRange range("run grains");
    if (staging_.full()) {
      drain_workers();
    }
    std::vector<StagedOutput> outputs;
    for (size_t i = 0; i < jobs.size(); ++i) {
      auto& program = static_cast<CudaProgram&>(*jobs[i].program);
      const Worker& worker = start(program, *jobs[i].grain, i % workers_.limit());
      program.replay(worker, constants_.stats);
      if (jobs[i].outputs != nullptr) {
        program.fetch_outputs(worker, staging_, *jobs[i].outputs, outputs);
      }
    }
    if (!outputs.empty()) {
      drain_workers();
      for (const auto& [tensor, staged] : outputs) {
        std::memcpy(tensor->bytes.data(), staged, tensor->bytes.size());
      }
    }
  }

  StepSums finish() override {
    const ProfiledRange range("sum across ranks");
    const std::vector<Range>& buckets = reducer_->buckets();
    const bool has_peers = world_.size() > 1;
    if (has_peers) {
      follow_workers(clock_, buckets.size() - 1);
      clock_.record(computed_);
    }
    for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
      follow_workers(main_, bucket);
      reducer_->reduce(buckets[bucket]);
    }
    reducer_->finish();
    if (has_peers) {
      main_.follow(computed_);
      main_.record(reduced_);
    }
    wait_(main_);
    staging_.reuse();
    StepSums sums = reducer_->results();
    sums.communication_seconds = has_peers ? seconds_between(computed_, reduced_) : 0;
    return sums;
  }

  void update(const Update& update) override {
    const ProfiledRange range("update");
    state_->update(update, reducer_->gradient(), reducer_->totals());
  }

  std::vector<double> time_instructions(Program& any_program, const Grain& grain) override {
    auto& program = static_cast<CudaProgram&>(any_program);
    main_.record(begun_);
    const Worker& worker = start(program, grain, 0);
    std::vector<Event> marks;
    const size_t count = program.schedule().instructions.size();
    for (size_t at = 0; at <= count; ++at) {
      marks.push_back(timing_event());
    }
    worker.stream.record(marks[0]);
    for (size_t at = 0; at < count; ++at) {
      program.enqueue(at, worker, constants_.stats);
      worker.stream.record(marks[at + 1]);
    }
    drain_workers();
    std::vector<double> seconds(count);
    for (size_t at = 0; at < count; ++at) {
      seconds[at] = seconds_between(marks[at], marks[at + 1]);
    }
    return seconds;
  }

  void trace(Program& any_program, const Grain& grain, const Tracer& tracer) override {
    auto& program = static_cast<CudaProgram&>(any_program);
    const Worker& worker = start(program, grain, 0);
    const OperandReader read = [&](const Operand& one) { return program.read(one, worker); };
    const std::vector<Instruction>& instructions = program.schedule().instructions;
    for (size_t at = 0; at < instructions.size(); ++at) {
      program.enqueue(at, worker, constants_.stats);
      if (!tracer(instructions[at], read)) {
        break;
      }
    }
    drain_workers();
  }

 private:
  // The inputs go first, so that they travel while the last update still runs.
  const Worker& start(CudaProgram& program, const Grain& grain, size_t index) {
    const Worker& worker = workers_.take(index, reducer_->buckets().size());
    program.capture_once(worker, constants_.stats);
    program.send_inputs(worker, constants_, grain, staging_);
    worker.stream.follow(begun_);
    return worker;
  }

  void follow_workers(const Stream& stream, size_t bucket) const {
    for (const Worker& worker : workers_.all()) {
      if (bucket < worker.finished.size()) {
        stream.follow(worker.finished[bucket]);
      }
    }
  }

  void drain_workers() {
    workers_.wait_for_all();
    staging_.reuse();
  }

  World& world_;
  bool tf32_;
  DeviceInfo info_;
  const Wait wait_ = [this](const Stream& stream) {
    const auto done = [&] {
      link_->poll();
      return stream.finished();
    };
    world_.wait_until(done, "the GPU");
  };
  Stream main_{Stream::Priority::urgent};  // so that collectives get ahead of waiting kernels
  Stream clock_{Stream::Priority::urgent};
  Event begun_ = ordering_event();
  Event computed_ = timing_event();
  Event reduced_ = timing_event();
  ModelSpec spec_;
  StepConstants constants_;
  Staging staging_;
  std::optional<ResidentState> state_;
  std::optional<Reducer> reducer_;
  // Last, so that they go first: they wait for the GPU, and only then is the memory above freed.
  Workers workers_;
  std::unique_ptr<Link> link_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Device> make_cuda_device(World& world, const CudaOptions& options) {
  return std::make_unique<cuda::CudaDevice>(world, options, cuda::take_gpu(world, options));
}

}  // namespace lockstep
