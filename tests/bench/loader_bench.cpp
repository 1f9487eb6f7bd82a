// The loader alone, with one reading thread: loader-bench SAMPLES OPTION=VALUE...
// It prints one JSON object. scripts/bench/bench_data.py runs it.

#include <chrono>
#include <ctime>
#include <fstream>

#include "data/samples.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/data/dataset.hpp"
#include "lockstep/data/loader.hpp"

namespace {

using namespace lockstep;

constexpr int64_t grain = 16;

struct Clocks {
  std::chrono::steady_clock::time_point wall = std::chrono::steady_clock::now();
  std::clock_t processor = std::clock();
};

// getrusage() would report the parent's peak, if that was higher.
int64_t peak_kib() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  int64_t kib = 0;
  status >> kib;
  return kib;
}

void measure(int64_t samples, const DataRequest& request) {
  const auto dataset = open_dataset(request);
  const int64_t grains_per_epoch = dataset->info().samples / grain;
  const int64_t grains = samples / grain;
  int64_t step = 0;
  const auto next_span = [&]() -> std::optional<GrainSpan> {
    const GrainSpan span = {step, step / grains_per_epoch, step % grains_per_epoch * grain, 0,
                            grain};
    return step++ < grains ? std::optional(span) : std::nullopt;
  };

  const Clocks start;
  Loader loader(std::bind_front(&Dataset::read, dataset.get()), next_span, 1, 2);
  for (int64_t i = 0; i < grains; ++i) {
    loader.next();
  }
  const Clocks end;
  const auto count = static_cast<double>(grains * grain);
  fmt::print("{{\"per_second\": {}, \"per_core_second\": {}, \"peak_mib\": {}}}\n",
             count / std::chrono::duration<double>(end.wall - start.wall).count(),
             count * CLOCKS_PER_SEC / static_cast<double>(end.processor - start.processor),
             peak_kib() / 1024);
}

}  // namespace

int main(int count, char** words) {
  try {
    if (count < 3) {
      refuse("usage: loader-bench SAMPLES data=PATH [OPTION=VALUE...]");
    }
    std::vector<std::pair<std::string, std::string>> options;
    for (const std::string_view word : std::span(words + 2, count - 2)) {
      options.emplace_back(word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
    }
    measure(parse_integer("samples", words[1], positive), test::request_for(options));
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
