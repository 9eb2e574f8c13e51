#pragma once

#include <string_view>

#include "base/error.h"
#include "xla/ffi/api/ffi.h"

namespace ltblas {

// A custom call's attributes. Reading one that is absent or of another type throws.
class XlaAttributes {
 public:
  explicit XlaAttributes(xla::ffi::Dictionary dictionary) : dictionary_(dictionary) {}

  template <typename Value>
  Value Read(std::string_view name) const {
    xla::ffi::ErrorOr<Value> value = dictionary_.get<Value>(name);
    if (!value.has_value()) {
      throw Error(ErrorKind::kInvalidArgument,
                  Concat("cannot read the attribute '", name, "': ", value.error().message()));
    }
    return *value;
  }

  bool Has(std::string_view name) const { return dictionary_.contains(name); }

  XlaAttributes Nested(std::string_view name) const {
    return XlaAttributes(Read<xla::ffi::Dictionary>(name));
  }

 private:
  xla::ffi::Dictionary dictionary_;
};

}  // namespace ltblas
