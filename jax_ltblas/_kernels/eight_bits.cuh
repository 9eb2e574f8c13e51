// The quantising kernels share this code. The host defines INPUT and OUTPUT as a Type.
#pragma once

#include "narrowing.cuh"

constexpr int kPatch = 8;
constexpr int kInputBytes = INPUT == float32 ? 4 : 2, kWords = kPatch * kInputBytes / 4;
constexpr unsigned kAllLanes = ~0u;

// One thread holds this input: 8 runs of 8 consecutive elements.
struct Patch {
  // The assembly is volatile, or the compiler would keep every element in a register of its own.
  __device__ float At(int i, int j) const {
    if (INPUT == float32) return __uint_as_float(words[i][j % kWords]);
    const unsigned word = words[i][j / 2];
    float value;
    if (INPUT == float16) {
      asm volatile("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(word >> j % 2 * 16)));
    } else {
      asm volatile("prmt.b32 %0, %1, 0, %2;"
                   : "=f"(value)
                   : "r"(word), "r"(j % 2 ? 0x3244 : 0x1044));
    }
    return value;
  }

  static __device__ void LoadVectors(unsigned (&row)[kWords], const char* x, bool is_inside) {
#pragma unroll
    for (int w = 0; w < kWords; w += 4) {
      const uint4 vector = is_inside ? __ldg((const uint4*)x + w / 4) : uint4{};
      row[w] = vector.x, row[w + 1] = vector.y, row[w + 2] = vector.z, row[w + 3] = vector.w;
    }
  }

  static __device__ void LoadElements(unsigned (&row)[kWords], const char* x, int count) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if (INPUT == float32) {
        row[w] = w < count ? __ldg((const unsigned*)x + w) : 0;
      } else {
        const unsigned low = 2 * w < count ? __ldg((const unsigned short*)x + 2 * w) : 0;
        const unsigned high = 2 * w + 1 < count ? __ldg((const unsigned short*)x + 2 * w + 1) : 0;
        row[w] = low | high << 16;
      }
    }
  }

  unsigned words[kPatch][kWords];
};

// Gives the largest value among lanes.
__device__ unsigned AcrossLanes(unsigned value, int first_step, int end) {
#pragma unroll
  for (int step = first_step; step < end; step *= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// Writes 8 bytes of a row-major matrix, less any that lie beyond it.
__device__ void Store(uint2 bytes, char* matrix, int rows, int columns, int row, int column) {
  if (row >= rows || column >= columns) return;
  char* place = matrix + (long long)row * columns + column;
  if (columns % kPatch == 0 && (unsigned long long)matrix % kPatch == 0) {
    *(uint2*)place = bytes;
    return;
  }
#pragma unroll
  for (int j = 0; j < kPatch; ++j) {
    if (column + j < columns) place[j] = (j < 4 ? bytes.x : bytes.y) >> j % 4 * 8;
  }
}
