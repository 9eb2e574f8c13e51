// The GEMM that makes an MLP's hidden values, or with IS_BACKWARD its pre-activations' cotangents.
//
// This epilogue is too long to run between tiles. So a multiplying warp rounds its sums into a tray
// in shared memory, and finishes only OWN_ROWS of them. The loading warpgroup's other three warps
// finish the rest while the next tile is summed.
//
// The first pre-activation is the one that is activated. With IS_GATED, a second one multiplies
// that. The host also defines HAS_BIAS, ACTIVATION and BACK_THROUGH_ACTIVATION. Widths are
// multiples of eight.

#include "gemm_patches.cuh"

// A fourth warpgroup would leave each thread fewer registers than the widest `wgmma` needs.
constexpr int kFinishers = 3, kParts = 1 + IS_GATED;
// A lane takes eight neighbours in a row, so a warp takes one row or more in a turn.
constexpr int kLanesPerRow = TILE_N / B_PARTS / 8, kRowsAtOnce = 32 / kLanesPerRow;
static_assert(RESULT_BYTES == 2 && 32 % kLanesPerRow == 0 && OWN_ROWS % kRowsAtOnce == 0);
static_assert(B_PARTS == (IS_BACKWARD ? 1 : kParts));

struct Tray {
  // The padding spreads a column over the banks.
  uint4 rows[kWarpRows][TILE_N / 8 + 1];
  Barrier full, empty;
  // Its column is negative after the last tile.
  Patch patch;
};

struct Eight {
  __device__ Eight() : values{} {}

  __device__ explicit Eight(uint4 bits) {
    const unsigned words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = Widen(static_cast<Result>(words[i / 2] >> i % 2 * 16));
  }

  __device__ uint4 Rounded() const {
    return {Word(values), Word(values + 2), Word(values + 4), Word(values + 6)};
  }

  float values[8];
};

// A branch would keep the compiler from mixing the turns, and a lone warp has nothing else to do.
__device__ __forceinline__ void StoreIf(bool is_wanted, Result* to, uint4 bits) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"(
          int{is_wanted}),
      "l"(__cvta_generic_to_global(to)), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
}

// One pre-activation's arrays, each of which may be null. Their rows have `pitch` elements, since
// both parts may lie side by side.
struct Part {
  Result *preactivation, *cotangent;
  const Result* bias;
  // This has two rows for each tray: the cotangent's sums over the own rows, and over the rest.
  float* sums;
  int first_column;
};

struct Arrays {
  Part parts[2];
  Result* hidden;
  int n, pitch;
};

// Finishes `kRows` of a tray's rows. A lane beyond the arrays reads their edge, and writes nothing.
template <int kFirstRow, int kRows, bool kIsRest>
struct Finishing {
  // The turns of a run are loaded together.
  static constexpr int kTurns = kRows / kRowsAtOnce, kRun = kTurns % 4 == 0   ? 4
                                                            : kTurns % 2 == 0 ? 2
                                                                              : 1;

  struct Run {
    uint4 bits[kRun][kParts];
  };

  __device__ Finishing(const Arrays& arrays, const Tray& tray, const Patch& patch)
      : arrays(arrays),
        tray(tray),
        top(patch.row),
        last_row(min(patch.row_end - patch.row, kWarpRows) - 1) {
    const int wanted = patch.column + Piece() * 8;
    has_column = wanted < arrays.n, column = min(wanted, arrays.n - 8);
  }

  __device__ __forceinline__ void Go() const {
    if (last_row >= 0) IS_BACKWARD ? Backward() : Forward();
  }

  __device__ static int Piece() { return threadIdx.x % kLanesPerRow; }
  __device__ static int RowOf(int turn) {
    return kFirstRow + turn * kRowsAtOnce + threadIdx.x % 32 / kLanesPerRow;
  }
  __device__ bool Has(int turn) const { return has_column && RowOf(turn) <= last_row; }

  __device__ Result* At(Result* array, int part, int row) const {
    return array + (1ll * top * arrays.pitch + arrays.parts[part].first_column + column) +
           1ll * row * arrays.pitch;
  }

  __device__ __forceinline__ void Forward() const {
    Eight biases[kParts];
#pragma unroll
    for (int part = 0; part < kParts && HAS_BIAS && kTurns > 0; ++part) {
      const Part& own = arrays.parts[part];
      if (own.bias)
        biases[part] =
            Eight(__ldg(reinterpret_cast<const uint4*>(own.bias + own.first_column + column)));
    }
#pragma unroll 1
    for (int first_turn = 0; first_turn < kTurns; first_turn += kRun) {
      Run run;
#pragma unroll
      for (int i = 0; i < kRun * kParts; ++i)
        run.bits[i / kParts][i % kParts] =
            tray.rows[RowOf(first_turn + i / kParts)][i % kParts * kLanesPerRow + Piece()];
#pragma unroll
      for (int step = 0; step < kRun; ++step) Activate(first_turn + step, run.bits[step], biases);
    }
  }

