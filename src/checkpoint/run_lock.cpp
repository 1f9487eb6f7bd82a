#include "lockstep/checkpoint/run_lock.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "lockstep/comm/world.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view lock_prefix = ".lock_";
constexpr auto heartbeat_interval = std::chrono::seconds(1);
constexpr double heartbeat_timeout_seconds = 15;

std::string contents(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// Other errors, such as a file server's timeout, do not mean that the file is gone.
bool is_gone(const fs::path& path) {
  return access(path.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ESTALE);
}

// The scope in which a process id is valid: this boot of this node, and this PID namespace.
std::string process_space() {
  std::error_code ignored;
  const std::string container = fs::read_symlink("/proc/self/ns/pid", ignored);
  return std::string(trimmed(contents("/proc/sys/kernel/random/boot_id"))) + "-" +
         std::to_string(std::hash<std::string>{}(container));
}

// Distinguishes processes that reuse an id. Empty if the process has ended or is not visible.
std::string start_time(const std::string& process) {
  const std::string stat = contents("/proc/" + process + "/stat");
  const std::vector<std::string> fields = split(stat.substr(stat.rfind(')') + 1), ' ');
  constexpr size_t state = 1;
  constexpr size_t started = 20;
  return fields.size() > started && fields[state] != "Z" ? fields[started] : "";
}

// A lock file's name, not its content, identifies the holder, so a lock is never half written.
struct Holder {
  enum Field { prefix, created, process, started, space, host };
  std::vector<std::string> fields;

  explicit Holder(const fs::path& lock) : fields(split(lock.filename().string(), '_')) {
    fields.resize(std::max<size_t>(fields.size(), host + 1));
    fields[host] = join({fields.begin() + host, fields.end()}, "_");
  }

  // /proc may hide the processes of other users.
  bool is_visible() const {
    return fields[space] == process_space() && !fields[started].empty() &&
           (kill(std::atoi(fields[process].c_str()), 0) == 0 || errno == ESRCH);
  }

  static std::string own_name() {
    const std::string id = std::to_string(getpid());
    return fmt::format("{}{:020}_{}_{}_{}_{}", lock_prefix,
                       std::chrono::system_clock::now().time_since_epoch().count(), id,
                       start_time(id), process_space(), host_name());
  }
};

// A user's file may have the same prefix.
bool is_lock(const fs::path& file) {
  return glob_matches(std::string(lock_prefix) + "[0-9]*_[0-9]*_*_*_*", file.filename());
}

bool is_alive(const fs::path& lock) {
  const Holder holder(lock);
  if (holder.is_visible()) {
    return !is_gone(lock) &&
           start_time(holder.fields[Holder::process]) == holder.fields[Holder::started];
  }
  // Clocks differ between nodes, so wait for a heartbeat instead of comparing timestamps.
  const std::string before = contents(lock);
  for (const Stopwatch waited; waited.seconds() < heartbeat_timeout_seconds; usleep(100'000)) {
    const std::string now = contents(lock);
    if (is_gone(lock) || now != before) {
      return !is_gone(lock);
    }
  }
  return false;
}

void clear_or_refuse(const fs::path& other, const fs::path& own) {
  // When two runs start together, the later one quits. The earlier one waits briefly for that.
  for (const Stopwatch waited; other > own && !is_gone(other) && waited.seconds() < 1;) {
    usleep(10'000);
  }
  if (is_alive(other)) {
    const Holder holder(other);
    refuse("{} is in use by a live run (process {} on {}); stop that one, or use another --out",
           own.parent_path().string(), holder.fields[Holder::process], holder.fields[Holder::host]);
  }
  unlink(other.c_str());
}

}  // namespace

RunLock::RunLock(const std::string& folder)
    : folder_(folder), path_(fs::path(folder) / Holder::own_name()) {
  std::error_code error;
  fs::create_directories(folder, error);
  const int file = error ? -1 : open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) {
    refuse("cannot write in {}: {}; choose another --out", folder,
           error ? error.message() : std::strerror(errno));
  }
  close(file);
  thread_ = std::thread(&RunLock::keep_alive, this, stop_.get_future());
  try {
    for (const fs::path& other : fs::directory_iterator(folder)) {
      if (is_lock(other) && other != path_) {
        clear_or_refuse(other, path_);
      }
    }
  } catch (...) {
    release();
    throw;
  }
}

RunLock::~RunLock() {
  release();
}

void RunLock::release() {
  stop_.set_value();
  thread_.join();
  unlink(path_.c_str());
}

void RunLock::check() const {
  if (lost_ || is_gone(path_)) {
    fail("{} is no longer this run's: it was removed, or another run took it over", folder_);
  }
}

// The file is reopened for each heartbeat, because NFS shows a change to other nodes on close.
void RunLock::keep_alive(const std::future<void>& stop) {
  for (int64_t beats = 1; stop.wait_for(heartbeat_interval) != std::future_status::ready; ++beats) {
    std::fstream(path_, std::ios::in | std::ios::out) << beats << '\n';
    lost_ = lost_ || is_gone(path_);
  }
}

}  // namespace lockstep
