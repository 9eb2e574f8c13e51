// Multiplies FP8 tokens by a 2:4 sparse FP8 weight in its portable form, with scales and a bias.
//
// The weight is the sparse operand of `wgmma`, so a tile has 128 of its columns as rows, and TILE_N
// tokens as columns. The portable form is contiguous along those columns, so `ldmatrix` turns it on
// its way into registers. That gives a thread two neighbouring columns as its two rows.
//
// Blocks are persistent. Those of a pair load their tokens once between them. The host defines
// STAGES, CLUSTER_M, HAS_BIAS, ACTIVATION and IS_SCALED.

#include "gemm_patches.cuh"
#include "gemm_schedules.cuh"

constexpr int kColumns = kMultipliers * kBox, kTokenRows = TILE_N / CLUSTER_M;
// The tensor cores' short sum loses about 0.2% over two stages of terms with one sign.
constexpr int kStagesPerSum = 2, kSumDepth = kStagesPerSum * kBoxDepth;

struct alignas(1024) Stage {
  unsigned char tokens[TILE_N][kBoxRowBytes];
  unsigned char values[kBoxDepth / 2][kColumns], places[kBoxDepth / 8][kColumns];
};

struct Shared {
  Stage stages[STAGES];
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Each item of the batch is cut along K into `splits` parts, which have results of their own.
struct Work {
  template <typename Action>
  __device__ __forceinline__ void ForEachTile(Action action) const {
    const int tiles = CountTiles(columns, tokens);
    for (int number = blockIdx.x / CLUSTER_M; number < tiles * batch * splits;
         number += gridDim.x / CLUSTER_M) {
      Tile tile;
      Place(tile, number % tiles, 0, columns, tokens);
      tile.row += blockIdx.x % CLUSTER_M * kColumns;
      tile.result_matrix = number / tiles, tile.a_matrix = tile.result_matrix / splits;
      tile.first_term = tile.result_matrix % splits * split_depth;
      action(tile);
    }
  }

  int batch, tokens, columns, splits, split_depth;
};

// Each lane names a row of a swizzled box. Word i of lane 4g + t then has the warp's columns 2g and
// 2g + 1, of the rows that lanes 8i + 2t and 8i + 2t + 1 name.
__device__ __forceinline__ void LoadTurned(unsigned (&words)[4], const void* box, int row,
                                           int warp) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(SharedAddress(box) + row * kColumns + (warp ^ row % 8) * 16)
               : "memory");
}

// A thread's part of one stage of the weight.
struct Fragments {
  __device__ __forceinline__ void Load(const Stage& stage, int warp) {
    const int lane = threadIdx.x % 32, word = lane / 8, reader = lane / 2 % 4;
    // The last two readers get their pairs of rows the other way round, so that no banks clash.
    const int row = word / 2 * 16 + reader * 4 + (word % 2 ^ reader / 2) * 2 + lane % 2;
    const unsigned even = lane % 4 < 2 ? 0x6420 : 0x2064, odd = even + 0x1111;
    unsigned words[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      LoadTurned(words, stage.values, 32 * i + row, warp);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        values[i][j] = __byte_perm(words[j & 2], words[(j & 2) + 1], j % 2 ? odd : even);
    }
    LoadTurned(words, stage.places, word / 2 * 8 + reader / 2 * 4 + word % 2 * 2 + lane % 2, warp);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned given =
          __byte_perm(words[2 * i], words[2 * i + 1], lane % 2 ? 0x7531 : 0x6420);
      // The two values of a group must have different places. If they do not, the second is zero.
      const unsigned difference = given ^ given >> 2;
      places[i] = given ^ (~(difference | difference >> 1) & 0x11111111) << 2;
    }
  }

  // This keeps the compiler from finishing `Load` between the products, where it would have to
  // wait.
  __device__ __forceinline__ void Pin() {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      asm volatile("" : "+r"(values[i / 4][i % 4]), "+r"(places[i / 4])::"memory");
  }

  unsigned values[2][4], places[2];
};

__device__ __forceinline__ void Sum(Shared& shared, Ring<STAGES>& ring, int warp, int depth,
                                    Sums& sums) {
#pragma unroll
  for (float& sum : sums) sum = 0;
  for (int done = 0; done < depth; done += kSumDepth) {
    Products products;
    Fragments fragments[kStagesPerSum];
    int taken[kStagesPerSum];
#pragma unroll
    for (int i = 0; i < kStagesPerSum; ++i, ring.Advance()) {
      shared.full[taken[i] = ring.stage].Wait(ring.parity);
      __syncwarp();
      fragments[i].Load(shared.stages[taken[i]], warp);
    }
#pragma unroll
    for (Fragments& each : fragments) each.Pin();
    BeginProducts();
#pragma unroll
    for (int i = 0; i < 2 * kStagesPerSum; ++i) {
      const Fragments& own = fragments[i / 2];
      const unsigned tokens = SharedAddress(shared.stages[taken[i / 2]].tokens);
      StartSparseProduct(products, own.values[i % 2], own.places[i % 2], tokens, i % 2 * 2, i > 0);
    }
    CommitProducts();
    AwaitProducts(products);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (const int stage : taken) {
      if (CLUSTER_M == 1 && lane == 0) shared.empty[stage].Arrive();
      if (CLUSTER_M > 1 && lane < CLUSTER_M) shared.empty[stage].ArriveInBlock(lane);
    }
#pragma unroll
    for (int i = 0; i < kSumsPerThread; ++i) sums[i] += products[i];
  }
}

