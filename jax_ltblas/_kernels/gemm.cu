// The GEMM with a bias and an activation. gemm.cuh says how it works.

#include "gemm_epilogue.cuh"

using Epilogue = Writing;

#include "gemm.cuh"

// A is [matrices, M, K] and B is [matrices, N, K], each with its last two axes either way round.
extern "C" __global__ void __launch_bounds__((1 + kMultipliers) * kWarpgroup, 1)
    ltblas_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
#if K_PARTS > 1
                const __grid_constant__ TensorMap second_a,
                const __grid_constant__ TensorMap second_b,
#elif IS_8_BITS
                const float* a_scales, const float* b_scales,
#endif
                Result* result, Result* preactivation,
#if STORES_BOXES
                const __grid_constant__ TensorMap result_map,
                const __grid_constant__ TensorMap preactivation_map,
#endif
                const Result* bias, const int* sizes, const int* offsets, int* counter, int batch,
                int m, int n, int k, int a_step, int b_step, int sizes_step, int groups,
                int all_groups) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = Warp();
#if K_PARTS > 1
  const Operands operands{a, b, second_a, second_b, {}};
#elif IS_8_BITS
  const Operands operands{a, b, a, b, {}, {a_scales, b_scales, b_scales}};
#else
  const Operands operands{a, b, a, b, {}};
#endif
  Open(shared, operands);
  // The loading warpgroup gives up the registers that the multipliers' sums need.
  if (warp < 4) {
    LowerRegistersTo<56>();
    const Problem problem{batch,      m,      n,          k,     a_step, b_step,
                          sizes_step, groups, all_groups, sizes, offsets};
    if (warp == 0) Load(shared, operands, problem, counter);
  } else {
    RaiseRegistersTo<224>();
    Epilogue epilogue{
        {nullptr, result, m, n}, {nullptr, preactivation, m, n}, bias, {shared.staging[warp - 4]}};
#if STORES_BOXES
    epilogue.result.map = &result_map;
    epilogue.preactivation.map = &preactivation_map;
#endif
    Multiply(shared, epilogue, warp - 4);
  }
  Leave();
}
