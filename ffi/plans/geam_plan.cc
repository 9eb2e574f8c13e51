#include "plans/geam_plan.h"

#include "plans/routines.h"

namespace ltblas {

void LaunchGeam(const cublas::Session& session, const GeamProblem& problem,
                const GeamBuffers& buffers) {
  if (problem.elements() == 0) return;
  const int64_t rows = problem.rows, columns = problem.columns;
  const int64_t bytes = TraitsOf(problem.type).bytes;
  // cuBLAS checks B's layout even where it does not read B.
  const void* b = problem.has_b ? buffers.b : buffers.a;
  const bool transpose_a = problem.transpose_a;
  const bool transpose_b = problem.has_b ? problem.transpose_b : transpose_a;
  const auto call = [&](const auto& routine) {
    for (int64_t i = 0; i < problem.batch; ++i) {
      const int64_t matrix = i * rows * columns * bytes;
      const int64_t scale = problem.scales_each_matrix ? i * bytes : 0;
      cublas::Call(routine, session.handle(), cublas::Operation(transpose_a),
                   cublas::Operation(transpose_b), rows, columns, AnyPointer(buffers.alpha, scale),
                   AnyPointer(buffers.a, matrix), transpose_a ? columns : rows,
                   AnyPointer(buffers.beta, scale), AnyPointer(b, matrix),
                   transpose_b ? columns : rows, AnyPointer(buffers.c, matrix), rows);
    }
  };
  const cublas::Api& api = cublas::Get();
  WithRoutine(problem.type, api.cublasSgeam, api.cublasDgeam, api.cublasCgeam, api.cublasZgeam,
              call);
}

}  // namespace ltblas
