#include "plans/getri_plan.h"

#include "base/arithmetic.h"
#include "base/per_device.h"
#include "kernels/sources.h"
#include "plans/kernel_module.h"
#include "plans/routines.h"

namespace ltblas {
namespace {

constexpr unsigned kThreads = 256;

// A copy from the host would synchronise, and could not be part of a CUDA graph.
class PointerKernel {
 public:
  void Launch(void* pointers, const void* base, int64_t stride, int32_t count,
              driver::CUstream stream) const {
    const Grid grid{static_cast<unsigned>(CeilingOf(count, kThreads)), kThreads};
    LaunchKernel(function_, grid, stream, pointers, base, stride, count);
  }

 private:
  driver::CUfunction function_ = KernelModule::OfPtx(kPointersSource).Find("ltblas_pointers");
};

}  // namespace

void LaunchGetri(int device, const cublas::Session& session, const InverseProblem& problem,
                 const InverseBuffers& buffers, const GetriScratch& scratch,
                 driver::CUstream stream) {
  const int32_t batch = Narrow<int32_t>(problem.batch, "batch"), order = problem.order;
  if (batch == 0) return;
  const AnyPointer factors(scratch.pointers), inverses(scratch.pointers, batch * sizeof(void*));
  const int64_t stride = problem.order * problem.order * TraitsOf(problem.type).bytes;
  const PointerKernel& pointers = PerDevice<PointerKernel>(device);
  pointers.Launch(factors, buffers.a, stride, batch, stream);
  pointers.Launch(inverses, buffers.inverse, stride, batch, stream);

  const cublas::Api& api = cublas::Get();
  const AnyPointer pivots(scratch.pivots), info(buffers.info);
  WithRoutine(problem.type, api.cublasSgetrfBatched, api.cublasDgetrfBatched,
              api.cublasCgetrfBatched, api.cublasZgetrfBatched, [&](const auto& getrf) {
                cublas::Call(getrf, session.handle(), order, factors, order, pivots, info, batch);
              });
  WithRoutine(problem.type, api.cublasSgetriBatched, api.cublasDgetriBatched,
              api.cublasCgetriBatched, api.cublasZgetriBatched, [&](const auto& getri) {
                cublas::Call(getri, session.handle(), order, factors, order, pivots, inverses,
                             order, AnyPointer(scratch.second_info), batch);
              });
}

}  // namespace ltblas
