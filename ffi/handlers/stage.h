#pragma once

#include <cstddef>
#include <memory>
#include <variant>

#include "base/lru_cache.h"
#include "base/per_device.h"
#include "plans/statistics.h"
#include "vendor/driver.h"

namespace ltblas {

// The stage at which XLA calls a handler. It initialises every call of a program, on every device,
// before it executes any.
//
// Loading a kernel or making a library's handle waits for all of the device's streams. While
// executing, one of those may hold a collective that waits for this device, and both would hang.
// NVIDIA's libraries load a kernel only when they first launch it, so initialising rehearses the
// whole launch.
class Stage {
 public:
  Stage(int device, driver::CUstream stream, bool executes)
      : device_(device), stream_(stream), executes_(executes) {}

  int device() const { return device_; }

  // `launch` enqueues the call's work on the stream that it is given. Calls with equal keys must
  // use the same kernels.
  template <typename Key, typename Launch>
  void Run(const Key& key, const Launch& launch) const {
    if (executes_) {
      launch(stream_);
      ++statistics.launches;
      return;
    }
    // XLA initialises a program again before each of its runs.
    PerDevice<Rehearsed<Key, Launch>>(device_, kRememberedCalls).GetOrMake(key, [&] {
      driver::Rehearse(device_, launch);
      return std::shared_ptr<std::monostate>();
    });
  }

 private:
  static constexpr size_t kRememberedCalls = 16384;

  // Each handler's `Launch` is a type of its own, so handlers may share a type of key.
  template <typename Key, typename Launch>
  struct Rehearsed : LruCache<Key, std::monostate> {
    using LruCache<Key, std::monostate>::LruCache;
  };

  const int device_;
  const driver::CUstream stream_;
  const bool executes_;
};

}  // namespace ltblas
