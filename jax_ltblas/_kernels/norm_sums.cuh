// A normalisation's sums. Each has a `Merge`, in which kParts neighbouring threads add up `count`
// of them in a fixed order, and all get the same bits.
#pragma once

constexpr int PartsFor(int most) { return most < 2 ? 1 : 2 * PartsFor(most / 2); }
constexpr int kParts = PartsFor(THREADS / TILE);
static_assert(TILE <= THREADS);

// Every thread of the block must call this.
__device__ inline void SumOverParts(float& first, float& second) {
#pragma unroll
  for (int distance = 1; distance < kParts && distance < 32; distance *= 2) {
    first += __shfl_xor_sync(~0u, first, distance);
    second += __shfl_xor_sync(~0u, second, distance);
  }
  if constexpr (kParts > 32) {
    __shared__ float by_warp[THREADS / 32][2];
    __syncthreads();
    if (threadIdx.x % 32 == 0)
      by_warp[threadIdx.x / 32][0] = first, by_warp[threadIdx.x / 32][1] = second;
    __syncthreads();
    const auto* const own = by_warp + threadIdx.x / kParts * (kParts / 32);
    first = second = 0;
#pragma unroll
    for (int i = 0; i < kParts / 32; ++i) first += own[i][0], second += own[i][1];
  }
}

// The sums of values' distances from a pivot. It stays near their mean, so nothing cancels.
struct alignas(16) Spread {
  __device__ void Add(float value) {
    const float distance = value - pivot;
    count += 1, sum += distance, squares = fmaf(distance, distance, squares);
  }

  // This holds for any pivot, so the rounding of a mean costs no accuracy.
  __device__ Spread About(float other) const {
    const float step = other - pivot, moved = fmaf(-count, step, sum);
    return {count, other, moved, fmaf(-step, sum + moved, squares)};
  }
  __device__ Spread Centred() const { return About(pivot + __fdividef(sum, fmaxf(count, 1))); }

  __device__ float Offset() const { return sum / fmaxf(count, 1); }
  __device__ float Variance() const {
    const float variance = fmaf(-sum, Offset(), squares) / fmaxf(count, 1);
    // A NaN stays a NaN.
    return variance < 0 ? 0 : variance;
  }

  template <typename Get>
  __device__ static Spread Merge(int count, Get get) {
    Spread all{};
#pragma unroll 8
    for (int i = threadIdx.x % kParts; i < count; i += kParts) {
      const Spread each = get(i);
      all.count += each.count, all.pivot += fmaf(each.count, each.pivot, each.sum);
    }
    SumOverParts(all.count, all.pivot);
    all.pivot = __fdividef(all.pivot, fmaxf(all.count, 1));
#pragma unroll 8
    for (int i = threadIdx.x % kParts; i < count; i += kParts) {
      const Spread each = get(i).About(all.pivot);
      all.sum += each.sum, all.squares += each.squares;
    }
    SumOverParts(all.sum, all.squares);
    return all;
  }

  float count, pivot, sum, squares;
};

// The sums of a cotangent, and of its products with the distances from the mean.
struct alignas(8) Pull {
  template <typename Get>
  __device__ static Pull Merge(int count, Get get) {
    Pull all{};
#pragma unroll 8
    for (int i = threadIdx.x % kParts; i < count; i += kParts) {
      const Pull each = get(i);
      all.plain += each.plain, all.weighted += each.weighted;
    }
    SumOverParts(all.plain, all.weighted);
    return all;
  }

  float plain, weighted;
};
