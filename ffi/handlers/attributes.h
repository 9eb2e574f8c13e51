#pragma once

#include <string_view>

#include "base/error.h"
#include "xla/ffi/api/ffi.h"

namespace ltblas {

template <typename Value>
Value ReadAttribute(const xla::ffi::Dictionary& attributes, std::string_view name) {
  xla::ffi::ErrorOr<Value> value = attributes.get<Value>(name);
  if (!value.has_value()) {
    throw Error(ErrorKind::kInvalidArgument,
                Concat("cannot read the attribute '", name, "': ", value.error().message()));
  }
  return *value;
}

}  // namespace ltblas
