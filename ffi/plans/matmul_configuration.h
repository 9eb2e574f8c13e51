#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "vendor/cublaslt_api.h"

namespace ltblas {

// An algorithm as the values of its public attributes, indexed by
// cublasLtMatmulAlgoConfigAttributes_t. Unlike the opaque struct, it is safe to read from a file.
using MatmulConfiguration =
    std::array<int32_t, cublaslt::CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID + 1>;

// Whether cuBLASLt may leave out the last terms of the sum. It rounds depth / parts down before it
// rounds up to whole blocks, so parts that are whole blocks already leave the remainder to nobody.
bool SplitMayDropTerms(int64_t depth, int32_t parts);

// The text form is the values with a space between each two.
std::string FormatConfiguration(const MatmulConfiguration& configuration);
MatmulConfiguration ParseConfiguration(std::string_view text);

}  // namespace ltblas
