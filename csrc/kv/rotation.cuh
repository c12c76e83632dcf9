// Turbo's rotation of a run of 128 values, of which each of 128 / kCount adjacent lanes holds kCount.
#pragma once

#include "ptx/warp.cuh"
#include "spec.cuh"

namespace turbo_fattn {

template <int kCount>
DEVICE void flip_signs(float (&x)[kCount], uint64_t low_signs, uint64_t high_signs) {
  const int first = lane_index() * kCount % kRun;
  const uint32_t signs = (first < 64 ? low_signs : high_signs) >> first % 64;
  UNROLL for (int i = 0; i < kCount; ++i) x[i] = signs >> i & 1 ? -x[i] : x[i];
}

template <int kStride, int kCount>
DEVICE void butterflies(float (&x)[kCount]) {
  UNROLL for (int pair = 0; pair < kCount / 2; ++pair) {
    const int i = pair / kStride * 2 * kStride + pair % kStride;
    const float low = x[i], high = x[i + kStride];
    x[i] = __fadd_rn(low, high);
    x[i + kStride] = __fsub_rn(low, high);
  }
  if constexpr (2 * kStride < kCount) butterflies<2 * kStride>(x);
}

// The encoder's bytes depend on the order and rounding of these steps, which the CPU back end shares.
template <int kCount>
DEVICE void hadamard(float (&x)[kCount]) {
  butterflies<1>(x);
  UNROLL for (int bit = 1; bit < kRun / kCount; bit *= 2) {
    const float sign = lane_index() & bit ? -1.0f : 1.0f;
    UNROLL for (int i = 0; i < kCount; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(kAllLanes, x[i], bit));
  }
  UNROLL for (int i = 0; i < kCount; ++i) x[i] = __fmul_rn(x[i], kHadamardScale);
}

template <int kCount>
DEVICE void rotate(float (&x)[kCount]) {
  flip_signs(x, kSignsBeforeLow, kSignsBeforeHigh);
  hadamard(x);
  flip_signs(x, kSignsAfterLow, kSignsAfterHigh);
}

template <int kCount>
DEVICE void unrotate(float (&x)[kCount]) {
  flip_signs(x, kSignsAfterLow, kSignsAfterHigh);
  hadamard(x);
  flip_signs(x, kSignsBeforeLow, kSignsBeforeHigh);
}

}  // namespace turbo_fattn
