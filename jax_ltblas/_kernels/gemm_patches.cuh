// What the GEMM's core and its epilogues share.
#pragma once

#include "hopper.cuh"
#include "results.cuh"
#include "wgmma.cuh"

constexpr int kWarpgroup = 128, kMultipliers = 2, kMultiplyingWarps = 4 * kMultipliers;
constexpr int kWarpRows = 16;
// The slabs of 64 rows alternate between a cluster's blocks, so a short tile loads them evenly.
constexpr int kSlabDistance = kBox * CLUSTER_M;

// The rows and columns that a warp has of one result matrix.
struct Patch {
  int matrix, row, row_end, column;
};

// Stores 16×16 results of 16 bits. A lane gives the address of row lane % 16, column lane / 16 * 8.
__device__ __forceinline__ void StoreSquare(void* own, const unsigned* words) {
  asm volatile(
      "stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(SharedAddress(own)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}
