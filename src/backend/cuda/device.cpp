// A step on one GPU. The main stream clears the sums, the workers' streams run the grains, and the
// main stream reduces each bucket as soon as every worker has completed it. Events keep that order;
// the host waits at the end of finish(). It waits in run() only when staging is full, or for
// outputs that are not deferred.

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>
#include <utility>

#include "backend/cuda/accumulator.hpp"
#include "backend/cuda/cudnn_plan.hpp"
#include "backend/cuda/parameter_meter.hpp"
#include "backend/cuda/program.hpp"
#include "backend/cuda/select_gpu.hpp"
#include "backend/cuda/state.hpp"
#include "lockstep/backend/weight_mark.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace cuda {
namespace {

class CudaDevice : public Device {
 public:
  CudaDevice(World& world, const CudaOptions& options, SelectedGpu gpu)
      : world_(world),
        options_(options),
        info_(std::move(gpu.info)),
        workers_(gpu.ranks_on_gpu, wait_),
        comm_(make_communicator(world, options, main_, wait_)) {
    // The plan counts each worker's workspace, and the first one's is allocated already.
    info_.memory_bytes = usable_memory() / gpu.ranks_on_gpu + cublas_workspace_bytes;
  }

  // The last update may still use memory that is about to be freed.
  ~CudaDevice() override {
    run_in_destructor([&] { wait_(main_); });
  }

  const DeviceInfo& info() const override { return info_; }

  void store_gradient(std::vector<float>& gradient) override {
    gradient.resize(layout().own().count);
    wait_(main_);
    main_.download(gradient.data(), accumulator_->gradient(),
                   bytes_of<float>(std::ssize(gradient)));
    wait_(main_);
  }

  std::unique_ptr<Program> compile(Graph graph) override {
    const SharedArrays shared = {&*state_, accumulator_->quanta(), accumulator_->totals(),
                                 accumulator_->largest(), accumulator_->quantum_by_parameter()};
    auto program = std::make_unique<CudaProgram>(
        lower(std::move(graph), passes_for(options_.paths, program_options_)), *reducer_, shared,
        workers_, planner_, options_);
    for (size_t at = 0; at < program->schedule().instructions.size(); ++at) {
      for (KernelPlan& plan : program->plans(at)) {
        if (planned_.insert(plan.problem).second) {
          plans_.push_back(std::move(plan));
        }
      }
    }
    main_.record(begun_);  // in mid-step too, workers have to wait for new copies of weights
    return program;
  }

  std::span<const KernelPlan> plans() const override { return plans_; }

  void begin(const StepConstants& constants) override {
    constants_ = constants;
    staged_outputs_.clear();  // of a pass that an error ended
    state_->refresh_copies();
    accumulator_->clear(constants);
    reducer_->begin(constants);
    main_.record(begun_);
  }

  // Every grain records an event for each bucket, replacing its worker's previous record. So the
  // last micro-batch needs no special case: finish() waits for whichever records are the latest.
  void run(std::span<const GrainJob> jobs) override {
    const ProfiledRange range("run grains");
    if (staging_.full()) {
      drain_workers();
      deliver_outputs();
    }
    for (size_t i = 0; i < jobs.size(); ++i) {
      auto& program = static_cast<CudaProgram&>(*jobs[i].program);
      const bool has_rounds = reducer_->has_rounds();
      const Worker& worker = start(program, *jobs[i].grain, has_rounds ? 0 : i % workers_.limit());
      if (has_rounds) {
        run_round(program, worker);
      } else {
        program.replay(worker, constants_.stats);
      }
      if (jobs[i].outputs != nullptr) {
        program.fetch_outputs(worker, staging_, *jobs[i].outputs, staged_outputs_);
        // The last bucket's event now follows the downloads, so finish() waits for them too.
        worker.stream.record(worker.finished[reducer_->bucket_count() - 1]);
      }
    }
    if (!staged_outputs_.empty() && !constants_.defers_outputs) {
      drain_workers();
      deliver_outputs();
    }
  }

