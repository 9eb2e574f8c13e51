#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "plans/matmul_descriptors.h"

namespace ltblas {

// Proposes configurations near good ones. An H100 accepts some 100,000 for a product and takes
// milliseconds to load each, so a search can only climb from the heuristic's.
class MatmulExplorer {
 public:
  MatmulExplorer(const MatmulDescriptors& descriptors, size_t workspace_bytes);

  // False if it has been proposed or marked before.
  bool MarkVisited(const MatmulConfiguration& configuration);

  // An unvisited algorithm that the library accepts; none if many draws gave none.
  // `any_unit` allows leaving the tensor cores, which on a large product can cost seconds.
  std::optional<MatmulAlgorithm> ProposeNear(const MatmulAlgorithm& parent, bool any_unit);

 private:
  enum class Move { kTile, kStages, kCluster, kCustomOption, kSplit, kSwizzle, kId };

  void Apply(Move move, MatmulConfiguration& configuration);
  const MatmulCapabilities& CapabilitiesOf(int id);
  size_t Below(size_t limit) { return random_() % limit; }

  const MatmulDescriptors& descriptors_;
  const size_t workspace_bytes_;
  std::vector<int> ids_;
  std::map<int, MatmulCapabilities> capabilities_;
  std::set<MatmulConfiguration> visited_;
  std::mt19937 random_;
};

}  // namespace ltblas
