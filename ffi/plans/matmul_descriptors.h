#pragma once

#include <cstddef>
#include <vector>

#include "plans/matmul_problem.h"
#include "vendor/cublaslt.h"

namespace ltblas {

struct MatmulAlgorithm {
  cublaslt::cublasLtMatmulAlgo_t configuration;
  size_t workspace_bytes;
};

// A problem in cuBLASLt's terms. Not thread-safe: a launch writes pointers into the operation.
class MatmulDescriptors {
 public:
  MatmulDescriptors(int device, const MatmulProblem& problem, const MatmulAlignment& alignment);

  // The heuristic's algorithms, its favourite first. Throws if it has none.
  std::vector<MatmulAlgorithm> Suggest(size_t workspace_bytes) const;

  // Whether an algorithm that was found elsewhere can run here.
  bool Accepts(const cublaslt::cublasLtMatmulAlgo_t& algorithm, size_t workspace_bytes) const;

  void Launch(const cublaslt::cublasLtMatmulAlgo_t& algorithm, const MatmulBuffers& buffers,
              driver::CUstream stream);

 private:
  void PointEpilogueAt(const void* bias, const void* preactivation);
  bool CanWriteBesideAddend(const cublaslt::cublasLtMatmulAlgo_t& algorithm) const;

  const MatmulProblem problem_;
  const MatmulAlignment alignment_;
  const cublaslt::cublasLtHandle_t handle_;
  const cublaslt::OwnedOperation operation_;
  const cublaslt::OwnedLayout a_, b_, d_;
};

}  // namespace ltblas
