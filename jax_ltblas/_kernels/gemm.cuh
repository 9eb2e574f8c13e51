// Multiplies matrices on Hopper's tensor cores, with sums in f32. 8-bit operands also take
// gemm_scales.cuh and gemm_scaled_sums.cuh.
//
// Blocks are persistent, and work through tiles of 128×TILE_N. One warp finds each tile in the
// schedule, and has TMA load its operands into a ring of stages. Two warpgroups each multiply 64 of
// its rows, and then run the epilogue. The blocks of a cluster load the operand that they share
// once between them. No block waits for one outside its cluster.
//
// The host defines A_ALONG_K, B_ALONG_K, B_PARTS, K_PARTS, STAGES, CLUSTER_M, CLUSTER_N and
// DRAWS_TILES, and the macros that the headers name. With two B_PARTS, a tile has the same columns
// of two matrices side by side. With two K_PARTS, a second pair of operands has the second half of
// K, and each half is whole stages. A result's bits depend on none of the sizes of tiles, stages
// and clusters.
//
// A kernel declares `Epilogue` and then includes this. Each multiplying warp has an `Epilogue`, and
// the block has one `Epilogue::Staging`. The warp calls `Begin`, `AfterStage`, `AfterSums` and
// `Finish` for a tile, or else `WriteZeros`, and then `AfterTile`. It calls `Close` after the last.
#pragma once

#include "gemm_patches.cuh"
#include "gemm_schedules.cuh"
#if IS_8_BITS
#include "gemm_scales.cuh"
#endif

constexpr int kClusterBlocks = CLUSTER_M * CLUSTER_N, kBoxesOfB = TILE_N / kBox;
static_assert(kClusterBlocks <= 2 && kBoxesOfB % B_PARTS == 0);
// With SHORT_SLAB, A has fewer rows than a slab, and so has its box, as TMA is slow to fill in
// zeros. The slab's other rows hold anything, and their results are never stored.
constexpr int kSlabs = SHORT_SLAB ? 1 : kMultipliers;
// A block is never so many tiles ahead of the other in its cluster.
constexpr int kMailboxes = 16;
static_assert(kMailboxes >= STAGES + 2);

struct alignas(1024) Box {
  uint4 units[kBoxBytes / sizeof(uint4)];
};

// What the multipliers learn of a tile. It arrives with the tile's first stage.
struct Assignment {
  Patch patch;
  // This is negative after the last tile.
  int depth;
};

