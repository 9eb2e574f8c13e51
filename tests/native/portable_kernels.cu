// Kernels that test the launcher on any card from compute capability 8.0.

#include "indices.cuh"
#include "numbers.cuh"

struct alignas(16) Complex128 {
  double re, im;
};

// This is no generic lambda, because CUDA 12's NVRTC takes one for a host function.
template <typename... Values>
__device__ void WriteRows(char (*rows)[16], const Values&... values) {
  (memcpy(*rows++, &values, sizeof values), ...);
}

// Writes each argument's bytes at the start of a row of 16. The pointer `absent` is one of them.
extern "C" __global__ void echo(char (*rows)[16], const float* absent, bool flag, signed char i8,
                                unsigned short bf16, int i32, float f32, long long i64, double f64,
                                Complex128 c128, long long size, int short_size) {
  WriteRows(rows, absent, flag, i8, bf16, i32, f32, i64, f64, c128, size, short_size);
}

// y may be x.
extern "C" __global__ void scaled_conjugate(const Number* x, Number* y, long long count) {
  for (long long i = FirstIndex(); i < count; i += ThreadCount()) {
    y[i] = Conjugate(x[i]) * Real(SCALE);
  }
}

extern "C" __global__ void histogram(const int* x, int* counts, long long count) {
  for (long long i = FirstIndex(); i < count; i += ThreadCount()) atomicAdd(counts + x[i], 1);
}

// One block reverses x, by way of the scratch buffer and then of shared memory.
extern "C" __global__ void __launch_bounds__(256)
    reverse(const int* x, int* scratch, int* y, int count) {
  extern __shared__ int staged[];
  for (int i = threadIdx.x; i < count; i += blockDim.x) scratch[count - 1 - i] = x[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) staged[count - 1 - i] = scratch[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) y[i] = staged[count - 1 - i];
}

extern "C" __global__ void report_build(unsigned* out) {
  const unsigned values[] = {__CUDA_ARCH__, gridDim.x,  gridDim.y, gridDim.z,
                             blockDim.x,    blockDim.y, blockDim.z};
  for (int i = 0; i < 7; ++i) out[i] = values[i];
}

#ifdef MISLEADS_ASSEMBLER
// Swaps each of 32 places for what lies there after lane i has written i to place 5 i. The PTX is
// written out, so that every NVRTC gives the same. ptxas would scale the store's index by 16.
extern "C" __global__ void mixed_sizes(int* places) {
  extern __shared__ int words[];
  for (int i = threadIdx.x; i < 2048; i += 32) words[i] = 0;
  __syncwarp();
  asm volatile(R"({
    .reg .b32 i, j, k, x, y;
    .reg .b64 base, di, dj, dk, a, b, c;
    mov.u64 base, words;
    mul.lo.s32 i, %0, 15;
    mul.wide.u32 di, i, 16;
    add.s64 a, base, di;
    ld.shared.u32 x, [a];
    mul.lo.s32 j, %0, 3;
    mul.wide.u32 dj, j, 16;
    add.s64 b, base, dj;
    ld.shared.u32 y, [b];
    add.s32 x, x, y;
    add.s32 x, x, %0;
    bar.warp.sync -1;
    mul.lo.s32 k, %0, 5;
    mul.wide.u32 dk, k, 4;
    add.s64 c, base, dk;
    st.shared.u32 [c], x;
  })" ::"r"(threadIdx.x % 32)
               : "memory");
  __syncwarp();
  places[threadIdx.x] = words[places[threadIdx.x]];
}
#endif
