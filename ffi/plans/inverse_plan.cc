#include "plans/inverse_plan.h"

#include <limits>
#include <memory>

#include "base/arithmetic.h"
#include "base/lru_cache.h"
#include "base/per_device.h"
#include "kernels/sources.h"
#include "plans/kernel_module.h"

namespace ltblas {
namespace {

// Modules are never unloaded, so forgetting one would free nothing.
driver::CUfunction FunctionFor(int device, const InverseKernel& kernel) {
  using Cache = LruCache<InverseKernel, driver::CUfunction>;
  return *PerDevice<Cache>(device, std::numeric_limits<size_t>::max()).GetOrMake(kernel, [&] {
    const driver::CUfunction function = KernelModule(InverseSource(kernel)).Find("ltblas_inverse");
    driver::Call(driver::Get().cuFuncSetAttribute, function,
                 driver::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes());
    return std::make_shared<driver::CUfunction>(function);
  });
}

}  // namespace

std::string InverseSource(const InverseKernel& kernel) {
  return kernel.Definitions() + kNumbersSource +
         (kernel.group == 1 ? kInverseByThreadSource : kInverseByGroupSource);
}

void LaunchInverse(int device, const InverseProblem& problem, const InverseBuffers& buffers,
                   driver::CUstream stream) {
  const InverseKernel kernel(problem.type, problem.order);
  if (problem.batch == 0) return;
  const int64_t blocks = CeilingOf(problem.batch, kernel.matrices_per_block());
  const Grid grid{static_cast<unsigned>(Narrow<int32_t>(blocks, "blocks")),
                  static_cast<unsigned>(kernel.threads),
                  static_cast<unsigned>(kernel.shared_bytes())};
  // A call may come during graph capture.
  const driver::RelaxedCapture relaxed;
  LaunchKernel(FunctionFor(device, kernel), grid, stream, buffers.a, buffers.inverse, buffers.info,
               problem.batch);
}

}  // namespace ltblas
