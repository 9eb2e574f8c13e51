#include "plans/matmul_plan.h"

#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "base/lru_cache.h"
#include "base/per_device.h"
#include "plans/matmul_descriptors.h"
#include "plans/statistics.h"
#include "vendor/driver.h"

namespace ltblas {
namespace {

using cublaslt::cublasLtMatmulAlgo_t;

constexpr size_t kPlansPerDevice = 1024;

class Plan {
 public:
  Plan(int device, const MatmulPlanKey& key)
      : descriptors_(device, key.problem, key.alignment), algorithm_(Select(key)) {}

  void Launch(const MatmulBuffers& buffers, driver::CUstream stream) {
    std::lock_guard lock(mutex_);
    descriptors_.Launch(algorithm_, buffers, stream);
  }

 private:
  cublasLtMatmulAlgo_t Select(const MatmulPlanKey& key) const {
    if (key.algorithm) {
      if (std::cmp_equal(cublaslt::Get().cublasLtGetVersion(), key.library_version)) {
        const MatmulAlgorithm chosen = descriptors_.Build(*key.algorithm, key.workspace_bytes);
        if (chosen.refusal.empty()) return chosen.handle;
      }
      ++statistics.algorithms_refused;
    }
    return descriptors_.Suggest(key.workspace_bytes).front().handle;
  }

  std::mutex mutex_;
  MatmulDescriptors descriptors_;
  const cublasLtMatmulAlgo_t algorithm_;
  const CountedPlan counted_;
};

}  // namespace

MatmulPlanKey MatmulPlanKey::Of(const MatmulProblem& problem, const ChosenAlgorithm& chosen,
                                const MatmulBuffers& buffers) {
  MatmulPlanKey key{problem, MatmulAlignment::Of(problem, buffers), buffers.workspace_bytes,
                    chosen.library_version, std::nullopt};
  if (!chosen.configuration.empty()) key.algorithm = ParseConfiguration(chosen.configuration);
  return key;
}

void LaunchMatmul(int device, const MatmulPlanKey& key, const MatmulBuffers& buffers,
                  driver::CUstream stream) {
  // A plan may be built during graph capture, and cuBLASLt sets itself up lazily.
  const driver::RelaxedCapture relaxed;
  PerDevice<LruCache<MatmulPlanKey, Plan>>(device, kPlansPerDevice)
      .GetOrMake(key, [&] { return std::make_shared<Plan>(device, key); })
      ->Launch(buffers, stream);
}

}  // namespace ltblas