// The smaller scale goes first, so that only a result that is too large overflows.
__device__ inline float TimesBoth(float sum, float a, float b) {
  return fabsf(a) < fabsf(b) ? sum * a * b : sum * b * a;
}

// x is [batch, tokens, K], and the result is [batch * splits, tokens, columns], which are even.
extern "C" __global__ void __launch_bounds__((1 + kMultipliers) * kWarpgroup, 1)
    ltblas_sparse(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap values,
                  const __grid_constant__ TensorMap places, const float* column_scales,
                  const float* token_scales, const Result* bias, Result* result, int batch,
                  int tokens, int columns, int splits, int split_depth, int column_step,
                  int token_step) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const Work work{batch, tokens, columns, splits, split_depth};
  const int warp = __shfl_sync(kEveryLane, threadIdx.x / 32, 0) - 4, lane = threadIdx.x % 32;
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].Initialise(1);
    shared.empty[threadIdx.x].Initialise(kMultiplyingWarps * CLUSTER_M);
  }
  if (threadIdx.x == 32) Prefetch(x), Prefetch(values), Prefetch(places);
  __syncwarp();
  CLUSTER_M > 1 ? SyncCluster() : __syncthreads();
  Ring<STAGES> ring;
  if (warp < 0) {
    LowerRegistersTo<40>();
    if (warp == -4 && IsElected()) {
      work.ForEachTile([&](const Tile& tile) {
        for (int done = 0; done < split_depth; done += kBoxDepth, ring.Advance()) {
          const int term = tile.first_term + done, own = blockIdx.x % CLUSTER_M * kTokenRows;
          Stage& stage = shared.stages[ring.stage];
          Barrier& full = shared.full[ring.stage];
          shared.empty[ring.stage].Wait(ring.parity ^ 1);
          full.ArriveExpecting(sizeof(Stage));
          LoadBox(stage.values, values, tile.a_matrix, term / 2, tile.row, full);
          LoadBox(stage.places, places, tile.a_matrix, term / 8, tile.row, full);
          if (CLUSTER_M > 1) {
            LoadBoxIntoPair(stage.tokens[own], x, tile.a_matrix, tile.column + own, term, full);
          } else {
            LoadBox(stage.tokens, x, tile.a_matrix, tile.column, term, full);
          }
        }
      });
    }
  } else {
    RaiseRegistersTo<232>();
    work.ForEachTile([&](const Tile& tile) {
      Sums sums;
      Sum(shared, ring, warp, split_depth, sums);
      const int column = tile.row + warp * kWarpRows + lane / 4 * 2;
      if (column >= columns) return;
      float scales[2], biases[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const long long index = 1ll * tile.a_matrix * columns + column + h;
        scales[h] = IS_SCALED ? __ldg(column_scales + (column_step ? index : tile.a_matrix)) : 1;
        biases[h] = HAS_BIAS ? Widen(__ldg(bias + index)) : 0;
      }
      const int first = tile.column + lane % 4 * 2;
      const float* const own_scales =
          token_scales + (token_step ? 1ll * tile.a_matrix * tokens : tile.a_matrix);
      float by_token[TILE_N / 4];
#pragma unroll
      for (int i = 0; i < TILE_N / 4; ++i) {
        const int token = min(first + i / 2 * 8 + i % 2, tokens - 1);
        by_token[i] = IS_SCALED ? __ldg(own_scales + token * token_step) : 1;
      }
      Result* const corner =
          result + (1ll * tile.result_matrix * tokens + first) * columns + column;
#pragma unroll
      for (int i = 0; i < TILE_N / 4; ++i) {
        const int offset = i / 2 * 8 + i % 2;
        float pair[2];
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const float sum = sums[i / 2 * 4 + 2 * h + i % 2];
          pair[h] = ACTIVATION(TimesBoth(sum, scales[h], by_token[i]) + biases[h]);
        }
        Result* const to = corner + 1ll * offset * columns;
        if (first + offset >= tokens) continue;
        if (RESULT_BYTES == 4) {
          *reinterpret_cast<float2*>(to) = {pair[0], pair[1]};
        } else {
          *reinterpret_cast<unsigned*>(to) = Word(pair);
        }
      }
    });
  }
  // A block must outlast the other's arrivals at its barriers.
  __syncwarp();
  if (CLUSTER_M > 1) SyncCluster();
}
