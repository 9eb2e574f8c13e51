#include "plans/sparse_plan.h"

#include "base/lru_cache.h"
#include "base/per_device.h"
#include "plans/routines.h"
#include "vendor/driver.h"

namespace ltblas {
namespace {

constexpr size_t kPlansPerDevice = 1024;

void RequireSizes(CompressionBytes given, CompressionBytes needed) {
  Require(given.compressed == needed.compressed, "a compressed weight has ", given.compressed,
          " bytes, not ", needed.compressed);
  Require(given.scratch >= needed.scratch, "the workspace has ", given.scratch, " bytes but needs ",
          needed.scratch);
}

}  // namespace

LockedSparsePlan::LockedSparsePlan(int device, const SparseProblem& problem)
    : locked_(cusparselt::LockHandle(device)),
      plan_(PerDevice<LruCache<SparseProblem, SparsePlan>>(device, kPlansPerDevice)
                .GetOrMake(problem,
                           [&] { return std::make_shared<SparsePlan>(locked_.handle, problem); })) {
}

CompressionBytes CheckCompression(int device, const SparseWeight& weight) {
  weight.Validate();
  const driver::PrimaryContext context(device);
  const auto [lock, handle] = cusparselt::LockHandle(device);
  const WeightDescriptor descriptor(handle, weight);
  return {descriptor.compressed_bytes(), descriptor.scratch_bytes()};
}

size_t CheckSparseWorkspace(int device, const SparseProblem& problem,
                            std::optional<int> configuration) {
  problem.Validate();
  const driver::PrimaryContext context(device);
  return LockedSparsePlan(device, problem)->Configure(configuration);
}

void LaunchCompress(int device, const SparseWeight& weight, const void* dense, void* compressed,
                    void* scratch, CompressionBytes given, driver::CUstream stream) {
  // A call may come during graph capture.
  const driver::RelaxedCapture relaxed;
  const auto [lock, handle] = cusparselt::LockHandle(device);
  const WeightDescriptor descriptor(handle, weight);
  RequireSizes(given, {descriptor.compressed_bytes(), descriptor.scratch_bytes()});
  // A checkpoint will hold any bytes that the library leaves alone.
  driver::Call(driver::Get().cuMemsetD8Async, driver::Address(compressed), 0,
               weight.batch * given.compressed, stream);
  const int64_t dense_bytes = weight.dense_elements() * TraitsOf(weight.type).bytes;
  for (int64_t i = 0; i < weight.batch; ++i) {
    descriptor.Compress(AnyPointer(dense, i * dense_bytes),
                        AnyPointer(compressed, i * given.compressed), scratch, stream);
  }
}

void LaunchSparseMatmul(int device, const SparseProblem& problem, std::optional<int> configuration,
                        const SparseBuffers& buffers, CompressionBytes given,
                        driver::CUstream stream) {
  const driver::RelaxedCapture relaxed;
  const LockedSparsePlan plan(device, problem);
  RequireSizes(given, {plan->weight().compressed_bytes(), plan->Configure(configuration)});
  for (int64_t i = 0; i < problem.weight.batch; ++i) {
    plan->Launch(buffers.OfMatrix(problem, given.compressed, i), stream);
  }
}

}  // namespace ltblas
