// A normalisation's sums. Each has a `Merge`, in which kParts neighbouring threads add up `count`
// of them in a fixed order, and all get the same bits.
#pragma once

constexpr int PartsFor(int most) { return most >= 32 ? 32 : most < 2 ? 1 : 2 * PartsFor(most / 2); }
constexpr int kParts = PartsFor(THREADS / TILE);
static_assert(TILE <= THREADS);

__device__ inline float OverParts(float value) {
#pragma unroll
  for (int distance = 1; distance < kParts; distance *= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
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
    all.count = OverParts(all.count);
    all.pivot = __fdividef(OverParts(all.pivot), fmaxf(all.count, 1));
#pragma unroll 8
    for (int i = threadIdx.x % kParts; i < count; i += kParts) {
      const Spread each = get(i).About(all.pivot);
      all.sum += each.sum, all.squares += each.squares;
    }
    return {all.count, all.pivot, OverParts(all.sum), OverParts(all.squares)};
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
    return {OverParts(all.plain), OverParts(all.weighted)};
  }

  float plain, weighted;
};
