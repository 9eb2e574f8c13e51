// Quantises rows of tokens for a backward pass, in tiles that each keep to one group's tokens.
//
// The first layout has blocks along each token. The second is transposed, with each tile in 128
// places of its own, so that no block spans two groups. With SLOPES, the arrays that it quantises
// are an MLP's hidden values and the cotangents of its SLOPES pre-activations. It makes those from
// the pre-activations and from the hidden values' cotangent, which is `x`.

#include "quantize_tiles.cuh"
#include "results.cuh"

constexpr int kArrays = 1 + SLOPES;

struct Copies {
  const float* weights;
  // Without these, there is no first layout.
  char* values;
  float* scales;
  char* transposed_values;
  float* transposed_scales;
};

// Makes the hidden values, or for `kArray` from one up, a pre-activation's cotangent.
template <int kArray>
__device__ __forceinline__ Patch Made(const char* x, const char* first, const char* second,
                                      const Tile& tile) {
  constexpr bool kIsGated = SLOPES > 1;
  const TilePatch activated(first, tile), cotangent(x, tile), factor(kIsGated ? second : x, tile);
  Patch made;
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    float row[kPatch];
#pragma unroll
    for (int j = 0; j < kPatch; ++j) {
      const float before = activated.At(i, j), times = kIsGated && kArray < 2 ? factor.At(i, j) : 1;
      const float given = kArray > 0 ? cotangent.At(i, j) : 1;
      row[j] = kArray == 1 ? BACK_THROUGH_ACTIVATION(before, given * times)
                           : ACTIVATION(before) * given * times;
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) made.words[i][w] = Word(row + w * kPerWord);
  }
  return made;
}

extern "C" __global__ void __launch_bounds__(kThreads, SLOPES ? kBlocksPerMultiprocessor - 1
                                                              : kBlocksPerMultiprocessor)
    ltblas_quantize_tokens(const char* x, const char* first, const char* second, const int* starts,
                           const int* ends, const float* weights, const float* slope_weights,
                           char* values, float* scales, char* transposed, float* transposed_scales,
                           char* first_values, float* first_scales, char* first_transposed,
                           float* first_transposed_scales, char* second_values,
                           float* second_scales, char* second_transposed,
                           float* second_transposed_scales, int rows, int columns, int tiles) {
  __shared__ Maxima<0> by_token;
  __shared__ Maxima<1> by_feature;
  __shared__ float inverses[2][kTile];
  // Neighbouring blocks make the arrays of one tile, so all but one find their operands in L2.
  const int array = blockIdx.x % kArrays;
  const Tile padded(blockIdx.x / kArrays, tiles * kTile, columns);
  Tile tile = padded;
  tile.rows = rows, tile.row = starts[padded.row / kTile], tile.row_end = ends[padded.row / kTile];

  Patch patch;
  Copies copies{weights, values, scales, transposed, transposed_scales};
  if (!SLOPES) {
    patch = TilePatch(x, tile);
  } else if (array == 0) {
    patch = Made<0>(x, first, second, tile);
  } else if (SLOPES == 1 || array == 1) {
    patch = Made<1>(x, first, second, tile);
    copies = {slope_weights, first_values, first_scales, first_transposed, first_transposed_scales};
  } else {
    patch = Made<2>(x, first, second, tile);
    copies = {slope_weights, second_values, second_scales, second_transposed,
              second_transposed_scales};
  }
  const Weighted<0> plain(patch, nullptr, tile);
  const Weighted<1> weighted(patch, copies.weights, padded);
  if (copies.values) by_token.Find(plain);
  by_feature.Find(weighted);
  __syncthreads();
  if (copies.values) WriteScales(tile, by_token, nullptr, copies.scales, inverses[0]);
  WriteScales(padded, by_feature, nullptr, copies.transposed_scales, inverses[1]);
  __syncthreads();
  if (copies.values) WriteValues<0>(tile, plain, inverses[0], copies.values);
  WriteValues<1>(padded, weighted, inverses[1], copies.transposed_values);
}
