// Multiplies many rows of x by a weight of 4 or 8 bits on Hopper, and never writes the weight wide.
//
// `wgmma` takes only its A operand from registers, so the kernel computes the transposed product. A
// tile has 128 columns of the weight and TILE_N rows of x. One warp has TMA load x and the codes
// into a ring of STAGES. Two warpgroups each widen 64 columns of one stage while they multiply the
// stage before. With SPLITS above one, the blocks of a cluster share the K of a single tile.

#include "codes.cuh"
#include "gemm_schedules.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

constexpr int kColumns = CLUSTER_COLUMNS, kWarpgroup = 128, kMultiplying = 2 * kWarpgroup;
constexpr int kAllStages = (K + kBox - 1) / kBox;
constexpr int kColumnBytes = kBox * kBits / 8;
static_assert(kColumns == 128 && CLUSTER_ROWS == TILE_N && SPLITS <= kAllStages && !FLIPPED);

// This many of a stage's terms are sure to share a scale.
constexpr int kRun = kGroups > 1 ? CommonFactor(GROUP, kBox) : kBox, kRuns = kBox / kRun;

struct alignas(1024) Stage {
  // Gives the place of a byte under TMA's swizzle, which is as wide as a column's codes.
  __device__ const char* At(int column, int byte) const {
    const int start = column * kColumnBytes;
    return codes + (start + byte ^ (start >> 3 & kColumnBytes - 16));
  }

  char x[TILE_N * kBoxRowBytes], codes[kColumns * kColumnBytes];
};

struct Shared {
  union {
    Stage stages[STAGES];
    float4 partial[SPLITS > 1 ? TILE_N / 8 : 1][kMultiplying];
  };
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline int Rank() { return blockIdx.x % SPLITS; }
__device__ inline int FirstTerm(int rank) { return kAllStages * rank / SPLITS * kBox; }

// A thread's two columns are neighbours, so it can store their results together. Half of the warp
// has them in the other order, which spreads their codes over the banks.
__device__ inline bool IsSwapped() { return threadIdx.x % 32 >= 16; }
__device__ inline int PlaceOf(int half) { return threadIdx.x / 4 * 2 + (half ^ IsSwapped()); }

__device__ inline void Load(Shared& shared, Ring<STAGES>& ring, const TensorMap& x,
                            const TensorMap& codes, const Tile& tile) {
  for (int term = FirstTerm(Rank()); term < FirstTerm(Rank() + 1); term += kBox, ring.Advance()) {
    Stage& stage = shared.stages[ring.stage];
    Barrier& full = shared.full[ring.stage];
    shared.empty[ring.stage].Wait(ring.parity ^ 1);
    full.ArriveExpecting(sizeof(Stage));
    LoadBox(stage.codes, codes, tile.b_matrix, tile.column, kBits == 4 ? term / 8 : term, full);
    LoadBox(stage.x, x, tile.a_matrix, tile.row, term, full);
  }
}

// A thread's part of a stage's weights, as `wgmma` takes them.
struct Weights {
  // Each load costs L1 a turn for every column, so one takes all of a stage's scales if it can.
  static constexpr bool kLoadsTogether =
      kRuns > 1 && kRun == GROUP&& kGroups % kRuns == 0 && kRuns* kScaleBytes <= 4 && !HAS_ZEROS;

  __device__ __forceinline__ void LoadScalings(const Terms& terms, int first_column, int term) {
#pragma unroll
    for (int i = 0; i < (kLoadsTogether ? 2 : 2 * kRuns); ++i) {
      const int column = min(first_column + PlaceOf(i % 2), N - 1);
      if (kLoadsTogether) {
        const auto index = Terms::IndexOf(column, min(term, (kAllStages - 1) * kBox));
        scalings[i][0] = {BitsAt<kRuns * kScaleBytes>(terms.scales + index * kScaleBytes), 0};
      } else {
        scalings[i % 2][i / 2] = terms.At(column, min(term + i / 2 * kRun, K - 1));
      }
    }
  }

  __device__ __forceinline__ Scaling ScalingOf(int half, int run) const {
    constexpr int kScaleBits = 8 * kScaleBytes % 32;
    if (!kLoadsTogether) return scalings[half][run];
    if (kScale == Type::float8_e4m3fn) return {scalings[half][0].bits >> run / 2 * 16, 0, run % 2};
    return {scalings[half][0].bits >> run * kScaleBits & (1 << kScaleBits) - 1, 0};
  }

