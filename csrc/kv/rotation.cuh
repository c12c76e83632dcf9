// Turbo's rotation of a run of 128 values. Adjacent lanes hold kCount each, taking turns at kAdjacent.
#pragma once

#include "ptx/warp.cuh"
#include "spec.cuh"

namespace turbo_fattn {

template <int kAdjacent, int kCount>
DEVICE void flip_signs(float (&x)[kCount], uint64_t low_signs, uint64_t high_signs) {
  constexpr int kRound = kRun / kCount * kAdjacent;
  const int first = lane_index() * kAdjacent % kRound;
  UNROLL for (int i = 0; i < kCount; ++i) {
    const int place = i / kAdjacent * kRound + i % kAdjacent;
    const uint64_t half = (kRound == kRun ? first : place) < 64 ? low_signs : high_signs;
    const uint32_t signs =
        kRound == kRun ? half >> first % 64 : uint32_t(half >> place % 64 / 32 * 32) >> first;
    x[i] = signs >> place % 32 & 1 ? -x[i] : x[i];
  }
}

// The steps between a lane's own values, with strides from kStride up to, but not including, kEnd.
template <int kStride, int kEnd, int kCount>
DEVICE void butterflies(float (&x)[kCount]) {
  if constexpr (kStride < kEnd) {
    UNROLL for (int pair = 0; pair < kCount / 2; ++pair) {
      const int i = pair / kStride * 2 * kStride + pair % kStride;
      const float low = x[i], high = x[i + kStride];
      x[i] = __fadd_rn(low, high);
      x[i + kStride] = __fsub_rn(low, high);
    }
    butterflies<2 * kStride, kEnd>(x);
  }
}

// The encoder's bytes depend on the order and rounding of these steps, which the CPU back end shares.
template <int kAdjacent, int kCount>
DEVICE void hadamard(float (&x)[kCount]) {
  butterflies<1, kAdjacent>(x);
  UNROLL for (int bit = 1; bit < kRun / kCount; bit *= 2) {
    const float sign = lane_index() & bit ? -1.0f : 1.0f;
    UNROLL for (int i = 0; i < kCount; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(kAllLanes, x[i], bit));
  }
  butterflies<kAdjacent, kCount>(x);
  UNROLL for (int i = 0; i < kCount; ++i) x[i] = __fmul_rn(x[i], kHadamardScale);
}

template <int kCount>
DEVICE void rotate(float (&x)[kCount]) {
  flip_signs<kCount>(x, kSignsBeforeLow, kSignsBeforeHigh);
  hadamard<kCount>(x);
  flip_signs<kCount>(x, kSignsAfterLow, kSignsAfterHigh);
}

template <int kCount, int kAdjacent = kCount>
DEVICE void unrotate(float (&x)[kCount]) {
  flip_signs<kAdjacent>(x, kSignsAfterLow, kSignsAfterHigh);
  hadamard<kAdjacent>(x);
  flip_signs<kAdjacent>(x, kSignsBeforeLow, kSignsBeforeHigh);
}

}  // namespace turbo_fattn
