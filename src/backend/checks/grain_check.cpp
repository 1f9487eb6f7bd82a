#include "lockstep/backend/checks/grain_check.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <span>

#include "backend/checks/graph_slices.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep {
namespace {

std::vector<std::string> operand_texts(const std::vector<Operand>& operands) {
  std::vector<std::string> texts(operands.size());
  std::ranges::transform(operands, texts.begin(), [](const Operand& operand) {
    return fmt::format("{} {}", dtype_name(operand.dtype), shape_text(operand.shape));
  });
  return texts;
}

Tensor tensor_of(const std::vector<float>& values, const TensorType& type) {
  Tensor tensor = Tensor::zeros(type.dtype, type.shape);
  visit_dtype(type.dtype, [&]<class T>() {
    std::ranges::transform(values, tensor.as<T>().begin(), cast_to<T, float>);
  });
  return tensor;
}

std::vector<float> floats_of(const Tensor& tensor) {
  return to_floats({tensor.shape, tensor.dtype}, tensor.bytes.data());
}

// Equal infinities and two NaNs count as equal, and any other NaN as infinitely far.
double gap(float got, float expected) {
  if (got == expected || (std::isnan(got) && std::isnan(expected))) {
    return 0;
  }
  const double size = std::abs(double{got} - expected);
  return std::isnan(size) ? INFINITY : size;
}

struct Spread {
  double error = 0;      // relative, in the Euclidean norm
  int64_t outliers = 0;  // off by more than `far` times their own size and the typical size
};

Spread spread_of(std::span<const float> got, std::span<const float> expected, double far) {
  double squares = 0;
  for (const double value : expected) {
    squares += std::isfinite(value) ? value * value : 0;
  }
  const double typical = std::sqrt(squares / static_cast<double>(expected.size()));
  Spread spread;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double off = gap(got[i], expected[i]);
    spread.error += off * off;
    spread.outliers += off > far * std::max<double>(std::abs(expected[i]), typical) ? 1 : 0;
  }
  spread.error = spread.error == 0 ? 0 : std::sqrt(spread.error / squares);
  return spread;
}

void add_worst(Difference& difference, const std::string& output, std::span<const float> got,
               std::span<const float> expected) {
  constexpr size_t parts = 16;  // the worst of each, which shows whether one region is at fault
  const size_t length = ceil_div(std::ssize(got), parts);
  for (size_t first = 0; first < got.size(); first += length) {
    size_t worst = first;
    for (size_t i = first; i < std::min(first + length, got.size()); ++i) {
      worst = gap(got[i], expected[i]) > gap(got[worst], expected[worst]) ? i : worst;
    }
    difference.worst.push_back({output, static_cast<int64_t>(worst), got[worst], expected[worst]});
  }
}

// An instruction's results, until the peer has computed them too.
struct PendingCheck {
  size_t instruction;
  Grain inputs;
  std::vector<std::vector<float>> got;
  std::unique_ptr<Program> program;
  std::vector<Tensor> expected;
};

class GrainChecker {
 public:
  GrainChecker(Device& device, Device& peer, const GrainCheck& check)
      : device_(device), peer_(peer), check_(check) {
    check.announce("compiling");
    program_ = device.compile(check.graph);
    slices_ = slice_graph(check.graph, program_->schedule());
    for (size_t at = 0; at < slices_.size(); ++at) {
      const Instruction& instruction = program_->schedule().instructions[at];
      report_.instructions.push_back({.op = op_name(instruction.op),
                                      .layer = instruction.layer,
                                      .inputs = operand_texts(instruction.inputs),
                                      .outputs = operand_texts(instruction.outputs),
                                      .plans = program_->plans(at)});
      for (const ValueId id : slices_[at].sources) {
        last_use_[id] = at;
      }
    }
    for (size_t i = 0; i < check.graph.inputs.size(); ++i) {
      known_[check.graph.inputs[i]] = check.grain.inputs[i];
    }
  }

  // One op at a time comes first, so that the last one announced is the one that hangs or fails.
  GrainReport run() {
    trace([](size_t, const OperandReader&) {});
    check_.announce("the whole grain");
    gradient_ = gradient_of_copies(1);
    trace([&](size_t at, const OperandReader& read) { collect(at, read); });
    compare_pending();

    check_.announce("several grains at once");
    const auto copies =
        std::bit_floor<uint64_t>(std::min<int64_t>(program_->default_grains_in_flight(), 4));
    const auto is_multiple = [=](float all, float one) { return gap(all, one * copies) == 0; };
    report_.repeats = std::ranges::equal(gradient_of_copies(copies), gradient_, is_multiple);
    const std::vector<double> seconds = device_.time_instructions(*program_, check_.grain);
    for (size_t at = 0; at < seconds.size(); ++at) {
      report_.instructions[at].seconds = seconds[at];
    }
    return std::move(report_);
  }

 private:
  void trace(const std::function<void(size_t, const OperandReader&)>& after) {
    size_t at = 0;
    const auto announce = [&] {
      if (at < slices_.size()) {
        const CheckedInstruction& next = report_.instructions[at];
        check_.announce(fmt::format("op {}: {} in {}", at, next.op, next.layer));
      }
    };
    announce();
    device_.begin(check_.constants);
    device_.trace(*program_, check_.grain, [&](const Instruction&, const OperandReader& read) {
      after(at++, read);
      announce();
      return true;
    });
  }