  StepSums finish() override {
    const ProfiledRange range("sum across ranks");
    const bool has_peers = world_.size() > 1;
    if (has_peers) {
      wait_for_bucket(clock_, reducer_->bucket_count() - 1);
      clock_.record(computed_);
    }
    for (size_t bucket = 0; bucket < reducer_->bucket_count(); ++bucket) {
      wait_for_bucket(main_, bucket);
      reducer_->advance(bucket + 1);
    }
    reducer_->finish();
    if (has_peers) {
      main_.wait_event(computed_);
      main_.record(reduced_);
    }
    StepSums sums = reducer_->results();
    deliver_outputs();
    staging_.reuse();
    sums.communication_seconds = has_peers ? seconds_between(computed_, reduced_) : 0;
    return sums;
  }

  // The update that follows refreshes the copies of the weights.
  void assign(const GrainJob& job, std::span<const Value> tensors) override {
    auto& program = static_cast<CudaProgram&>(*job.program);
    state_->refresh_copies();
    copy_marked_weights();
    main_.record(begun_);  // the worker must not overwrite the weights before they are copied
    const Worker& worker = start(program, *job.grain, 0);
    program.replay(worker, constants_.stats);
    program.assign_outputs(worker, tensors);
    worker.stream.record(worker.finished.back());
    main_.wait_event(worker.finished.back());
  }

  void update(const Update& update) override {
    const ProfiledRange range("update");
    copy_marked_weights();
    state_->update(update, accumulator_->gradient(), accumulator_->totals());
  }

  void swap_average() override { state_->swap_average(); }

  void mark_parameters() override { mark_.set(); }

  std::vector<ParameterStatistics> measure_parameters(
      std::span<const StatisticsRequest> requests) override {
    const bool was_updated = mark_.clear();
    const ProfiledRange range("measure parameters");
    std::vector<ParameterStatistics> statistics =
        meter_->measure({was_updated ? old_weights() : state_->own_parameters(),
                         array_of(state_->data(StateArray::parameters), spec_.parameter_floats)},
                        requests, staging_);
    staging_.reuse();
    for (size_t i = 0; i < statistics.size(); ++i) {
      statistics[i].gradient_squares = gradient_squares()[i];
    }
    return statistics;
  }

  const std::vector<double>& gradient_squares() const override {
    return reducer_->gradient_squares();
  }

  std::vector<double> time_instructions(Program& any_program, const Grain& grain) override {
    auto& program = static_cast<CudaProgram&>(any_program);
    state_->refresh_copies();
    main_.record(begun_);
    const Worker& worker = start(program, grain, 0);
    const size_t count = program.schedule().instructions.size();
    std::vector<Event> marks(count + 1);
    std::ranges::generate(marks, timing_event);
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
    const OperandReader read = [&](const Operand& x) { return program.read(x, worker); };
    const std::vector<Instruction>& instructions = program.schedule().instructions;
    for (size_t at = 0; at < instructions.size(); ++at) {
      program.enqueue(at, worker, constants_.stats);
      wait_(worker.stream);
      if (!tracer(instructions[at], read)) {
        break;
      }
    }
    drain_workers();
  }

 private:
  void make_room(const ModelSpec& spec, ProgramOptions options) override {
    wait_(main_);
    workers_.reset();
    state_.reset();
    reducer_.reset();
    accumulator_.reset();
    meter_.reset();
    spec_ = spec;
    program_options_ = options;
    const int64_t table_chunks = layout().own().count / floats_per_chunk;
    const int64_t bytes = layout().device_bytes() + bytes_of<ChunkInfo>(table_chunks) +
                          bytes_of<int32_t>(table_chunks);
    if (const int64_t room = usable_memory(); bytes > room) {
      refuse(
          "the model's weights, optimizer state and gradient need {} of GPU memory, but {} is "
          "left on {}; use a smaller model or a larger GPU",
          bytes_text(bytes), bytes_text(room), info_.description);
    }
    state_.emplace(spec_, layout(), main_, wait_, *comm_);
    accumulator_.emplace(spec_, layout(), world_.size(), main_, wait_, *comm_);
    reducer_.emplace(spec_, layout(), world_, *accumulator_);
    meter_.emplace(spec_, layout(), main_, wait_, *comm_);
    mark_.clear();
  }

  void copy_out(StateArray array, int64_t offset, std::span<float> values) override {
    state_->copy_out(array, offset, values);
  }

