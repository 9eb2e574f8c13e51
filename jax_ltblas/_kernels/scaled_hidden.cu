// The 8-bit GEMM that makes an MLP's hidden values, and quantises them in blocks of 1×128.
//
// A tile has one such block of each row. With two B_PARTS, the first is activated and the second
// multiplies that. A bias goes to the last. The width is a multiple of 16.

#include "gemm_epilogue.cuh"
#include "narrowing.cuh"

constexpr int kBlock = 128, kPartSums = kBlock / 2;
static_assert(TILE_N == kBlock * B_PARTS && STORES_BOXES);

struct Epilogue {
  using Staging = Writing::Staging;

  __device__ void Begin(Sums&, const Patch&, int) {}
  __device__ void AfterStage() {}
  __device__ void AfterSums() {}
  __device__ void AfterTile(const Patch&) {}
  __device__ void Close() { WaitForStores<0>(); }

  __device__ __forceinline__ void WriteZeros(const Patch& patch) {
    Sums zeros = {};
    Finish(zeros, patch);
  }

  __device__ __forceinline__ void Finish(Sums& sums, const Patch& patch) {
    const int n = preactivations[0].n;
    if (patch.row >= patch.row_end || patch.column >= n) return;
#pragma unroll
    for (int i = 0; i < kPartSums && HAS_BIAS; ++i) {
      const int column = patch.column + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (column < n) sums[kSumsPerThread - kPartSums + i] += Widen(__ldg(bias + column));
    }
    RoundAndKeep(sums, patch);
    unsigned largest[2] = {};
#pragma unroll
    for (int i = 0; i < kPartSums; ++i) {
      sums[i] = ACTIVATION(sums[i]) * (B_PARTS > 1 ? sums[kSumsPerThread - kPartSums + i] : 1);
      largest[i / 2 % 2] = max(largest[i / 2 % 2], __float_as_uint(sums[i]) & kMagnitudeBits);
    }
    Quantize(sums, largest, patch);
  }

  // The backward pass starts from the rounded pre-activations, so the activation does too.
  __device__ __forceinline__ void RoundAndKeep(Sums& sums, const Patch& patch) {
    constexpr int kWords = Writer::kWords, kPartPieces = kBlock / Writer::kColumns;
#pragma unroll
    for (int piece = 0; piece < B_PARTS * kPartPieces; ++piece) {
      unsigned words[kWords];
      Writing::Round<Identity>(sums, piece, words);
      if (KEEPS_PREACTIVATION)
        writer.Write(words, preactivations[piece / kPartPieces], patch, piece % kPartPieces);
#pragma unroll
      for (int i = 0; i < 2 * kWords && RESULT_BYTES == 2; ++i)
        sums[Writer::SumOf(piece, 0) + i] = Widen(static_cast<Result>(words[i / 2] >> i % 2 * 16));
    }
  }

  __device__ __forceinline__ void Quantize(const Sums& values, unsigned (&largest)[2],
                                           const Patch& patch) {
    const int lane = threadIdx.x % 32, m = preactivations[0].m, n = preactivations[0].n;
    // The XOR spreads a column of 16-byte units over the banks.
    uint4* const units = reinterpret_cast<uint4*>(&writer.staging[writer.next]);
    WaitForStores<1>();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unsigned most = max(largest[half], __shfl_xor_sync(~0u, largest[half], 1));
      most = max(most, __shfl_xor_sync(~0u, most, 2));
      const float scale = ScaleFor(most), inverse = __frcp_rn(scale);
      const int row = lane / 4 + 8 * half;
      if (lane % 4 == 0 && patch.row + row < patch.row_end)
        scales[1ll * (patch.column / kBlock) * m + patch.row + row] = scale;
#pragma unroll
      for (int j = 0; j < kBlock / 8; ++j) {
        const float* const pair = values + 4 * j + 2 * half;
        auto* const unit = reinterpret_cast<unsigned short*>(units + row * 8 + (j / 2 ^ lane / 4));
        unit[j % 2 * 4 + lane % 4] = Narrow(pair[0] * inverse, pair[1] * inverse);
      }
    }
    __syncwarp();
#pragma unroll
    for (int row = lane / 8; row < kWarpRows; row += 4) {
      const int column = patch.column + lane % 8 * 16;
      if (patch.row + row < patch.row_end && column < n) {
        *reinterpret_cast<uint4*>(hidden + 1ll * (patch.row + row) * n + column) =
            units[row * 8 + (lane % 8 ^ row % 8)];
      }
    }
    __syncwarp();
  }

  Destination preactivations[2];
  const Result* bias;
  char* hidden;
  float* scales;
  Writer writer;
};

#include "gemm.cuh"

// A is [1, M, K], and each B is [groups, N, K]. The scales that it writes are [N / 128, M].
extern "C" __global__ void __launch_bounds__((1 + kMultipliers) * kWarpgroup, 1)
    ltblas_scaled_hidden(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                         const __grid_constant__ TensorMap second_b, const float* a_scales,
                         const float* b_scales, const float* second_b_scales, const Result* bias,
                         char* hidden, float* scales,
#if KEEPS_PREACTIVATION
                         Result* first, Result* second, const __grid_constant__ TensorMap first_map,
                         const __grid_constant__ TensorMap second_map,
#endif
                         const int* sizes, int* counter, int m, int n, int k, int groups) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = Warp();
  const Operands operands{a, b, a, second_b, {}, {a_scales, b_scales, second_b_scales}};
  Open(shared, operands);
  if (warp < 4) {
    LowerRegistersTo<56>();
    if (warp == 0) Load(shared, operands, {1, m, n, k, 0, 0, 0, groups, groups, sizes}, counter);
  } else {
    RaiseRegistersTo<224>();
    const Destination nowhere{nullptr, nullptr, m, n};
    Epilogue epilogue{{nowhere, nowhere}, bias, hidden, scales, {shared.staging[warp - 4]}};
#if KEEPS_PREACTIVATION
    epilogue.preactivations[0] = {&first_map, first, m, n};
    epilogue.preactivations[1] = {&second_map, second, m, n};
#endif
    Multiply(shared, epilogue, warp - 4);
  }
  Leave();
}
