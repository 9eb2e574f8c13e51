#include "plans/matmul_search.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <random>

#include "base/arithmetic.h"
#include "plans/random_fill.h"
#include "plans/statistics.h"
#include "vendor/driver.h"

namespace ltblas {
namespace {

constexpr int kMaxRounds = 7;
constexpr std::chrono::milliseconds kTimeBudget(150);
// A sample aims to last this long, so that the events' own cost does not decide it.
constexpr double kSampleMicroseconds = 400;
constexpr size_t kMaxLaunchesPerSample = 8;
// A candidate this much slower than the leader gets no further samples.
constexpr double kHopelessRatio = 1.3;

double Median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[(samples.size() - 1) / 2];
}

// Owns what timing needs: operands in several copies, a buffer that evicts L2, and two events.
class Stopwatch {
 public:
  Stopwatch(int device, const MatmulProblem& problem, size_t workspace_bytes,
            const AllocateScratch& allocate, driver::CUstream stream)
      : descriptors_(device, problem, MatmulAlignment::Of(problem, MatmulBuffers{})),
        stream_(stream),
        alpha_(1, problem.scale_type()),
        beta_(problem.has_addend ? 1 : 0, problem.scale_type()),
        eviction_bytes_(AlignUp(2 * driver::L2CacheBytes())),
        eviction_(allocate(eviction_bytes_)) {
    const auto bytes = [&](const MatrixLayout& matrix, ElementType type) {
      return AlignUp(MultiplyAdd(matrix.Span(problem.batch), TraitsOf(type).bytes, 0));
    };
    const ElementType in = problem.input_type, out = problem.output_type;
    const size_t set_bytes = bytes(problem.a, in) + bytes(problem.b, in) + bytes(problem.d, out);
    operands_.resize(std::min(eviction_bytes_ / set_bytes + 1, kMaxLaunchesPerSample));

    const auto provide = [&](auto member, const MatrixLayout& matrix, ElementType type) {
      const size_t each = bytes(matrix, type);
      auto* memory = static_cast<std::byte*>(allocate(each * operands_.size()));
      FillRandom(memory, each * operands_.size(), type, stream);
      for (size_t i = 0; i < operands_.size(); ++i) operands_[i].*member = memory + i * each;
    };
    provide(&MatmulBuffers::a, problem.a, in);
    provide(&MatmulBuffers::b, problem.b, in);
    provide(&MatmulBuffers::d, problem.d, out);
    if (problem.has_addend) provide(&MatmulBuffers::addend, problem.d, out);
    if (problem.has_bias) provide(&MatmulBuffers::bias, problem.bias(), out);
    if (problem.keeps_preactivation) provide(&MatmulBuffers::preactivation, problem.d, out);

    const auto place = [&](const HostScale& scale) -> const void* {
      if (!problem.scales_on_device) return scale.data();
      void* memory = allocate(kMaxAlignment);
      driver::Upload(memory, scale.data(), TraitsOf(problem.scale_type()).bytes, stream);
      return memory;
    };
    const void* alpha = place(alpha_);
    const void* beta = place(beta_);
    void* workspace = workspace_bytes > 0 ? allocate(workspace_bytes) : nullptr;
    for (MatmulBuffers& buffers : operands_) {
      buffers.alpha = alpha;
      buffers.beta = beta;
      buffers.workspace = workspace;
    }
  }

  void Launch(const MatmulAlgorithm& algorithm) {
    MatmulBuffers buffers = operands_[launches_++ % operands_.size()];
    buffers.workspace_bytes = algorithm.workspace_bytes;
    descriptors_.Launch(algorithm.configuration, buffers, stream_);
  }

