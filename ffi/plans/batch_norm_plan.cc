#include "plans/batch_norm_plan.h"

#include <memory>
#include <optional>
#include <string_view>

#include "base/lru_cache.h"
#include "base/per_device.h"
#include "plans/statistics.h"
#include "vendor/driver.h"

namespace ltblas {
namespace {

constexpr size_t kPlansPerDevice = 1024;

// Used only under the lock of its device's handle.
struct Plan {
  explicit Plan(const BatchNormProblem& problem) : descriptors(problem) {}

  // Inference never asks, since cuDNN may refuse to train on its problem.
  const BatchNormSpaces& Spaces(cudnn::cudnnHandle_t handle) {
    if (!spaces) spaces = descriptors.Spaces(handle);
    return *spaces;
  }

  const BatchNormDescriptors descriptors;
  std::optional<BatchNormSpaces> spaces;
  const CountedPlan counted;
};

template <typename Launch>
void WithPlan(int device, const BatchNormProblem& problem, driver::CUstream stream, Launch launch) {
  // A call may come during graph capture, and cuDNN sets itself up lazily.
  const driver::RelaxedCapture relaxed;
  const auto plan =
      PerDevice<LruCache<BatchNormProblem, Plan>>(device, kPlansPerDevice).GetOrMake(problem, [&] {
        return std::make_shared<Plan>(problem);
      });
  const cudnn::LockedHandle locked = cudnn::LockHandle(device);
  cudnn::Call(cudnn::Get().cudnnSetStream, locked.handle, stream);
  launch(*plan, locked.handle);
}

// Given too little, cuDNN can take another kernel, which would leave the reserve space unwritten.
std::span<std::byte> Exactly(size_t bytes, std::span<std::byte> space, std::string_view name) {
  Require(space.size() >= bytes, "the ", name, " has ", space.size(), " bytes but cuDNN needs ",
          bytes, "; lower the program again with this GPU and cuDNN");
  return bytes ? space.first(bytes) : std::span<std::byte>();
}

}  // namespace

BatchNormSpaces CheckBatchNorm(int device, const BatchNormProblem& problem) {
  problem.Validate();
  const driver::PrimaryContext context(device);
  const driver::RelaxedCapture relaxed;
  return BatchNormDescriptors(problem).Spaces(cudnn::LockHandle(device).handle);
}

void LaunchBatchNorm(int device, const BatchNormProblem& problem, double epsilon,
                     const BatchNormInference& buffers, driver::CUstream stream) {
  Require(problem.fusion == Fusion::kNone, "inference fuses nothing");
  WithPlan(device, problem, stream, [&](Plan& plan, cudnn::cudnnHandle_t handle) {
    plan.descriptors.Launch(handle, epsilon, buffers);
  });
}

void LaunchBatchNorm(int device, const BatchNormProblem& problem, double epsilon,
                     BatchNormForward buffers, driver::CUstream stream) {
  WithPlan(device, problem, stream, [&](Plan& plan, cudnn::cudnnHandle_t handle) {
    const BatchNormSpaces& spaces = plan.Spaces(handle);
    buffers.reserve = Exactly(spaces.reserve, buffers.reserve, "reserve space");
    buffers.workspace = Exactly(spaces.forward_workspace, buffers.workspace, "workspace");
    // Some kernels multiply the old value by zero, which would keep a NaN.
    driver::Call(driver::Get().cuMemsetD8Async, driver::Address(buffers.unbiased_variance), 0,
                 problem.channels * TraitsOf(problem.channel_type()).bytes, stream);
    plan.descriptors.Launch(handle, epsilon, buffers);
  });
}

void LaunchBatchNorm(int device, const BatchNormProblem& problem, double epsilon,
                     BatchNormBackward buffers, driver::CUstream stream) {
  WithPlan(device, problem, stream, [&](Plan& plan, cudnn::cudnnHandle_t handle) {
    const BatchNormSpaces& spaces = plan.Spaces(handle);
    buffers.reserve = Exactly(spaces.reserve, buffers.reserve, "reserve space");
    buffers.workspace = Exactly(spaces.backward_workspace, buffers.workspace, "workspace");
    plan.descriptors.Launch(handle, epsilon, buffers);
  });
}

}  // namespace ltblas
