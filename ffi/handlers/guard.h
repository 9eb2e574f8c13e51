#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "base/error.h"
#include "xla/ffi/api/ffi.h"

namespace ltblas {

inline xla::ffi::ErrorCode CodeOf(const std::exception& exception) {
  using xla::ffi::ErrorCode;
  const auto* error = dynamic_cast<const Error*>(&exception);
  switch (error ? error->kind() : ErrorKind::kLibraryFailure) {
    case ErrorKind::kInvalidArgument:
      return ErrorCode::kInvalidArgument;
    case ErrorKind::kUnavailable:
      return ErrorCode::kFailedPrecondition;
    case ErrorKind::kUnsupported:
      return ErrorCode::kUnimplemented;
    case ErrorKind::kOutOfMemory:
      return ErrorCode::kResourceExhausted;
    default:
      return ErrorCode::kInternal;
  }
}

// Runs `body(problem)`. An exception that reached XLA would abort the process, so each becomes an
// error that names the target and, once `read_problem` has given it, the problem.
template <typename ReadProblem, typename Body>
xla::ffi::Error Guard(std::string_view target, ReadProblem read_problem, Body body) {
  std::string context;
  try {
    const auto problem = read_problem();
    try {
      problem.Validate();
      body(problem);
    } catch (const std::exception&) {
      context = Concat(", for ", problem.Describe());
      throw;
    }
    return xla::ffi::Error::Success();
  } catch (const std::exception& exception) {
    return xla::ffi::Error(CodeOf(exception), Concat(target, ": ", exception.what(), context));
  }
}

}  // namespace ltblas
