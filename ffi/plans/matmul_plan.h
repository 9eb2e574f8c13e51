#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "plans/matmul_configuration.h"
#include "plans/matmul_problem.h"
#include "vendor/driver_api.h"

namespace ltblas {

// The winner of a search, as a compiled program carries it. Empty text asks for the heuristic's
// favourite, which also stands in when the winner does not hold for this library, card or buffers.
struct ChosenAlgorithm {
  std::string_view configuration;
  int64_t library_version;
};

struct MatmulPlanKey {
  static MatmulPlanKey Of(const MatmulProblem& problem, const ChosenAlgorithm& chosen,
                          const MatmulBuffers& buffers);
  auto operator<=>(const MatmulPlanKey&) const = default;

  MatmulProblem problem;
  MatmulAlignment alignment;
  size_t workspace_bytes;
  int64_t library_version;
  std::optional<MatmulConfiguration> algorithm;
};

// Enqueues the product on `stream`, with a plan that is built once and cached for `device`.
void LaunchMatmul(int device, const MatmulPlanKey& key, const MatmulBuffers& buffers,
                  driver::CUstream stream);

}  // namespace ltblas
