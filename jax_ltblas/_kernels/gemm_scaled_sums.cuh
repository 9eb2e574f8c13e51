// Sums a tile of 8-bit operands. gemm.cuh includes this where it needs `Sum`.
//
// Tensor cores keep FP8 sums in fewer bits than f32 has. So they sum only STAGES_PER_SUM stages,
// and the thread adds that to its own sums. One warpgroup does so while the other multiplies.
#pragma once

static_assert(STAGES_PER_SUM == 1 || (PRODUCT_N == TILE_N && !A_TERMS && !B_TERMS));

__device__ __forceinline__ void StartStage(Products& products, const Shared& shared, int stage,
                                           int multiplier, int first_box, bool adds) {
  const unsigned a = SharedAddress(&shared.a[stage][multiplier]);
  const unsigned b = SharedAddress(&shared.b[stage][first_box]);
  BeginProducts();
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice)
    StartProduct<true, true>(products, a, b, slice, adds || slice > 0);
}

// Applies the scales that do not vary along K.
__device__ __forceinline__ void ScaleLines(Sums& sums, const StagedScales& scales) {
  // A huge row scale is applied in two parts, so that only a result that is too large overflows.
  constexpr float kHuge = 0x1p64f;
  const float2 whole = A_TERMS ? float2{1, 1} : scales.OfRows();
  const float2 rest{fabsf(whole.x) > kHuge ? kHuge : 1, fabsf(whole.y) > kHuge ? kHuge : 1};
  const float2 rows{rest.x > 1 ? whole.x / kHuge : whole.x, rest.y > 1 ? whole.y / kHuge : whole.y};
#pragma unroll
  for (int i = 0; i < kSumsPerThread; ++i) {
    const float2 columns = B_TERMS ? float2{1, 1} : scales.OfColumns(i / 4);
    const bool is_lower = i / 2 % 2;
    sums[i] = sums[i] * (is_lower ? rows.y : rows.x) * (i % 2 ? columns.y : columns.x) *
              (is_lower ? rest.y : rest.x);
  }
}

__device__ __forceinline__ void Sum(Shared& shared, Ring<STAGES>& ring, int multiplier, int depth,
                                    Sums& sums, Epilogue& epilogue) {
#pragma unroll
  for (int i = 0; i < kSumsPerThread && !IS_INTEGER; ++i) sums[i] = 0;
  for (int left = depth;;) {
    Products products;
    int previous = -1;
#pragma unroll 1
    for (int i = 1; (IS_INTEGER || i < STAGES_PER_SUM) && left > kBoxDepth; ++i) {
      shared.full[ring.stage].Wait(ring.parity);
      StartStage(products, shared, ring.stage, multiplier, 0, previous >= 0);
      CommitAndAwaitPrevious();
      if (previous >= 0) Release(shared, previous);
      previous = ring.stage, left -= kBoxDepth;
      ring.Advance();
      epilogue.AfterStage();
    }

    const bool is_last = IS_INTEGER || left <= kBoxDepth;
    const StagedScales& scales = shared.scales[ring.stage % SCALE_SLOTS];
    shared.full[ring.stage].Wait(ring.parity);
#pragma unroll
    for (int first = 0; first < TILE_N; first += PRODUCT_N) {
      StartStage(products, shared, ring.stage, multiplier, first / kBox, previous >= 0);
      CommitAndAwaitPrevious();
      if (previous >= 0) Release(shared, previous);
      const float2 rows = A_TERMS ? scales.OfRows() : float2{1, 1};
      float2 factors[PRODUCT_N / kBox];
#pragma unroll
      for (int i = 0; i < PRODUCT_N / kBox; ++i) {
        const float box = kScalesBoxes ? scales.b[first / kBox + i] : 1;
        factors[i] = {rows.x * box, rows.y * box};
      }
      AwaitProducts(products);
      if (!kScalesColumns && !is_last && first + PRODUCT_N == TILE_N) {
        __syncwarp();
        Release(shared, ring.stage);
      }
#pragma unroll
      for (int i = 0; i < PRODUCT_N / 2; ++i) {
        const float2 by_row = factors[i / (kBox / 2)];
        const float2 columns = kScalesColumns ? scales.OfColumns(first / 8 + i / 4) : float2{1, 1};
        const float factor = (i / 2 % 2 ? by_row.y : by_row.x) * (i % 2 ? columns.y : columns.x);
        float& sum = sums[first / 2 + i];
        sum = IS_INTEGER ? products[i] : fmaf(products[i], factor, sum);
      }
    }
    if (is_last) break;
    if (kScalesColumns) {
      __syncwarp();
      Release(shared, ring.stage);
    }
    left -= kBoxDepth;
    ring.Advance();
    epilogue.AfterStage();
  }
  epilogue.AfterSums();
  if (!A_TERMS || !B_TERMS) ScaleLines(sums, shared.scales[ring.stage % SCALE_SLOTS]);
  __syncwarp();
  Release(shared, ring.stage);
  ring.Advance();
}
