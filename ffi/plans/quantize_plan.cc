#include "plans/quantize_plan.h"

#include <limits>
#include <memory>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/lru_cache.h"
#include "base/per_device.h"
#include "kernels/sources.h"
#include "plans/kernel_module.h"

namespace ltblas {
namespace {

constexpr unsigned kTileThreads = 256, kWarp = 32;

struct Kernels {
  Kernels(const KernelModule& module, bool holds_rows)
      : find_maxima(holds_rows ? nullptr : module.Find("ltblas_find_maxima")),
        quantize(module.Find(holds_rows ? "ltblas_quantize_rows" : "ltblas_quantize")) {}

  const driver::CUfunction find_maxima, quantize;
};

// Modules are never unloaded, so forgetting one would free nothing.
std::shared_ptr<Kernels> KernelsFor(int device, const QuantizeVariant& variant) {
  return PerDevice<LruCache<QuantizeVariant, Kernels>>(device, std::numeric_limits<size_t>::max())
      .GetOrMake(variant, [&] {
        return std::make_shared<Kernels>(KernelModule(QuantizeSource(variant)),
                                         variant.HoldsRows());
      });
}

template <typename... Arrays>
void LaunchOnTiles(driver::CUfunction kernel, const QuantizeProblem& problem,
                   driver::CUstream stream, const void* x, Arrays*... arrays) {
  LaunchKernel(kernel, {static_cast<unsigned>(problem.tiles()), kTileThreads}, stream, x,
               static_cast<int32_t>(problem.rows), static_cast<int32_t>(problem.columns),
               arrays...);
}

void LaunchOnRows(driver::CUfunction kernel, const QuantizeProblem& problem,
                  driver::CUstream stream, const QuantizeBuffers& buffers) {
  const auto rows = static_cast<unsigned>(problem.Scales(problem.variant.first));
  const auto warps =
      static_cast<unsigned>(CeilingOf(problem.columns, kWarp * kRowElementsPerThread));
  LaunchKernel(kernel, {rows, warps * kWarp}, stream, buffers.x,
               static_cast<int32_t>(problem.columns), buffers.values[0], buffers.scales[0]);
}

}  // namespace

std::string QuantizeSource(const QuantizeVariant& variant) {
  return variant.Definitions() + kEightBitsSource +
         (variant.HoldsRows() ? kQuantizeRowsSource : kQuantizeTilesSource);
}

void LaunchFindMaxima(int device, const QuantizeProblem& problem, const void* x,
                      const void* const (&weights)[2], void* const (&maxima)[2],
                      driver::CUstream stream) {
  Require(!problem.variant.HoldsRows(), "its layout has no maxima");
  // A call may come during graph capture.
  const driver::RelaxedCapture relaxed;
  const auto kernels = KernelsFor(device, problem.variant);
  for (int i = 0; i < problem.variant.layout_count(); ++i) {
    if (!maxima[i]) continue;
    const size_t bytes = problem.Scales(problem.variant.layout(i)) * sizeof(float);
    driver::Call(driver::Get().cuMemsetD8Async, driver::Address(maxima[i]), 0, bytes, stream);
  }
  LaunchOnTiles(kernels->find_maxima, problem, stream, x, weights[0], weights[1], maxima[0],
                maxima[1]);
}

void LaunchQuantize(int device, const QuantizeProblem& problem, const QuantizeBuffers& buffers,
                    driver::CUstream stream) {
  const driver::RelaxedCapture relaxed;
  const driver::CUfunction kernel = KernelsFor(device, problem.variant)->quantize;
  if (problem.variant.HoldsRows()) return LaunchOnRows(kernel, problem, stream, buffers);
  const auto& [x, weights, maxima, values, scales] = buffers;
  LaunchOnTiles(kernel, problem, stream, x, weights[0], weights[1], maxima[0], maxima[1], values[0],
                values[1], scales[0], scales[1]);
}

}  // namespace ltblas
