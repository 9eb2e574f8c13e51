// Moves batches of small row-major matrices through shared memory.
//
// A GROUP of threads works on each matrix. A team is a warp, or else the one group of a block. It
// copies its matrices in, works on them, and copies them out. Teams never wait for each other, so
// some move memory while others compute. A group beyond the batch works on whatever its shared
// memory holds, and stores nothing.
//
// The host defines GROUP, THREADS and TEAM_BYTES, and the arguments of each `Stack`.
#pragma once

#include "numbers.cuh"

constexpr int kWarp = 32, kTeam = GROUP > kWarp ? GROUP : kWarp, kMatrices = kTeam / GROUP;
constexpr unsigned kEveryLane = ~0u;
static_assert(GROUP <= kWarp || (GROUP == 2 * kWarp && THREADS == GROUP));

__device__ inline int Member() { return threadIdx.x % GROUP; }
__device__ inline int Group() { return threadIdx.x % kTeam / GROUP; }
__device__ inline long long Team() {
  return 1ll * blockIdx.x * (THREADS / kTeam) + threadIdx.x / kTeam;
}

__device__ inline void SyncTeam() { GROUP > kWarp ? __syncthreads() : __syncwarp(); }
__device__ inline void SyncGroup() {
  if (GROUP > 1) SyncTeam();
}

// Two calls need a SyncGroup between them.
template <typename Unsigned>
__device__ inline Unsigned GroupMax(Unsigned value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (GROUP >= kWarp && sizeof(value) == 4) {
    value = __reduce_max_sync(kEveryLane, value);
  } else
#endif
  {
#pragma unroll
    for (int distance = 1; distance < GROUP && distance < kWarp; distance *= 2)
      value = max(value, __shfl_xor_sync(kEveryLane, value, distance));
  }
  if constexpr (GROUP > kWarp) {
    __shared__ Unsigned by_warp[2];
    if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = max(by_warp[0], by_warp[1]);
  }
  return value;
}

// Gives a bit for each of the group's lanes in this warp.
__device__ inline unsigned GroupBallot(bool is_set) {
  if (GROUP == 1) return is_set;
  const unsigned all = __ballot_sync(kEveryLane, is_set);
  return GROUP < kWarp ? all >> Group() * GROUP & ((1u << GROUP % kWarp) - 1) : all;
}

// Gives the value that one of each `kLanes` neighbouring lanes has.
template <int kLanes, typename Value>
__device__ inline Value FromLane(int lane, Value value) {
  if constexpr (kLanes == 1) {
    return value;
  } else if constexpr (sizeof(Value) > sizeof(Real)) {
    return {FromLane<kLanes>(lane, value.re), FromLane<kLanes>(lane, value.im)};
  } else {
    return __shfl_sync(kEveryLane, value, lane, kLanes);
  }
}

template <int kNumber>
struct Index {
  static constexpr int value = kNumber;
};

// Calls `body` with each `Index` below `kCount`. An array stays in registers only if its every
// index is a constant, and the compiler gives up on unrolling a large loop.
template <int kCount, int kFirst = 0, typename Body>
__device__ __forceinline__ void Repeat(Body&& body) {
  if constexpr (kFirst < kCount) {
    body(Index<kFirst>{});
    Repeat<kCount, kFirst + 1>(body);
  }
}

// The matrices of one team.
struct Share {
  __device__ explicit Share(long long batch, long long team = Team())
      : first(team * kMatrices), count(min(batch - first, 1ll * kMatrices)) {}

  __device__ bool HasOwn() const { return Group() < count; }
  __device__ long long Own() const { return first + Group(); }

  long long first;
  int count;
};

template <typename Shared>
__device__ inline Shared& TeamMemory() {
  static_assert(sizeof(Shared) == TEAM_BYTES);
  extern __shared__ uint4 memory[];
  return reinterpret_cast<Shared*>(memory)[threadIdx.x / kTeam];
}

// The copy passes through no register, so all of a team's loads can be under way at once.
template <typename Unit>
__device__ inline void StartCopy(Unit* shared, const Unit* global) {
#if __CUDA_ARCH__ >= 800
  const unsigned to = __cvta_generic_to_shared(shared);
  const auto from = __cvta_generic_to_global(global);
  if constexpr (sizeof(Unit) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(sizeof(Unit))
                 : "memory");
  }
#else
  *shared = *global;
#endif
}

__device__ inline void AwaitLoads() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  SyncTeam();
}

template <int kLength>
struct alignas(kLength * sizeof(Number)) Pack {
  Number at[kLength];
};

// A team's matrices in shared memory. A thread moves `kPackLength` elements of a row at once. If
// that divides a row, the arrays in global memory must be aligned to a pack too.
template <int kRows, int kColumns, int kPackLength, int kRowStride, int kMatrixStride>
class alignas(16) Stack {
 public:
  static constexpr int kPack = kPackLength;
  static_assert(kRowStride % kPack == 0 && kMatrixStride % kPack == 0);
  static_assert(kRowStride >= kColumns && kMatrixStride >= kRows * kRowStride);

  // These two reach into the group's own matrix.
  __device__ Number& operator()(int i, int j) {
    return reinterpret_cast<Number*>(&PackAt(i, 0))[j];
  }
  __device__ Pack<kPack>& PackAt(int i, int pack) {
    // Counting in bytes keeps clear of the fault that `MisleadsAssembler` looks for.
    constexpr int kBytes = sizeof(Number);
    char* const row = reinterpret_cast<char*>(packs_) + Group() * (kMatrixStride * kBytes) +
                      i * (kRowStride * kBytes);
    return reinterpret_cast<Pack<kPack>*>(row)[pack];
  }

  // `AwaitLoads` must follow.
  __device__ void StartLoad(const Number* array, Share share) {
    const Unit* const from = reinterpret_cast<const Unit*>(array) + FirstUnit(share);
    ForEachUnit(share, [&](Unit* staged, int offset) { StartCopy(staged, from + offset); });
  }

  // `SyncTeam` must come first.
  __device__ void Store(Number* array, Share share) {
    Unit* const to = reinterpret_cast<Unit*>(array) + FirstUnit(share);
    ForEachUnit(share, [&](Unit* staged, int offset) { to[offset] = *staged; });
  }

 private:
  static constexpr int kUnitLength = kColumns % kPack == 0 ? kPack : 1;
  static constexpr unsigned kRowUnits = kColumns / kUnitLength, kUnits = kRows * kRowUnits;
  using Unit = Pack<kUnitLength>;

  __device__ static long long FirstUnit(Share share) {
    return share.first * kUnits + threadIdx.x % kTeam;
  }

  // Gives `action` each of the thread's units, and its distance from the first in global memory.
  template <typename Action>
  __device__ __forceinline__ void ForEachUnit(Share share, Action action) {
    constexpr int kRowPadding = (kRowStride - kColumns) / kUnitLength;
    constexpr int kMatrixPadding = (kMatrixStride - kRows * kRowStride) / kUnitLength;
    const int lane = threadIdx.x % kTeam, left = share.count * kUnits - lane;
    Unit* const first = reinterpret_cast<Unit*>(packs_) + lane;
#pragma unroll 16
    for (int offset = 0; offset < kMatrices * int{kUnits}; offset += kTeam) {
      const unsigned index = offset + lane;
      const int padding = index / kRowUnits * kRowPadding + index / kUnits * kMatrixPadding;
      if (offset < left) action(first + offset + padding, offset);
    }
  }

  Pack<kPack> packs_[kMatrices * kMatrixStride / kPack];
};
