#pragma once

#include <atomic>
#include <cstdint>

namespace ltblas {

// Process-wide counts, which show what really ran.
struct Statistics {
  std::atomic<int64_t> launches;  // replays of a CUDA graph bypass the handler, and so this count
  std::atomic<int64_t> searches;
  std::atomic<int64_t> plans_built;
  std::atomic<int64_t> plans_alive;
  std::atomic<int64_t> algorithms_refused;
};

inline Statistics statistics;

}  // namespace ltblas
