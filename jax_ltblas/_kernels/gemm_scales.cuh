// Brings the scales of 8-bit operands into the GEMM's stages.
//
// The host defines how many lines and terms share a scale: A_LINES, A_TERMS, B_LINES and B_TERMS,
// with zero for all. Terms come in whole stages. Scales are [matrices, lines, terms], or with one
// line to a scale, [matrices, terms, lines]. SCALE_SLOTS is STAGES, or may be one if no scale
// varies along K and a tile fills the ring, as two tiles' last stages are then never in it
// together.
#pragma once

#include "gemm_patches.cuh"
#include "gemm_schedules.cuh"

static_assert(A_TERMS % kBoxDepth == 0 && B_TERMS % kBoxDepth == 0 && K_PARTS == 1);
// Each box of B then has one scale in a stage.
constexpr bool kScalesBoxes = B_TERMS && B_LINES % kBox == 0,
               kScalesColumns = B_TERMS && !kScalesBoxes;
constexpr int kPartColumns = TILE_N / B_PARTS;

template <int kLines, int kTerms>
__device__ inline const float* ScaleOf(const float* scales, int matrix, int line, int lines,
                                       int term, int terms) {
  const auto block = [](unsigned index, unsigned extent) { return extent ? index / extent : 0; };
  const long long down = block(lines - 1, kLines) + 1, deep = block(terms - 1, kTerms) + 1;
  const unsigned i = block(min(line, lines - 1), kLines), j = block(term, kTerms);
  return scales + matrix * down * deep + (kLines == 1 ? j * down + i : i * deep + j);
}

// A scale that does not vary along K comes only with a tile's last stage.
struct alignas(16) StagedScales {
  __device__ __forceinline__ void Load(const float* const (&scales)[3], const Problem& problem,
                                       const Tile& tile, int done) {
    const int lane = threadIdx.x % 32, term = tile.first_term + done;
    const bool is_last = done + kBoxDepth >= tile.depth;
    if (A_TERMS || is_last) {
#pragma unroll
      for (int i = 0; i < kMultipliers * kBox; i += 32) {
        const int row = tile.row + i / kBox * kSlabDistance + i % kBox + lane;
        CopyWord(a + i + lane, ScaleOf<A_LINES, A_TERMS>(scales[0], tile.a_matrix, row, problem.m,
                                                         term, problem.k));
      }
    }
    const auto scale_of = [&](int place) {
      return ScaleOf<B_LINES, B_TERMS>(place < kPartColumns ? scales[1] : scales[2], tile.b_matrix,
                                       tile.column + place % kPartColumns, problem.n, term,
                                       problem.k);
    };
    if (kScalesBoxes) {
      if (lane < TILE_N / kBox) CopyWord(b + lane, scale_of(lane * kBox));
    } else if (B_TERMS || is_last) {
#pragma unroll
      for (int i = 0; i < TILE_N; i += 32) CopyWord(b + i + lane, scale_of(i + lane));
    }
  }

  // These give the scales of a thread's two rows, and of its two columns among the jth eight.
  __device__ float2 OfRows() const {
    const int row = (threadIdx.x - kWarpgroup) / 32 * kWarpRows + threadIdx.x % 32 / 4;
    return {a[row], a[row + 8]};
  }
  __device__ float2 OfColumns(int j) const {
    return *reinterpret_cast<const float2*>(b + 8 * j + threadIdx.x % 4 * 2);
  }

  float a[kMultipliers * kBox], b[kScalesBoxes ? 4 : TILE_N];
};