  void copy_in(StateArray array, int64_t offset, std::span<const float> values) override {
    drain_workers();
    state_->copy_in(array, offset, values);
  }

  // The main stream reduces each bucket from its window while the worker fills the next. The worker
  // waits before it reuses a window's memory, and at the end, since the next grain may.
  void run_round(const CudaProgram& program, const Worker& worker) {
    reducer_->begin_round(program.buckets(), arena_of(worker));
    const size_t buckets = reducer_->bucket_count();
    for (size_t bucket = 0; bucket < buckets; ++bucket) {
      const Event& reduced = window_reduced_[bucket % 2];
      if (bucket >= 2) {
        worker.stream.wait_event(reduced);
      }
      program.replay_segment(bucket, worker, constants_.stats);
      main_.wait_event(worker.finished[bucket]);
      reducer_->advance(bucket + 1);
      main_.record(reduced);
    }
    worker.stream.wait_event(window_reduced_[(buckets - 1) % 2]);
  }

  // The integer sums are unused from finish() to the next begin(), so a copy of the weights can
  // borrow their memory.
  Array<float> old_weights() const {
    return array_of(reinterpret_cast<float*>(accumulator_->quanta()), layout().own().count);
  }

  void copy_marked_weights() {
    if (layout().own().count > 0 && mark_.needs_copy()) {
      const Array<float> copy = old_weights();
      CUDA_CALL(cudaMemcpyAsync, copy.data, state_->own_parameters().data, copy.bytes,
                cudaMemcpyDeviceToDevice, main_);
    }
  }

  // Uploads the inputs before waiting for begun_, so that the copy overlaps the previous update.
  const Worker& start(CudaProgram& program, const Grain& grain, size_t index) {
    const Worker& worker = workers_.take(index, reducer_->bucket_count());
    program.capture_once(worker, constants_.stats);
    program.send_inputs(worker, constants_, grain, staging_);
    worker.stream.wait_event(begun_);
    return worker;
  }

  // Makes the stream, not the host, wait until every worker has completed the bucket.
  void wait_for_bucket(const Stream& stream, size_t bucket) const {
    for (const Worker& worker : workers_.all()) {
      if (bucket < worker.finished.size()) {
        stream.wait_event(worker.finished[bucket]);
      }
    }
  }

  void drain_workers() {
    workers_.wait_for_all();
    staging_.reuse();
  }

  // Call after the downloads have finished, and before staging is written again.
  void deliver_outputs() {
    for (const auto& [tensor, staged] : staged_outputs_) {
      std::memcpy(tensor->bytes.data(), staged, tensor->bytes.size());
    }
    staged_outputs_.clear();
  }

  World& world_;
  CudaOptions options_;
  DeviceInfo info_;
  const Wait wait_ = [this](const Stream& stream) {
    const auto done = [&] {
      comm_->poll();
      return stream.finished();
    };
    world_.wait_until(done, "the GPU");
  };
  Stream main_{Stream::Priority::urgent};   // so that collectives get ahead of waiting kernels
  Stream clock_{Stream::Priority::urgent};  // only records when the last grain ends
  Event begun_ = ordering_event();
  Event computed_ = timing_event();
  Event reduced_ = timing_event();
  Event window_reduced_[2] = {ordering_event(), ordering_event()};
  ModelSpec spec_;
  ProgramOptions program_options_;
  StepConstants constants_;
  Staging staging_;
  std::vector<StagedOutput> staged_outputs_;
  WeightMark mark_;
  CudnnPlanner planner_;
  std::vector<KernelPlan> plans_;
  std::set<std::string> planned_;  // the problems in plans_
  std::optional<ResidentState> state_;
  std::optional<Accumulator> accumulator_;
  std::optional<Reducer> reducer_;
  std::optional<ParameterMeter> meter_;
  // Declared last, so destroyed first: they wait for the GPU before the memory above is freed.
  Workers workers_;
  std::unique_ptr<Communicator> comm_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Device> make_cuda_device(World& world, const CudaOptions& options) {
  return std::make_unique<cuda::CudaDevice>(world, options, cuda::select_gpu(world, options));
}

}  // namespace lockstep
