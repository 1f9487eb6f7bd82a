#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "lockstep/core/format.hpp"

namespace lockstep {

enum class ExitCode {
  finished = 0,
  failure = 1,
  bad_input = 2,
  diverged = 3,
  requeue = 75,
  faulty_hardware = 76,
};

// The message is all that a user sees: it says what was wrong, where, and what to do about it.
class Error : public std::runtime_error {
 public:
  Error(ExitCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ExitCode code() const { return code_; }

 private:
  ExitCode code_;
};

// An error that every rank throws at the same point, so one prints it and none has to abort.
class SharedError : public Error {
 public:
  using Error::Error;
};

// A bad option or file.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ExitCode::bad_input, fmt::format(format, std::forward<Args>(args)...));
}

// Anything else: a full disk, a library's status, a broken invariant.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ExitCode::failure, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace lockstep
