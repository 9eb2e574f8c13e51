#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace ltblas {

enum class ErrorKind {
  kInvalidArgument,
  kUnavailable,
  kUnsupported,
  kOutOfMemory,
  kLibraryFailure
};

// The one exception of this code. Handlers turn it into an XLA error, nanobind into a Python one.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
void Require(bool condition, const Parts&... message) {
  if (!condition) throw Error(ErrorKind::kInvalidArgument, Concat(message...));
}

}  // namespace ltblas
