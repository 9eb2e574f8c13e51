#pragma once

#include <memory>
#include <type_traits>

namespace ltblas {

template <auto Destroy>
struct Destroyer {
  template <typename Handle>
  void operator()(Handle handle) const noexcept {
    static_assert(noexcept(Destroy(handle)), "a destructor must not throw");
    Destroy(handle);
  }
};

// The move-only owner of a library's handle.
template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

}  // namespace ltblas
