#include "plans/gemv_plan.h"

#include "plans/cublas_faults.h"
#include "plans/routines.h"

namespace ltblas {

void LaunchGemv(const cublas::Session& session, const GemvProblem& problem,
                const GemvBuffers& buffers) {
  const MatrixLayout &a = problem.a, &x = problem.x, &y = problem.y;
  const int version = cublas::Version(), architecture = driver::Architecture();
  if (MayBeMisaddressed(version, a, problem.input_type)) {
    throw Error(ErrorKind::kUnsupported, "this cuBLAS can misaddress rows of 2 GiB or more");
  }
  const bool overreads =
      MayBeOverread(version, architecture, a) || MayBeOverread(version, architecture, x);
  const int64_t matrices_per_call = overreads ? 1 : problem.batch;
  const int64_t in = TraitsOf(problem.input_type).bytes, out = TraitsOf(problem.output_type).bytes;
  const auto call = [&](const auto& routine) {
    for (int64_t i = 0; i < problem.batch; i += matrices_per_call) {
      cublas::Call(routine, session.handle(), cublas::Operation(problem.transpose), a.rows,
                   a.columns, AnyPointer(buffers.alpha),
                   AnyPointer(buffers.a, i * a.batch_stride * in), a.leading, a.batch_stride,
                   AnyPointer(buffers.x, i * x.batch_stride * in), x.leading, x.batch_stride,
                   AnyPointer(buffers.beta), AnyPointer(buffers.y, i * y.batch_stride * out),
                   y.leading, y.batch_stride, matrices_per_call);
    }
  };
  const cublas::Api& api = cublas::Get();
  const bool widens = problem.output_type != problem.input_type;
  if (problem.input_type == ElementType::kF16) {
    widens ? call(api.cublasHSSgemvStridedBatched) : call(api.cublasHSHgemvStridedBatched);
  } else if (problem.input_type == ElementType::kBF16) {
    widens ? call(api.cublasTSSgemvStridedBatched) : call(api.cublasTSTgemvStridedBatched);
  } else {
    WithRoutine(problem.input_type, api.cublasSgemvStridedBatched, api.cublasDgemvStridedBatched,
                api.cublasCgemvStridedBatched, api.cublasZgemvStridedBatched, call);
  }
}

}  // namespace ltblas
