// Hopper's tensor copies (TMA), the barriers that they complete on, and clusters.
#pragma once

// A kernel takes one as `const __grid_constant__ TensorMap`. It is the driver's CUtensorMap.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

__device__ inline unsigned SharedAddress(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// A thread calls this between its own stores to shared memory and a tensor copy that reads them.
__device__ inline void FenceBeforeCopy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A whole warp calls this, and the same one lane gets true each time. Start tensor copies under it.
// Under a test of the lane, ptxas 13.0 loops over lanes, and can give a copy an earlier one's row.
__device__ inline bool IsElected() {
  unsigned is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
               : "=r"(is_elected));
  return is_elected;
}

// A whole warpgroup calls one of these, to change how many registers each of its threads has.
template <int kCount>
__device__ __forceinline__ void LowerRegistersTo() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void RaiseRegistersTo() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Bounds a wait, so that a fault traps after some seconds and cannot hang the card.
struct Deadline {
  __device__ void Check() const {
    constexpr long long kMostCycles = 10'000'000'000;
    // This assembles as `trap` does, but with `trap` ptxas 13.0 leaves `setmaxnreg`'s gain unused.
    if (clock64() - start > kMostCycles) asm volatile("brkpt;");
  }

  long long start = clock64();
};

// An mbarrier, which lives in shared memory.
struct Barrier {
  // One thread calls this, and the block synchronises before any other uses the barrier.
  __device__ void Initialise(unsigned arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(arrivals)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    FenceBeforeCopy();
  }

  // A box counts in full, even where it crosses the array's edge.
  __device__ void ArriveExpecting(unsigned bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(this)),
        "r"(bytes)
        : "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }

  // Arrives once this thread's earlier calls of `CopyWord` are done.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(SharedAddress(this))
                 : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster.
  __device__ void ArriveInBlock(unsigned rank) {
    asm volatile(
        "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [twin];}" ::"r"(SharedAddress(this)),
        "r"(rank)
        : "memory");
  }

  __device__ void Wait(unsigned parity) {
    if (HasPassed(parity)) return;
    const Deadline deadline;
    while (!HasPassed(parity)) deadline.Check();
  }

  __device__ bool HasPassed(unsigned parity) {
    unsigned has_passed;
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p;}"
        : "=r"(has_passed)
        : "r"(SharedAddress(this)), "r"(parity)
        : "memory");
    return has_passed;
  }

  unsigned long long state;
};

// A place in a ring of stages, and the parity of their barriers on this lap.
template <int kStages>
struct Ring {
  __device__ void Advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  int stage = 0;
  unsigned parity = 0;
};

__device__ inline void CopyWord(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(to)),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}

// A box in shared memory must be aligned to 128 bytes. With a swizzle, align it to eight times the
// swizzle's bytes, since the pattern follows the address.
__device__ inline void LoadBox(void* box, const TensorMap& map, int row, int column,
                               Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];" ::"r"(SharedAddress(box)),
      "l"(&map), "r"(SharedAddress(&barrier)), "r"(column), "r"(row)
      : "memory");
}

__device__ inline void StoreBox(const void* box, const TensorMap& map, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(SharedAddress(box)), "r"(column), "r"(row)
      : "memory");
}

// These three take arrays of matrices.
__device__ inline void LoadBox(void* box, const TensorMap& map, int matrix, int row, int column,
                               Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(SharedAddress(box)),
      "l"(&map), "r"(SharedAddress(&barrier)), "r"(column), "r"(row), "r"(matrix)
      : "memory");
}

// The box and its bytes arrive at the same places in the cluster's first two blocks.
__device__ inline void LoadBoxIntoPair(void* box, const TensorMap& map, int matrix, int row,
                                       int column, Barrier& barrier) {
  constexpr unsigned short kBothBlocks = 0b11;
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(SharedAddress(box)),
      "l"(&map), "r"(SharedAddress(&barrier)), "r"(column), "r"(row), "r"(matrix), "h"(kBothBlocks)
      : "memory");
}

__device__ inline void StoreBox(const void* box, const TensorMap& map, int matrix, int row,
                                int column) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(SharedAddress(box)), "r"(column), "r"(row), "r"(matrix)
      : "memory");
}

// Adds the box to what the array holds.
__device__ inline void AddBox(const void* box, const TensorMap& map, int matrix, int row,
                              int column) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%2, %3, %4}], [%1];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(SharedAddress(box)), "r"(column), "r"(row), "r"(matrix)
      : "memory");
}

// Both addresses and the count must be multiples of 16.
__device__ inline void StoreBytes(const void* from, void* to, unsigned bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::
          "l"(__cvta_generic_to_global(to)),
      "r"(SharedAddress(from)), "r"(bytes)
      : "memory");
}

// Has L2 fetch them. The address and the count must be multiples of 16.
__device__ inline void PrefetchBytes(const void* from, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
               "r"(bytes));
}

// Returns once all but this thread's `kPending` latest stores have read their boxes.
template <int kPending = 0>
__device__ inline void WaitForStores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

__device__ inline void Prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Every thread of the cluster must call this. A block must not exit while another reads from it.
__device__ inline void SyncCluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ inline unsigned RankInCluster() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline unsigned BlocksInCluster() {
  unsigned count;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(count));
  return count;
}

// Gives the same place in the shared memory of another block of the cluster.
template <typename Value>
__device__ inline Value* InBlock(Value* pointer, unsigned rank) {
  Value* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(pointer), "r"(rank));
  return mapped;
}
