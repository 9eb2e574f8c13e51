#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "plans/matmul_stopwatch.h"

namespace ltblas {

struct MatmulSearchRequest {
  size_t workspace_bytes;
  // Tried beside the heuristic's list.
  std::vector<MatmulConfiguration> seeds;
  // From the start, how long to go on looking beyond that list.
  double explore_seconds;
  // How long the best may then be timed against each other.
  double race_seconds;
};

struct MatmulTrial {
  // Its refusal also tells of a failure to launch.
  MatmulAlgorithm algorithm;
  bool is_suggested = false;  // by the heuristic
  std::vector<double> samples{};

  // The median sample; infinite if it did not run.
  double microseconds() const;
};

// Everything that was tried, the fastest first. Synchronises with `stream`.
std::vector<MatmulTrial> SearchMatmul(int device, const MatmulProblem& problem,
                                      const MatmulSearchRequest& request,
                                      const AllocateScratch& allocate, driver::CUstream stream);

// Checks a configuration, or else the heuristic's favourite, for well-aligned operands. It launches
// nothing, and can be called from any thread.
MatmulAlgorithm CheckMatmul(int device, const MatmulProblem& problem,
                            const std::optional<MatmulConfiguration>& configuration,
                            size_t workspace_bytes);

}  // namespace ltblas
