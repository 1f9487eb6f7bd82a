// Settings, counters and faults.

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "cuda_double/double.hpp"

namespace cuda_double {
namespace {

constexpr int fault_exit_code = 70;

void write_report() {
  const std::string path = setting("CUDA_DOUBLE_REPORT", "");
  std::FILE* file = path.empty() ? nullptr : std::fopen(path.c_str(), "w");
  if (file == nullptr) {
    return;
  }
  const Counters& all = counters();
  fmt::print(file,
             R"({{"kernels": {}, "library_calls": {}, "launches": {}, "graph_launches": {}, )"
             R"("collectives": {}, "overlapped_collectives": {}, "host_waits": {}, )"
             R"("allocations": {}, "bytes_to_device": {}, "bytes_to_host": {}, )"
             R"("bytes_on_device": {}}})",
             all.kernels, all.library_calls, all.launches, all.graph_launches, all.collectives,
             all.overlapped_collectives, all.host_waits, all.allocations, all.bytes_to_device,
             all.bytes_to_host, all.bytes_on_device);
  std::fclose(file);
}

[[maybe_unused]] const int report_at_exit = std::atexit(write_report);

}  // namespace

Counters& counters() {
  static Counters all;
  return all;
}

void end_with_fault(const std::string& message) {
  fmt::print(stderr, "cuda double: {}\n", message);
  _exit(fault_exit_code);
}

std::unique_lock<std::recursive_mutex> lock() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

bool& only_counts() {
  static bool value = false;
  return value;
}

int64_t seed() {
  static const int64_t value = std::stoll(setting("CUDA_DOUBLE_SEED", "0"));
  return value;
}

uint64_t random_number() {
  static std::mt19937_64 generator(seed());
  return generator();
}

bool& collective_hangs() {
  static bool hangs = false;
  return hangs;
}

void require_no_hang(std::string_view call) {
  require(!collective_hangs(), "{} may never return while a collective hangs", call);
}

bool breaks_now(std::string_view what, int64_t count) {
  static const std::string planned = setting("CUDA_DOUBLE_BREAK", "");
  return !planned.empty() && planned == fmt::format("{}:{}", what, count);
}

bool is_planted(std::string_view fault, std::string_view work_name) {
  static const std::string planned = setting("CUDA_DOUBLE_BREAK", "");
  if (!planned.starts_with(fault) || planned.find(':') != fault.size()) {
    return false;
  }
  return strcasestr(std::string(work_name).c_str(), &planned[fault.size() + 1]) != nullptr;
}

}  // namespace cuda_double