struct Shared {
  Box a[STAGES][kSlabs], b[STAGES][kBoxesOfB];
  Epilogue::Staging staging;
  Barrier full[STAGES], empty[STAGES];
  Assignment assignments[STAGES];
  unsigned long long mailboxes[kMailboxes];
#if IS_8_BITS
  StagedScales scales[SCALE_SLOTS];
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Operands {
  const TensorMap &a, &b, &second_a, &second_b;
  // Each part of B starts at this column of its array.
  int first_columns[2];
  // These are the scales of an 8-bit A, B and second B.
  const float* scales[3];
};

__device__ inline int Rank() { return blockIdx.x % kClusterBlocks; }

// Gives the number of the cluster's next tile. Tiles of unequal cost are drawn from a counter.
__device__ inline int NextNumber(Shared& shared, int* counter, int previous, unsigned turn) {
  const int clusters = gridDim.x / kClusterBlocks;
  if (!DRAWS_TILES) return previous + clusters;
  int number = 0;
  if (threadIdx.x == 0) {
    volatile unsigned long long* mailbox = shared.mailboxes + turn % kMailboxes;
    if (Rank() == 0) {
      number = clusters + atomicAdd(counter, 1);
      if (kClusterBlocks > 1)
        *InBlock(mailbox, 1) = static_cast<unsigned long long>(turn) << 32 | number;
    } else {
      const Deadline deadline;
      unsigned long long letter;
      while ((letter = *mailbox) >> 32 != turn) deadline.Check();
      number = static_cast<int>(letter);
    }
  }
  return __shfl_sync(kEveryLane, number, 0);
}

template <bool kIsAlongK, bool kIsShared>
__device__ inline void LoadOperand(Box& box, const TensorMap& map, int matrix, int line, int term,
                                   Barrier& barrier) {
  const int row = kIsAlongK ? line : term, column = kIsAlongK ? term : line;
  if (kIsShared) {
    LoadBoxIntoPair(&box, map, matrix, row, column, barrier);
  } else {
    LoadBox(&box, map, matrix, row, column, barrier);
  }
}

__device__ inline void LoadStage(Shared& shared, int stage, const Operands& operands,
                                 const Tile& tile, int term) {
  Barrier& full = shared.full[stage];
  const bool is_second = K_PARTS > 1 && term >= tile.depth / 2;
  if (is_second) term -= tile.depth / 2;
  const int slabs = (tile.row < tile.row_end) + (tile.row + kSlabDistance < tile.row_end);
  const int slab_bytes = SHORT_SLAB ? tile.row_end * kBoxRowBytes : kBoxBytes;
  full.ArriveExpecting(slabs * slab_bytes + kBoxesOfB * kBoxBytes);
#pragma unroll
  for (int i = 0; i < kSlabs; ++i) {
    if (i >= slabs || (CLUSTER_N > 1 && i != Rank())) continue;
    LoadOperand<A_ALONG_K, (CLUSTER_N > 1)>(
        shared.a[stage][i], is_second ? operands.second_a : operands.a, tile.a_matrix,
        tile.row + i * kSlabDistance, term, full);
  }
#pragma unroll
  for (int i = 0; i < kBoxesOfB; ++i) {
    if (CLUSTER_M > 1 && i % 2 != Rank()) continue;
    const int part = i * B_PARTS / kBoxesOfB;
    const int column =
        operands.first_columns[part] + tile.column + i % (kBoxesOfB / B_PARTS) * kBox;
    LoadOperand<B_ALONG_K, (CLUSTER_M > 1)>(shared.b[stage][i],
                                            part || is_second ? operands.second_b : operands.b,
                                            tile.b_matrix, column, term, full);
  }
}

// One warp runs this. A tile with nothing to sum still takes a stage, to carry its assignment.
__device__ inline void Load(Shared& shared, const Operands& operands, const Problem& problem,
                            int* counter) {
  Schedule schedule;
  Ring<STAGES> ring;
  int number = blockIdx.x / kClusterBlocks;
  for (unsigned turn = 1;; ++turn) {
    Tile tile = {};
    if (!schedule.Locate(problem, number, tile)) tile.depth = -1;
    tile.row += Rank() % CLUSTER_M * kBox;
    tile.column += Rank() / CLUSTER_M * (TILE_N / B_PARTS);
    // Scales take the whole warp to copy.
    if (IS_8_BITS || IsElected()) {
      for (int done = 0; done == 0 || done < tile.depth; done += kBoxDepth, ring.Advance()) {
        shared.empty[ring.stage].Wait(ring.parity ^ 1);
#if IS_8_BITS
        if (tile.depth > 0)
          shared.scales[ring.stage % SCALE_SLOTS].Load(operands.scales, problem, tile, done);
        shared.full[ring.stage].ArriveAfterCopies();
        __syncwarp();
#endif
        if (!IS_8_BITS || IsElected()) {
          if (done == 0) {
            shared.assignments[ring.stage] = {
                {tile.result_matrix, tile.row, tile.row_end, tile.column}, tile.depth};
          }
          if (tile.depth > 0) {
            LoadStage(shared, ring.stage, operands, tile, tile.first_term + done);
          } else {
            shared.full[ring.stage].ArriveExpecting(0);
          }
        }
      }
    }
    __syncwarp();
    if (tile.depth < 0) return;
    number = NextNumber(shared, counter, number, turn);
  }
}

// Tells each block that loads into a stage that this warp has finished with it.
__device__ inline void Release(Shared& shared, int stage) {
  const int lane = threadIdx.x % 32;
  if (kClusterBlocks == 1 && lane == 0) shared.empty[stage].Arrive();
  if (kClusterBlocks > 1 && lane < kClusterBlocks) shared.empty[stage].ArriveInBlock(lane);
}

#if IS_8_BITS
#include "gemm_scaled_sums.cuh"
#else
// Zeroes the terms of a stage's last slice that belong to the next group. It must do so in both
// operands, as either may hold a NaN. Both warpgroups write B's zeros, so neither waits.
__device__ inline void ClearBeyond(Shared& shared, int stage, int multiplier, int terms) {
  static_assert(!kEndsInsideArrays<Schedule> || (!A_ALONG_K && !B_ALONG_K));
  constexpr int kUnitsPerTerm = kBoxRowBytes / sizeof(uint4);
  const int term = terms / kSliceDepth * kSliceDepth + threadIdx.x % kWarpgroup / kUnitsPerTerm;
  if (term >= terms) {
    const int unit = term * kUnitsPerTerm + threadIdx.x % kUnitsPerTerm;
    shared.a[stage][multiplier].units[unit] = {};
#pragma unroll
    for (int i = 0; i < kBoxesOfB; ++i) shared.b[stage][i].units[unit] = {};
  }
  FenceBeforeCopy();
  asm volatile("bar.sync %0, %1;" ::"r"(1 + multiplier), "n"(kWarpgroup) : "memory");
}

// Sums a tile whose first stage has arrived. A stage is released once the next one is under way.
__device__ __forceinline__ void Sum(Shared& shared, Ring<STAGES>& ring, int multiplier, int depth,
                                    Sums& sums, Epilogue& epilogue) {
  int previous = -1, left = depth;
  const int least_for_whole_stage = kEndsInsideArrays<Schedule> ? kBox : 1;
  for (; left >= least_for_whole_stage; left -= kBox, ring.Advance()) {
    shared.full[ring.stage].Wait(ring.parity);
    const unsigned a = SharedAddress(&shared.a[ring.stage][multiplier]);
    const unsigned b = SharedAddress(shared.b[ring.stage]);
    BeginProducts();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      StartProduct<A_ALONG_K, B_ALONG_K>(sums, a, b, slice, slice > 0 || previous >= 0);
    }
    CommitAndAwaitPrevious();
    if (previous >= 0) Release(shared, previous);
    previous = ring.stage;
    epilogue.AfterStage();
  }
  if (kEndsInsideArrays<Schedule> && left > 0) {
    shared.full[ring.stage].Wait(ring.parity);
    if (left % kSliceDepth) ClearBeyond(shared, ring.stage, multiplier, left);
    const unsigned a = SharedAddress(&shared.a[ring.stage][multiplier]);
    const unsigned b = SharedAddress(shared.b[ring.stage]);
#pragma unroll 1
    for (int slice = 0; slice * kSliceDepth < left; ++slice) {
      BeginProducts();
      StartProduct<A_ALONG_K, B_ALONG_K>(sums, a, b, slice, slice > 0 || previous >= 0);
      CommitAndAwaitPrevious();
      if (slice == 0 && previous >= 0) Release(shared, previous);
    }
    previous = ring.stage;
    ring.Advance();
  }
  AwaitProducts(sums);
  Release(shared, previous);
  epilogue.AfterSums();
}
#endif

