#include "plans/stream_timer.h"

#include <chrono>
#include <thread>

namespace ltblas {
namespace {

// A launch that itself waits for the stream would otherwise wait for ever.
constexpr std::chrono::milliseconds kLongestHold(5);

void Hold(void* released) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestHold;
  while (!*static_cast<std::atomic<bool>*>(released) &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
  }
}

}  // namespace

StreamTimer::~StreamTimer() {
  // After an exception, the stream may still hold a pointer to the flag.
  released_ = true;
  driver::Get().cuStreamSynchronize.CallIfPresent(stream_);
}

double StreamTimer::Microseconds(const std::function<void()>& lead_in,
                                 const std::function<void()>& work) {
  const driver::Api& api = driver::Get();
  released_ = false;
  driver::Call(api.cuLaunchHostFunc, stream_, Hold, &released_);
  lead_in();
  driver::Call(api.cuEventRecord, start_.get(), stream_);
  work();
  driver::Call(api.cuEventRecord, stop_.get(), stream_);
  released_ = true;
  driver::Call(api.cuEventSynchronize, stop_.get());
  float milliseconds = 0;
  driver::Call(api.cuEventElapsedTime, &milliseconds, start_.get(), stop_.get());
  return 1000.0 * milliseconds;
}

}  // namespace ltblas
