#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "plans/matmul_descriptors.h"

namespace ltblas {

struct MatmulTrial {
  MatmulAlgorithm algorithm;
  double microseconds = 0;  // the median; 0 if it was not timed
  std::string failure;      // why it did not launch
};

// Device memory, aligned to kMaxAlignment, that lasts as long as the search.
using AllocateScratch = std::function<void*(size_t bytes)>;

// The heuristic's algorithms for well-aligned operands, its favourite first, not yet timed.
std::vector<MatmulTrial> ListMatmulTrials(int device, const MatmulProblem& problem,
                                          size_t workspace_bytes);

// Launches and times them on random operands that are not in L2. Synchronises with `stream`.
void TimeMatmulTrials(int device, const MatmulProblem& problem, std::vector<MatmulTrial>& trials,
                      const AllocateScratch& allocate, driver::CUstream stream);

}  // namespace ltblas