  __device__ __forceinline__ void Widen(const Stage& stage) {
    const int member = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      alignas(16) unsigned words[kBox / 8];
      if (kBits == 4) {
        reinterpret_cast<uint4*>(words)[0] =
            *reinterpret_cast<const uint4*>(stage.At(PlaceOf(half), 0));
        reinterpret_cast<uint4*>(words)[1] =
            *reinterpret_cast<const uint4*>(stage.At(PlaceOf(half), 16));
      }
#pragma unroll
      for (int octet = 0; octet < kBox / 8; ++octet) {
        const Widener<(kGroups > 1)> widener(ScalingOf(half, octet * 8 / kRun));
        const char* bytes = stage.At(PlaceOf(half), octet / 2 * 16) + octet % 2 * 8 + member * 2;
        pairs[octet / 2][octet % 2 * 2 + half] =
            kBits == 4 ? widener.FromNibbles(words[octet] >> 4 * member, 0)
                       : widener.FromBytes(BitsAt<2>(bytes));
      }
    }
  }

  // This keeps the compiler from moving any widening among the products.
  __device__ __forceinline__ void Settle() {
#pragma unroll
    for (int i = 0; i < kSlices * 4; ++i) asm volatile("" : "+r"(pairs[i / 4][i % 4])::"memory");
  }

  Scaling scalings[2][kRuns];
  unsigned pairs[kSlices][4];
};

// A scale is loaded only two stages ahead, which is too late for one that is not yet in L2.
__device__ inline void PrefetchScales(const Terms& terms, int first_column, int first, int end) {
  constexpr long long kSectorTerms = 32ll / kScaleBytes * GROUP;
  const int column = min(first_column + PlaceOf(threadIdx.x % 2), N - 1);
  for (auto term = first + threadIdx.x / 2 % 2 * kSectorTerms; term < min(end, K);
       term += 2 * kSectorTerms) {
    asm volatile(
        "prefetch.L2 [%0];" ::"l"(terms.scales + Terms::IndexOf(column, term) * kScaleBytes));
  }
}

__device__ __forceinline__ void Sum(Shared& shared, Ring<STAGES>& ring, const Terms& terms,
                                    int column, Sums& sums) {
  const int first = FirstTerm(Rank()), end = FirstTerm(Rank() + 1);
  const auto widen = [&](Weights& weights, int term) {
    shared.full[ring.stage].Wait(ring.parity);
    weights.Widen(shared.stages[ring.stage]);
    if (kGroups > 1) weights.LoadScalings(terms, column, term + 2 * kBox);
  };
  const auto multiply = [&](Weights& weights, Weights& next, int term) {
    const int stage = ring.stage;
    weights.Settle();
    BeginProducts();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      StartProduct(sums, weights.pairs[slice], SharedAddress(shared.stages[stage].x), slice,
                   slice > 0 || term > first);
    }
    CommitProducts();
    ring.Advance();
    if (term + kBox < end) widen(next, term + kBox);
    AwaitProducts(sums);
    if (threadIdx.x % 32 == 0) shared.empty[stage].Arrive();
  };
  Weights even, odd;
  even.LoadScalings(terms, column, first);
  odd.LoadScalings(terms, column, first + kBox);
  if (kGroups > 1) PrefetchScales(terms, column, first, end);
  widen(even, first);
#pragma unroll 1
  for (int term = first; term < end; term += 2 * kBox) {
    multiply(even, odd, term);
    if (term + kBox < end) multiply(odd, even, term + kBox);
  }
}

// Writes a thread's results, eight rows of the tile at a time.
struct Writer {
  __device__ __forceinline__ void Write(int octet, float4 values) const {
    Write(octet * 8 + threadIdx.x % 4 * 2, values.x, values.z);
    Write(octet * 8 + threadIdx.x % 4 * 2 + 1, values.y, values.w);
  }

