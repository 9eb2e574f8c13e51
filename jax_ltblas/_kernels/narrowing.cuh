// Chooses scales, and rounds to 8 bits. The host defines OUTPUT as a Type.
#pragma once

enum Type { float16, bfloat16, float32, int8, float8_e4m3fn, float8_e5m2 };

// As integers, magnitudes order NaN above infinity.
constexpr unsigned kMagnitudeBits = 0x7fffffff, kInfinityBits = 0x7f800000;

__device__ float ScaleFor(unsigned maximum) {
  constexpr double kLargest = OUTPUT == int8 ? 127 : OUTPUT == float8_e4m3fn ? 448 : 57344;
  constexpr float kInverse = 1 / kLargest, kSmallestNormal = 0x1p-126f;
  if (maximum >= kInfinityBits) return __uint_as_float(kMagnitudeBits);
  return maximum == 0 ? 1.0f : fmaxf(__uint_as_float(maximum) * kInverse, kSmallestNormal);
}

// Rounds to nearest and saturates. The first value goes in the low byte.
__device__ unsigned Narrow(float first, float second) {
  if (OUTPUT == int8) {
    const auto byte = [](float x) { return max(min(__float2int_rn(x), 127), -127) & 0xff; };
    return byte(first) | byte(second) << 8;
  }
  unsigned short pair = 0;
  if constexpr (OUTPUT == float8_e4m3fn) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else if constexpr (OUTPUT == float8_e5m2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
}
