// Reads the PTX that NVRTC writes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ltblas {

// Keeps each ".entry NAME(PARAMETERS)" of the PTX.
std::string EntriesOf(std::string_view ptx);

// A declaration reads as ".param .u64 .ptr .align 1 NAME" or ".param .align 64 .b8 NAME[128]".
int64_t DeclaredBytes(const std::string& declaration);

// Says whether ptxas could compute a wrong address in shared memory from this PTX.
//
// NVRTC 12.9 and 13.0 give such addresses 64 bits. Where several are `base + (x * c) * size`, ptxas
// 12.9 to 13.5 may then use one size for them all, for sm_90 and from -O2 up.
bool MisleadsAssembler(const std::string& ptx);

}  // namespace ltblas