  __device__ __forceinline__ void Write(int row, float first, float second) const {
    const float pair[] = {IsSwapped() ? second : first, IsSwapped() ? first : second};
    Result* const to = corner + 1ll * row * N;
    if (row >= rows || columns <= 0) return;
    if (N % 2 == 0 && RESULT_BYTES == 2) {
      *reinterpret_cast<unsigned*>(to) = Word(pair);
    } else {
      Store(to, pair[0]);
      if (columns > 1) Store(to + 1, pair[1]);
    }
  }

  // This is the thread's first column in the tile's first row. The counts start from it.
  Result* corner;
  int rows, columns;
};

__device__ __forceinline__ void Finish(Shared& shared, const Sums& sums, const Terms& terms,
                                       int column, const Writer& writer) {
  const ColumnEpilogue<(kGroups > 1)> first(terms, min(column + PlaceOf(0), N - 1)),
      second(terms, min(column + PlaceOf(1), N - 1));
  const auto write = [&](int octet, float4 four) {
    writer.Write(octet, {first(four.x), first(four.y), second(four.z), second(four.w)});
  };
  // The partial sums take the stages' place, which the other warpgroup may still be reading.
  if (SPLITS > 1) asm volatile("bar.sync 1, %0;" ::"n"(kMultiplying) : "memory");
#pragma unroll
  for (int octet = 0; octet < TILE_N / 8; ++octet) {
    const float4 four{sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2],
                      sums[4 * octet + 3]};
    if (SPLITS == 1) write(octet, four);
    if (SPLITS > 1) shared.partial[octet][threadIdx.x] = four;
  }
  if (SPLITS == 1) return;
  SyncCluster();
#pragma unroll 4
  for (int octet = Rank(); octet < TILE_N / 8; octet += SPLITS) {
    float4 total{};
#pragma unroll
    for (int rank = 0; rank < SPLITS; ++rank) {
      const float4 part = *InBlock(&shared.partial[octet][threadIdx.x], rank);
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    write(octet, total);
  }
}

// The arguments are those of few_rows.cu. With splits, each cluster has exactly one dense tile.
extern "C" __global__ void __launch_bounds__(kMultiplying + kWarpgroup, 1)
    ltblas_many_rows(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap codes,
                     const char* scales, const signed char* zeros, const float* column_scales,
                     const Result* bias, Result* result, const int* sizes, const int* offsets,
                     int batch, int m, int a_step, int b_step, int sizes_step, int groups,
                     int all_groups) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = __shfl_sync(kEveryLane, threadIdx.x / 32, 0);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].Initialise(1);
    shared.empty[threadIdx.x].Initialise(kMultiplying / 32);
  }
  if (threadIdx.x == 32) Prefetch(x), Prefetch(codes);
  __syncthreads();

  const Problem problem{batch,      m,      N,          K,     a_step, b_step,
                        sizes_step, groups, all_groups, sizes, offsets};
  Schedule schedule;
  Ring<STAGES> ring;
  Tile tile;
  int number = blockIdx.x / SPLITS;
  if (warp >= kMultiplying / 32) {
    LowerRegistersTo<40>();
    for (; warp == kMultiplying / 32 && schedule.Locate(problem, number, tile);
         number += gridDim.x) {
      if (IsElected() && tile.depth > 0) Load(shared, ring, x, codes, tile);
      __syncwarp();
    }
    if (SPLITS > 1) SyncCluster();
  } else {
    RaiseRegistersTo<232>();
    for (; schedule.Locate(problem, number, tile); number += gridDim.x) {
      const int column = tile.column + threadIdx.x / 4 * 2;
      const Writer writer{result + (1ll * tile.result_matrix * m + tile.row) * N + column,
                          tile.row_end - tile.row, N - column};
      // A shuffle shows the compiler that the whole warp takes one branch.
      if (__shfl_sync(kEveryLane, tile.depth, 0) > 0) {
        const Terms terms = Terms{scales, zeros, column_scales, bias}.OfMatrix(tile.b_matrix);
        Sums sums;
        Sum(shared, ring, terms, tile.column, sums);
        Finish(shared, sums, terms, tile.column, writer);
      } else {
#pragma unroll 1
        for (int octet = 0; octet < TILE_N / 8; ++octet) writer.Write(octet, {});
      }
    }
  }
  // A block must outlast the others' reads of its partial sums.
  if (SPLITS > 1) SyncCluster();
}