  __device__ __forceinline__ void Activate(int turn, const uint4* sums, const Eight* biases) const {
    Eight values[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Eight biased(sums[part]);
#pragma unroll
      for (int i = 0; i < 8; ++i) biased.values[i] += biases[part].values[i];
      const uint4 bits = HAS_BIAS ? biased.Rounded() : sums[part];
      Result* const kept = arrays.parts[part].preactivation;
      StoreIf(kept && Has(turn), At(kept, part, RowOf(turn)), bits);
      values[part] = Eight(bits);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[0].values[i] =
          ACTIVATION(values[0].values[i]) * (IS_GATED ? values[kParts - 1].values[i] : 1);
    StoreIf(Has(turn),
            arrays.hidden + (1ll * top * arrays.n + column) + 1ll * RowOf(turn) * arrays.n,
            values[0].Rounded());
  }

  __device__ __forceinline__ Run Preactivations(int first_turn) const {
    Run run;
#pragma unroll
    for (int i = 0; i < kRun * kParts; ++i) {
      const int row = min(RowOf(first_turn + i / kParts), last_row), part = i % kParts;
      run.bits[i / kParts][part] =
          __ldcs(reinterpret_cast<const uint4*>(At(arrays.parts[part].preactivation, part, row)));
    }
    return run;
  }

  __device__ __forceinline__ void Backward() const {
    Eight totals[kParts];
    Run next = kTurns > 0 ? Preactivations(0) : Run{};
#pragma unroll 1
    for (int first_turn = 0; first_turn < kTurns; first_turn += kRun) {
      const Run run = next;
      // As a branch, this stays ahead of the arithmetic that hides its latency.
      if (first_turn + kRun < kTurns) next = Preactivations(first_turn + kRun);
      __syncwarp();
      uint4 given[kRun];
#pragma unroll
      for (int step = 0; step < kRun; ++step)
        given[step] = tray.rows[RowOf(first_turn + step)][Piece()];
#pragma unroll
      for (int step = 0; step < kRun; ++step)
        GoBack(first_turn + step, Eight(given[step]), run.bits[step], totals);
    }
#pragma unroll
    for (int part = 0; part < kParts && HAS_BIAS; ++part)
      WriteSums(arrays.parts[part], totals[part]);
  }

  __device__ __forceinline__ void GoBack(int turn, Eight given, const uint4* preactivations,
                                         Eight* totals) const {
    const Eight first(preactivations[0]), second(preactivations[kParts - 1]);
    Eight cotangents[kParts];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float x = first.values[i], cotangent = given.values[i];
      cotangents[kParts - 1].values[i] = cotangent * ACTIVATION(x);
      cotangents[0].values[i] =
          BACK_THROUGH_ACTIVATION(x, IS_GATED ? cotangent * second.values[i] : cotangent);
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      StoreIf(Has(turn), At(arrays.parts[part].cotangent, part, RowOf(turn)),
              cotangents[part].Rounded());
#pragma unroll
      for (int i = 0; i < 8 && HAS_BIAS; ++i) {
        if (RowOf(turn) <= last_row) totals[part].values[i] += cotangents[part].values[i];
      }
    }
  }

  __device__ __forceinline__ void WriteSums(const Part& part, Eight total) const {
#pragma unroll
    for (int distance = kLanesPerRow; distance < 32; distance *= 2) {
#pragma unroll
      for (float& value : total.values) value += __shfl_xor_sync(~0u, value, distance);
    }
    if (!part.sums || !has_column || RowOf(0) > kFirstRow) return;
    const long long row = top / kWarpRows * 2 + kIsRest;
    float4* const to =
        reinterpret_cast<float4*>(part.sums + row * arrays.pitch + part.first_column + column);
    const float* sums = total.values;
    to[0] = {sums[0], sums[1], sums[2], sums[3]}, to[1] = {sums[4], sums[5], sums[6], sums[7]};
  }

  const Arrays& arrays;
  const Tray& tray;
  // The rows count from `top`.
  int top, last_row, column;
  bool has_column;
};

struct Epilogue {
  using Staging = Tray[kMultiplyingWarps];

  __device__ __forceinline__ void Begin(Sums& sums, const Patch& patch, int depth) {
    // Left undefined, the sums would keep their registers through `AfterTile` too.
#pragma unroll
    for (int i = 0; i < TILE_N / 2 && OWN_ROWS > 0; ++i) sums[i] = 0;
    // The pre-activations take about this many stages to reach L2.
    constexpr int kLead = 4;
    coming = patch, stages_to_prefetch = max((depth + kBox - 1) / kBox - kLead, 1);
  }

