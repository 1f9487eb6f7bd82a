// Preloaded into a program, this spoils the calls that the environment picks.
//
// Which calls                                     What happens, in this order
//   FAULT_CALL   the function's name                FAULT_SECONDS  the call is late
//   FAULT_PATH   a pattern for its file             FAULT_SIGNAL   the process gets this signal
//   FAULT_RANK   only on this rank                  FAULT_ERRNO    the call fails with this
//   FAULT_WHILE  only while this file exists
//   FAULT_NTH    only the nth of those, from 1    MPI_Isend sends a wrong value instead.

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <mpi.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#define REAL(function) reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, #function))

namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int integer(const char* name) {
  return std::atoi(setting(name).c_str());
}

bool is_picked(const char* call, const std::string& path) {
  static std::atomic<int> matches = 0;
  const std::string pattern = setting("FAULT_PATH");
  const std::string gate = setting("FAULT_WHILE");
  const std::string rank = setting("FAULT_RANK");
  return setting("FAULT_CALL") == call &&
         (pattern.empty() || fnmatch(pattern.c_str(), path.c_str(), 0) == 0) &&
         (rank.empty() || integer("FAULT_RANK") == integer("PMIX_RANK")) &&
         (gate.empty() || access(gate.c_str(), F_OK) == 0) &&
         (integer("FAULT_NTH") == 0 || ++matches == integer("FAULT_NTH"));
}

// Returns whether the call is to fail, and has then set errno.
bool spoil(const char* call, const std::string& path) {
  if (!is_picked(call, path)) {
    return false;
  }
  const double seconds = std::atof(setting("FAULT_SECONDS").c_str());
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  // To this thread, so that the signal has arrived when the call goes on.
  if (const int signal = integer("FAULT_SIGNAL"); signal != 0) {
    std::raise(signal);
  }
  errno = integer("FAULT_ERRNO");
  return errno != 0;
}

// MPI writes from signal handlers, where nothing may be allocated, and never to a regular file.
bool spoil(const char* call, int descriptor) {
  if (lseek(descriptor, 0, SEEK_CUR) < 0) {
    return false;
  }
  std::error_code ignored;
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  return spoil(call, std::filesystem::read_symlink(link, ignored));
}

}  // namespace

extern "C" {

ssize_t write(int descriptor, const void* bytes, size_t count) {
  return spoil("write", descriptor) ? -1 : REAL(write)(descriptor, bytes, count);
}

ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  return spoil("pwrite", descriptor) ? -1 : REAL(pwrite)(descriptor, bytes, count, offset);
}

// The name under which HDF5 calls it.
ssize_t pwrite64(int descriptor, const void* bytes, size_t count, off64_t offset) {
  return pwrite(descriptor, bytes, count, offset);
}

ssize_t read(int descriptor, void* bytes, size_t count) {
  return spoil("read", descriptor) ? -1 : REAL(read)(descriptor, bytes, count);
}

ssize_t pread(int descriptor, void* bytes, size_t count, off_t offset) {
  return spoil("pread", descriptor) ? -1 : REAL(pread)(descriptor, bytes, count, offset);
}

dirent* readdir(DIR* folder) {
  return spoil("readdir", dirfd(folder)) ? nullptr : REAL(readdir)(folder);
}

int fsync(int descriptor) {
  return spoil("fsync", descriptor) ? -1 : REAL(fsync)(descriptor);
}

int sync_file_range(int descriptor, off64_t offset, off64_t count, unsigned flags) {
  return spoil("sync_file_range", descriptor)
             ? -1
             : REAL(sync_file_range)(descriptor, offset, count, flags);
}

// Linux releases the descriptor even when close fails.
int close(int descriptor) {
  const bool fails = spoil("close", descriptor);
  const int status = REAL(close)(descriptor);
  return fails ? -1 : status;
}

int flock(int descriptor, int operation) noexcept {
  return spoil("flock", descriptor) ? -1 : REAL(flock)(descriptor, operation);
}

int rename(const char* from, const char* to) noexcept {
  return spoil("rename", to) ? -1 : REAL(rename)(from, to);
}

int link(const char* from, const char* to) noexcept {
  return spoil("link", to) ? -1 : REAL(link)(from, to);
}

int MPI_Init_thread(int* count, char*** words, int required, int* provided) {
  spoil("MPI_Init_thread", "");
  return REAL(MPI_Init_thread)(count, words, required, provided);
}

// Only messages of floats count. MPI_FLOAT itself would tie this library to libmpi.
int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm ranks,
              MPI_Request* request) {
  static std::vector<float> wrong;
  char type_name[MPI_MAX_OBJECT_NAME] = {};
  int length = 0;
  REAL(MPI_Type_get_name)(type, type_name, &length);
  if (count > 0 && std::strcmp(type_name, "MPI_FLOAT") == 0 && is_picked("MPI_Isend", "")) {
    const auto* values = static_cast<const float*>(data);
    wrong.assign(values, values + count);
    wrong[0] += 1;
    data = wrong.data();
  }
  return REAL(MPI_Isend)(data, count, type, to, tag, ranks, request);
}

}  // extern "C"