// Passes over a tile's stages without reading them.
__device__ inline void Skip(Shared& shared, Ring<STAGES>& ring, int depth) {
  for (int done = 0; done == 0 || done < depth; done += kBoxDepth, ring.Advance()) {
    shared.full[ring.stage].Wait(ring.parity);
    __syncwarp();
    Release(shared, ring.stage);
  }
}

__device__ __forceinline__ void Multiply(Shared& shared, Epilogue epilogue, int warp) {
  const int multiplier = warp / 4;
  Ring<STAGES> ring;
  while (true) {
    shared.full[ring.stage].Wait(ring.parity);
    Assignment assignment = shared.assignments[ring.stage];
    Patch& patch = assignment.patch;
    patch.row += multiplier * kSlabDistance;
    // A shuffle shows the compiler that the whole warp takes one branch.
    const int depth = __shfl_sync(kEveryLane, assignment.depth, 0);
    if (depth < 0) break;
    const bool has_sums = __shfl_sync(kEveryLane, depth > 0 && patch.row < patch.row_end, 0);
    patch.row += warp % 4 * kWarpRows;
    if (has_sums) {
      Sums sums;
      epilogue.Begin(sums, patch, depth);
      Sum(shared, ring, multiplier, depth, sums, epilogue);
      epilogue.Finish(sums, patch);
    } else {
      Skip(shared, ring, depth);
      epilogue.WriteZeros(patch);
    }
    epilogue.AfterTile(patch);
  }
  epilogue.Close();
}

// A shuffle shows the compiler that the whole warp takes one branch.
__device__ inline int Warp() { return __shfl_sync(kEveryLane, threadIdx.x / 32, 0); }

// Every thread calls these two, first and last.
__device__ __forceinline__ void Open(Shared& shared, const Operands& operands) {
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].Initialise(IS_8_BITS ? 1 + 32 : 1);
    shared.empty[threadIdx.x].Initialise(kMultiplyingWarps * kClusterBlocks);
  }
  if (threadIdx.x < kMailboxes) shared.mailboxes[threadIdx.x] = 0;
  if (threadIdx.x == 32) Prefetch(operands.a), Prefetch(operands.b);
  __syncwarp();
  kClusterBlocks > 1 ? SyncCluster() : __syncthreads();
}

// A block must outlast the other's arrivals at its barriers.
__device__ __forceinline__ void Leave() {
  __syncwarp();
  if (kClusterBlocks > 1) SyncCluster();
}