  __device__ __forceinline__ void AfterStage() {
    if (!IS_BACKWARD || --stages_to_prefetch != 0) return;
    const int bytes = min(arrays.n - coming.column, TILE_N) * sizeof(Result);
    const int rows = min(coming.row_end - coming.row, kWarpRows);
    if (bytes > 0 && IsElected()) {
#pragma unroll 1
      for (int row = 0; row < rows; ++row) {
        const long long start = 1ll * (coming.row + row) * arrays.pitch + coming.column;
#pragma unroll
        for (int part = 0; part < kParts; ++part)
          PrefetchBytes(arrays.parts[part].preactivation + arrays.parts[part].first_column + start,
                        bytes);
      }
    }
    __syncwarp();
  }

  __device__ void AfterSums() {}

  __device__ __forceinline__ void Finish(const Sums& sums, const Patch& patch) {
    const int lane = threadIdx.x % 32;
    AwaitTray();
#pragma unroll
    for (int i = 0; i < TILE_N / 16; ++i) {
      const float* own = sums + 8 * i;
      const unsigned words[] = {Word(own), Word(own + 2), Word(own + 4), Word(own + 6)};
      StoreSquare(&tray.rows[lane % 16][2 * i + lane / 16], words);
    }
    Pass(patch);
  }

  __device__ void WriteZeros(const Patch& patch) {
    AwaitTray();
#pragma unroll 1
    for (int row = 0; row < kWarpRows && patch.row < patch.row_end; ++row) {
      if (threadIdx.x % 32 < TILE_N / 8) tray.rows[row][threadIdx.x % 32] = {};
    }
    Pass(patch);
  }

  __device__ __forceinline__ void AfterTile(const Patch& patch) const {
    Finishing<0, OWN_ROWS, false>(arrays, tray, patch).Go();
  }

  __device__ void Close() {
    AwaitTray();
    Pass({0, 0, 0, -1});
  }

  __device__ void AwaitTray() const {
    tray.empty.Wait(parity ^ 1);
    __syncwarp();
  }

  __device__ void Pass(const Patch& patch) {
    if (threadIdx.x % 32 == 0) tray.patch = patch;
    tray.full.Arrive();
    __syncwarp();
    parity ^= 1;
  }

  const Arrays& arrays;
  Tray& tray;
  unsigned parity = 0;
  Patch coming;
  int stages_to_prefetch;
};

#include "gemm.cuh"

// A finishing warp takes every third tray of each tile.
__device__ __forceinline__ void Serve(const Arrays& arrays, Epilogue::Staging& trays, int first) {
#pragma unroll 1
  for (int number = first, parity = 0;;) {
    Tray& tray = trays[number];
    tray.full.Wait(parity);
    __syncwarp();
    const Patch patch = tray.patch;
    if (patch.column < 0) return;
    Finishing<OWN_ROWS, kWarpRows - OWN_ROWS, true>(arrays, tray, patch).Go();
    tray.empty.Arrive();
    number += kFinishers;
    if (number >= kMultiplyingWarps) number = first, parity ^= 1;
  }
}

// A is [1, M, K], and each B is as for gemm.cu. With ragged rows, there is no bias.
extern "C" __global__ void __launch_bounds__((1 + kMultipliers) * kWarpgroup, 1)
    ltblas_hidden(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                  const __grid_constant__ TensorMap second_b, Result* hidden, Result* first,
                  Result* second, Result* first_cotangent, Result* second_cotangent,
                  const Result* first_bias, const Result* second_bias, float* first_sums,
                  float* second_sums, const int* sizes, int* counter, int m, int n, int k,
                  int groups, int pitch, int first_column, int second_column) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = Warp();
  const Operands operands{a, b, a, second_b, {IS_BACKWARD ? 0 : first_column, second_column}};
  if (threadIdx.x < kMultiplyingWarps) {
    shared.staging[threadIdx.x].full.Initialise(32);
    shared.staging[threadIdx.x].empty.Initialise(32);
  }
  Open(shared, operands);
  const Part first_part{first, first_cotangent, first_bias, first_sums, first_column};
  const Part second_part{second, second_cotangent, second_bias, second_sums, second_column};
  const Arrays arrays{{first_part, second_part}, hidden, n, pitch};
  if (warp == 0) {
    Load(shared, operands, {1, m, n, k, 0, 0, 0, groups, groups, sizes}, counter);
  } else if (warp < 4) {
    Serve(arrays, shared.staging, warp - 1);
  } else {
    Multiply(shared, {arrays, shared.staging[warp - 4]}, warp - 4);
  }
  Leave();
}
