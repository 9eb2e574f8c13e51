// Faults that NVIDIA's release notes list for some versions of cuBLAS and cuBLASLt, as 130100.
// NVIDIA has mended a few patch releases within these ranges. Guarding those costs only speed.
#pragma once

#include <cstdint>
#include <limits>

#include "plans/element_type.h"
#include "plans/matrix_layout.h"

namespace ltblas {

// CUB-9572: this algorithm misaddresses a matrix whose leading dimension has 2^31 bytes or more.
inline constexpr int kMisaddressingAlgorithm = 66;

inline bool MayBeMisaddressed(int64_t version, const MatrixLayout& matrix, ElementType type) {
  return 120603 <= version && version < 130300 &&
         matrix.leading > std::numeric_limits<int32_t>::max() / TraitsOf(type).bytes;
}

// 6040940: on sm_120 and sm_121, a batch reads beyond an operand that it shares by a zero stride.
inline bool MayBeOverread(int64_t version, int architecture, const MatrixLayout& matrix) {
  return 130100 <= version && version < 130700 && architecture / 10 == 12 &&
         matrix.batch_stride == 0;
}

}  // namespace ltblas