  // Microseconds a launch.
  double Sample(const MatmulAlgorithm& algorithm, size_t launches) {
    const driver::Api& api = driver::Get();
    // This also keeps the device busy while the host enqueues the launches.
    driver::Call(api.cuMemsetD32Async, driver::Address(eviction_), 0u, eviction_bytes_ / 4,
                 stream_);
    driver::Call(api.cuEventRecord, start_.get(), stream_);
    for (size_t i = 0; i < launches; ++i) Launch(algorithm);
    driver::Call(api.cuEventRecord, stop_.get(), stream_);
    driver::Call(api.cuEventSynchronize, stop_.get());
    float milliseconds = 0;
    driver::Call(api.cuEventElapsedTime, &milliseconds, start_.get(), stop_.get());
    return 1000.0 * milliseconds / launches;
  }

 private:
  MatmulDescriptors descriptors_;
  const driver::CUstream stream_;
  const HostScale alpha_, beta_;
  const size_t eviction_bytes_;
  void* const eviction_;
  std::vector<MatmulBuffers> operands_;
  size_t launches_ = 0;
  const driver::OwnedEvent start_ = driver::MakeEvent(), stop_ = driver::MakeEvent();
};

struct Contender {
  MatmulTrial* trial;
  std::vector<double> samples;
};

// A first launch loads the kernel, and shows whether it runs at all.
std::vector<Contender> WarmUp(Stopwatch& stopwatch, std::vector<MatmulTrial>& trials) {
  std::vector<Contender> contenders;
  for (MatmulTrial& trial : trials) {
    try {
      stopwatch.Launch(trial.algorithm);
      contenders.push_back({&trial, {}});
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kOutOfMemory) throw;
      trial.failure = error.what();
    }
  }
  return contenders;
}

// Takes one more sample of each contender, and returns the leader's time.
double RunRound(Stopwatch& stopwatch, std::vector<Contender>& contenders, size_t launches) {
  double best = INFINITY;
  for (auto& [trial, samples] : contenders) {
    samples.push_back(stopwatch.Sample(trial->algorithm, launches));
    trial->microseconds = Median(samples);
    best = std::min(best, trial->microseconds);
  }
  return best;
}

}  // namespace

std::vector<MatmulTrial> ListMatmulTrials(int device, const MatmulProblem& problem,
                                          size_t workspace_bytes) {
  const MatmulDescriptors descriptors(device, problem,
                                      MatmulAlignment::Of(problem, MatmulBuffers{}));
  std::vector<MatmulTrial> trials;
  for (const MatmulAlgorithm& algorithm : descriptors.Suggest(workspace_bytes)) {
    trials.push_back({algorithm, 0, ""});
  }
  return trials;
}

void TimeMatmulTrials(int device, const MatmulProblem& problem, std::vector<MatmulTrial>& trials,
                      const AllocateScratch& allocate, driver::CUstream stream) {
  ++statistics.searches;
  size_t workspace_bytes = 0;
  for (const MatmulTrial& trial : trials) {
    workspace_bytes = std::max(workspace_bytes, trial.algorithm.workspace_bytes);
  }
  Stopwatch stopwatch(device, problem, workspace_bytes, allocate, stream);
  std::vector<Contender> contenders = WarmUp(stopwatch, trials);
  if (contenders.empty()) return;

  const auto deadline = std::chrono::steady_clock::now() + kTimeBudget;
  const double estimate = RunRound(stopwatch, contenders, 1);
  const auto launches = static_cast<size_t>(
      std::clamp<double>(kSampleMicroseconds / estimate, 1, kMaxLaunchesPerSample));
  if (launches > 1) {
    for (Contender& contender : contenders) contender.samples.clear();
  }

  std::mt19937 order;
  for (int round = 0; round < kMaxRounds && contenders.size() > 1; ++round) {
    if (std::chrono::steady_clock::now() > deadline) break;
    // Shuffled, so that a drifting clock favours nobody.
    std::shuffle(contenders.begin(), contenders.end(), order);
    const double best = RunRound(stopwatch, contenders, launches);
    std::erase_if(contenders, [&](const Contender& contender) {
      return contender.samples.size() > 1 && contender.trial->microseconds > kHopelessRatio * best;
    });
  }
}

}  // namespace ltblas
