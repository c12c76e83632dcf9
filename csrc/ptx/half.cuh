// Conversions to and from the 16-bit floats, held as plain bits. A pair has its first value in the low half.
#pragma once

#include "ptx/warp.cuh"

namespace turbo_fattn {

constexpr float kLargestHalf = 65504.0f;
constexpr float kLargestBfloat = 0x1.fep127f;

DEVICE float from_half(uint16_t bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

DEVICE float from_bfloat(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }

DEVICE uint16_t to_half(float value) {
  uint16_t result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
}

DEVICE uint32_t join_halves(uint32_t low, uint32_t high) { return __byte_perm(low, high, 0x5410); }

DEVICE uint32_t to_half_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t result;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(low), "f"(high));
  return result;
#else
  return join_halves(to_half(low), to_half(high));
#endif
}

DEVICE uint32_t to_bfloat_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t result;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(low), "f"(high));
  return result;
#else
  const auto round = [](float value) {
    const uint32_t bits = __float_as_uint(value);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return join_halves(round(low), round(high));
#endif
}

DEVICE uint32_t subtract_half_pairs(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("sub.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

DEVICE uint32_t multiply_half_pairs(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

}  // namespace turbo_fattn
