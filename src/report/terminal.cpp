#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "lockstep/core/text.hpp"
#include "lockstep/report/console.hpp"

namespace lockstep {
namespace {

int columns_of(int descriptor) {
  winsize size = {};
  if (ioctl(descriptor, TIOCGWINSZ, &size) != 0) {
    return 0;
  }
  return size.ws_col > 0 ? size.ws_col : 80;
}

// The /proc folder of the mpirun among this process's ancestors; empty if it is on another node.
std::string find_mpirun() {
  for (std::string process = std::to_string(getppid()); process != "0";) {
    std::ifstream status("/proc/" + process + "/status");
    std::string parent = "0";
    for (std::string line; std::getline(status, line);) {
      const std::vector<std::string> field = split(line, ':');
      if (field.size() == 2 && field[0] == "Name" &&
          (field[1].starts_with("mpi") || field[1] == "orterun" || field[1] == "prterun")) {
        return "/proc/" + process;
      }
      if (field.size() == 2 && field[0] == "PPid") {
        parent = field[1];
      }
    }
    process = parent;
  }
  return "";
}

}  // namespace

int terminal_columns(std::FILE* stream) {
  const char* kind = std::getenv("TERM");
  if (kind != nullptr && std::string(kind) == "dumb") {
    return 0;
  }
  if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr) {
    return columns_of(fileno(stream));
  }
  // mpirun gives each rank a pseudo-terminal even when logging to a file, so check its own stream.
  const std::string mpirun = find_mpirun();
  const std::string link = mpirun + "/fd/" + std::to_string(fileno(stream));
  char target[64] = {};
  if (mpirun.empty() || readlink(link.c_str(), target, sizeof(target) - 1) < 0 ||
      !std::string_view(target).starts_with("/dev/")) {
    return 0;
  }
  const int terminal = open(target, O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  if (terminal < 0) {
    return 0;
  }
  const int columns = columns_of(terminal);
  close(terminal);
  return columns;
}

}  // namespace lockstep
