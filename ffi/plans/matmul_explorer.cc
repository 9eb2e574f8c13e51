#include "plans/matmul_explorer.h"

#include <algorithm>
#include <array>
#include <bit>

namespace ltblas {
namespace {

using namespace cublaslt;

// A refusal costs a microsecond or two, and most draws of a tile or a cluster shape get one.
constexpr int kDrawsPerMove = 300;
// A tile that changes the number of waves by more is much too large or too small.
constexpr float kMaxWavesRatio = 2.1f;
// Splitting K helps only a product that leaves the card idle.
constexpr float kMaxWavesToSplit = 2;
constexpr auto kSplits = std::to_array({1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128});

bool HasSimilarWaves(const MatmulAlgorithm& child, const MatmulAlgorithm& parent) {
  const auto [fewer, more] = std::minmax(child.waves, parent.waves);
  // Some algorithms report none.
  return fewer <= 0 || more <= kMaxWavesRatio * fewer;
}

}  // namespace

MatmulExplorer::MatmulExplorer(const MatmulDescriptors& descriptors, size_t workspace_bytes)
    : descriptors_(descriptors), workspace_bytes_(workspace_bytes) {}

bool MatmulExplorer::MarkVisited(const MatmulConfiguration& configuration) {
  return visited_.insert(configuration).second;
}

std::optional<MatmulAlgorithm> MatmulExplorer::ProposeNear(const MatmulAlgorithm& parent,
                                                           bool any_unit) {
  const bool may_split = parent.waves < kMaxWavesToSplit;
  // In the order of Move.
  std::discrete_distribution<int> moves{6, 1, 3, 3, may_split ? 3.0 : 0.0, 0.5, 1};
  const auto first = static_cast<Move>(moves(random_));
  // Some gains need two changes at once, such as a larger tile with a split K.
  const std::optional<Move> second =
      Below(3) == 0 ? std::optional(static_cast<Move>(moves(random_))) : std::nullopt;
  const bool keeps_tensor_cores =
      !any_unit && CapabilitiesOf(parent.configuration[CUBLASLT_ALGO_CONFIG_ID]).uses_tensor_cores;

  for (int draw = 0; draw < kDrawsPerMove; ++draw) {
    MatmulConfiguration configuration = parent.configuration;
    Apply(first, configuration);
    if (second) Apply(*second, configuration);
    if (visited_.contains(configuration)) continue;
    const MatmulCapabilities& family = CapabilitiesOf(configuration[CUBLASLT_ALGO_CONFIG_ID]);
    if (keeps_tensor_cores && !family.uses_tensor_cores) continue;
    MatmulAlgorithm child = descriptors_.Build(configuration, workspace_bytes_);
    if (!child.refusal.empty()) continue;
    // Older algorithms count each part of a split K as a wave.
    const bool splits_alike = configuration[CUBLASLT_ALGO_CONFIG_SPLITK_NUM] ==
                              parent.configuration[CUBLASLT_ALGO_CONFIG_SPLITK_NUM];
    const bool keeps_tile = configuration[CUBLASLT_ALGO_CONFIG_TILE_ID] ==
                            parent.configuration[CUBLASLT_ALGO_CONFIG_TILE_ID];
    if (HasSimilarWaves(child, parent) || (keeps_tile && !splits_alike)) {
      visited_.insert(configuration);
      return child;
    }
  }
  return std::nullopt;
}

void MatmulExplorer::Apply(Move move, MatmulConfiguration& configuration) {
  const MatmulCapabilities& family = CapabilitiesOf(configuration[CUBLASLT_ALGO_CONFIG_ID]);
  const auto one_of = [&](const auto& values) {
    return values.empty() ? 0 : static_cast<int32_t>(values[Below(values.size())]);
  };
  switch (move) {
    case Move::kTile:
      configuration[CUBLASLT_ALGO_CONFIG_TILE_ID] = one_of(family.tiles);
      break;
    case Move::kStages:
      configuration[CUBLASLT_ALGO_CONFIG_STAGES_ID] = one_of(family.stages);
      break;
    case Move::kCluster: {
      // No capability lists the shapes that an algorithm has. The enumeration skips 1.
      const int32_t shape = Below(CUBLASLT_CLUSTER_SHAPE_1x15x1 + 1);
      configuration[CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID] = shape == 1 ? 0 : shape;
      break;
    }
    case Move::kCustomOption:
      configuration[CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION] =
          Below(size_t{family.max_custom_option} + 1);
      break;
    case Move::kSwizzle:
      configuration[CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING] = family.swizzles ? Below(2) : 0;
      break;
    case Move::kSplit: {
      // One bit of the mask. If the algorithm lacks it, K stays whole.
      const uint32_t scheme =
          family.reduction_schemes & (1u << Below(std::bit_width(family.reduction_schemes | 1)));
      int32_t& split = configuration[CUBLASLT_ALGO_CONFIG_SPLITK_NUM];
      const int step = std::ranges::lower_bound(kSplits, split) - kSplits.begin();
      const int nearby = std::clamp<int>(step - 3 + int(Below(7)), 0, kSplits.size() - 1);
      split = scheme ? kSplits[nearby] : 1;
      configuration[CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME] = split > 1 ? scheme : 0;
      break;
    }
    case Move::kId:
      if (ids_.empty()) ids_ = descriptors_.AlgorithmIds();
      configuration = {};
      configuration[CUBLASLT_ALGO_CONFIG_ID] = one_of(ids_);
      configuration[CUBLASLT_ALGO_CONFIG_SPLITK_NUM] = 1;
      for (Move each : {Move::kTile, Move::kStages, Move::kCustomOption})
        Apply(each, configuration);
      break;
  }
}

const MatmulCapabilities& MatmulExplorer::CapabilitiesOf(int id) {
  auto found = capabilities_.find(id);
  if (found == capabilities_.end()) {
    found = capabilities_.emplace(id, descriptors_.CapabilitiesOf(id)).first;
  }
  return found->second;
}

}  // namespace ltblas