  // The sum is exact, so a power of two of equal gradients gives an exact multiple.
  std::vector<float> gradient_of_copies(size_t copies) {
    const std::vector<GrainJob> jobs(copies, {program_.get(), &check_.grain});
    device_.begin(check_.constants);
    device_.run(jobs);
    device_.finish();
    std::vector<float> gradient;
    device_.store_gradient(gradient);
    return gradient;
  }

  void collect(size_t at, const OperandReader& read) {
    const GraphSlice& slice = slices_[at];
    if (slice.graph.outputs.empty()) {
      return;
    }
    PendingCheck pending = {at, {check_.grain.span}};
    for (const ValueId id : slice.sources) {
      pending.inputs.inputs.push_back(last_use_[id] == at ? std::move(known_[id]) : known_[id]);
    }
    for (const ValueId id : slice.results) {
      pending.got.push_back(read_value(check_.graph, program_->schedule(), id, read));
      if (last_use_.contains(id)) {
        known_[id] = tensor_of(pending.got.back(), check_.graph.values[id]);
      }
    }
    for (const int index : slice.parameters) {
      const TensorSpec& parameter = check_.spec.parameters[index];
      const auto first = gradient_.begin() + parameter.offset;
      pending.got.emplace_back(first, first + parameter.size());
    }
    pending.program = peer_.compile(slice.graph);
    pending_.push_back(std::move(pending));
    if (std::ssize(pending_) >= 4 * (check_.peer_threads - 1)) {
      compare_pending();
    }
  }

  void run_on_peer(std::span<const GrainJob> jobs) {
    StepConstants constants = check_.constants;
    constants.sums_gradients = false;
    peer_.begin(constants);
    peer_.run(jobs);
    peer_.finish();
  }

  void compare_pending() {
    std::vector<GrainJob> jobs;
    for (PendingCheck& pending : pending_) {
      jobs.push_back({pending.program.get(), &pending.inputs, &pending.expected});
    }
    run_on_peer(jobs);
    for (PendingCheck& pending : pending_) {
      compare(pending);
    }
    pending_.clear();
  }

  // The peer's results for inputs that are each off by one rounding. Where terms cancel, or a ReLU
  // or a tie flips, these show how far two correct results can lie apart.
  std::vector<Tensor> results_with_noise(const PendingCheck& pending) {
    Grain noisy = pending.inputs;
    RandomSequence random(random_key(pending.instruction, "noise"));
    const auto rounding = static_cast<float>(check_.rounding);
    for (Tensor& tensor : noisy.inputs) {
      for (float& value : tensor.dtype == DType::f32 ? tensor.as<float>() : std::span<float>()) {
        value *= 1 + random.uniform(-rounding, rounding);
      }
    }
    std::vector<Tensor> results;
    const GrainJob job = {pending.program.get(), &noisy, &results};
    run_on_peer({&job, 1});
    return results;
  }

  void compare(const PendingCheck& pending) {
    const GraphSlice& slice = slices_[pending.instruction];
    CheckedInstruction& checked = report_.instructions[pending.instruction];
    Difference& difference = checked.difference;
    const double far = 32 * check_.rounding;
    Hasher hasher;
    std::vector<Tensor> noisy;
    for (size_t i = 0; i < pending.got.size(); ++i) {
      const std::vector<float>& got = pending.got[i];
      const std::vector<float> expected = floats_of(pending.expected[i]);
      hasher.add_bytes(std::as_bytes(std::span(got)));
      const Spread spread = spread_of(got, expected, far);
      Spread allowed = {2 * check_.rounding};
      if (spread.error > allowed.error || spread.outliers > 0) {
        noisy = noisy.empty() ? results_with_noise(pending) : noisy;
        const Spread noise = spread_of(floats_of(noisy[i]), expected, far / 4);
        allowed = {std::max(allowed.error, 4 * noise.error), 4 * noise.outliers};
      }
      const bool is_fault = spread.error > allowed.error || spread.outliers > allowed.outliers;
      if (!difference.is_fault && (is_fault || spread.error >= difference.error)) {
        difference = {spread.error, allowed.error, is_fault};
      }
      if (is_fault) {
        const size_t results = slice.results.size();
        add_worst(difference,
                  i < results ? fmt::format("result {}", i)
                              : "the gradient of " +
                                    check_.spec.parameters[slice.parameters[i - results]].name,
                  got, expected);
      }
    }
    checked.is_compared = true;
    checked.hash = hasher.hex();
  }

  Device& device_;
  Device& peer_;
  const GrainCheck& check_;
  std::unique_ptr<Program> program_;
  std::vector<GraphSlice> slices_;      // by instruction
  std::map<ValueId, size_t> last_use_;  // the last slice that reads the value
  std::map<ValueId, Tensor> known_;     // the device's results that later slices read
  std::vector<float> gradient_;         // the device's, of one grain
  std::vector<PendingCheck> pending_;
  GrainReport report_;
};

}  // namespace

GrainReport check_grain(Device& device, Device& peer, const GrainCheck& check) {
  return GrainChecker(device, peer, check).run();
}

}  // namespace lockstep
