#pragma once

#include <atomic>
#include <functional>

#include "vendor/driver.h"

namespace ltblas {

// Times work on a stream. The stream is held until all of the work is enqueued, so that kernels
// shorter than their own launch do not measure the host.
class StreamTimer {
 public:
  explicit StreamTimer(driver::CUstream stream) : stream_(stream) {}
  ~StreamTimer();

  // Both functions enqueue; only the second's work counts. Synchronises with the stream.
  double Microseconds(const std::function<void()>& lead_in, const std::function<void()>& work);

 private:
  const driver::CUstream stream_;
  const driver::OwnedEvent start_ = driver::MakeEvent(), stop_ = driver::MakeEvent();
  std::atomic<bool> released_ = true;
};

}  // namespace ltblas
