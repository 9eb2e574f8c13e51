// Quantises a batch of row-major matrices to 8 bits, in one or two layouts from one read.

#include "quantize_tiles.cuh"

template <int kIndex>
__device__ void RaiseMaxima(const Tile& tile, const Maxima<kIndex>& found, unsigned* maxima) {
  constexpr Layout kLayout = kLayouts[kIndex];
  if (!kLayout.has_maxima || threadIdx.x / kTile != kIndex) return;
  const int line = threadIdx.x % kTile;
  const Slot slot(kLayout, tile, line);
  if (slot.is_first_in_tile) atomicMax(maxima + slot.index, found.OfLine(line));
}

// This is the first pass, for blocks that span tiles. The maxima must start as zeros.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    ltblas_find_maxima(const char* x, int rows, int columns, const float* first_weights,
                       const float* second_weights, unsigned* first_maxima,
                       unsigned* second_maxima) {
  __shared__ Maxima<0> first;
  __shared__ Maxima<kLast> second;
  const Tile tile(blockIdx.x, rows, columns);
  const TilePatch patch(x, tile);
  if constexpr (kLayouts[0].has_maxima) first.Find({patch, first_weights, tile});
  if constexpr (kLast && kLayouts[kLast].has_maxima) second.Find({patch, second_weights, tile});
  __syncthreads();
  RaiseMaxima(tile, first, first_maxima);
  if constexpr (kLast) RaiseMaxima(tile, second, second_maxima);
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    ltblas_quantize(const char* x, int rows, int columns, const float* first_weights,
                    const float* second_weights, const unsigned* first_maxima,
                    const unsigned* second_maxima, char* first_values, char* second_values,
                    float* first_scales, float* second_scales) {
  __shared__ Maxima<0> first;
  __shared__ Maxima<kLast> second;
  __shared__ float inverses[kLayoutCount][kTile];
  // Blocks run backwards, since the end of x was touched last, and so is still in L2.
  const Tile tile(gridDim.x - 1 - blockIdx.x, rows, columns);
  const TilePatch patch(x, tile);
  const Weighted<0> for_first(patch, first_weights, tile);
  const Weighted<kLast> for_second(patch, kLast ? second_weights : first_weights, tile);
  if constexpr (!kLayouts[0].has_maxima) first.Find(for_first);
  if constexpr (kLast && !kLayouts[kLast].has_maxima) second.Find(for_second);
  if constexpr (!kLayouts[0].has_maxima || !kLayouts[kLast].has_maxima) __syncthreads();
  WriteScales(tile, first, first_maxima, first_scales, inverses[0]);
  if constexpr (kLast) WriteScales(tile, second, second_maxima, second_scales, inverses[kLast]);
  __syncthreads();
  WriteValues<0>(tile, for_first, inverses[0], first_values);
  if constexpr (kLast) WriteValues<kLast>(tile, for_second, inverses[kLast], second_values);
}
