#pragma once

#include <span>
#include <string_view>

#include "base/error.h"

namespace ltblas {

// `names` are in the order of the enumerators.
template <typename Enum>
Enum Parse(std::span<const std::string_view> names, std::string_view name, std::string_view what) {
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  throw Error(ErrorKind::kInvalidArgument, Concat("unknown ", what, " '", name, "'"));
}

}  // namespace ltblas
