// The running state of a softmax, and how partial results over disjoint keys combine.
#pragma once

#include "kv/plain.cuh"

namespace turbo_fattn {

// Scores are kept in base 2, where the hardware's exponential works.
constexpr float kLog2E = 1.4426950408889634f;

// A key's weight is 2^(score - reference). The reference is any finite number near the largest score.
struct alignas(8) Softmax {
  float reference = -0x1p127f;
  float sum = 0;

  DEVICE float weight(float score) const { return fast_exp2(score - reference); }

  // Raises the reference to at least `level`, and returns the factor for everything weighted so far.
  DEVICE float raise_to(float level) {
    const float previous = reference;
    reference = fmaxf(reference, level);
    const float factor = weight(previous);
    sum *= factor;
    return factor;
  }
};

// On tensor cores a weight must fit f16. The reference puts the largest at 2^kWeightTarget, to leave room for
// small ones, and moves only when one passes 2^kWeightCeiling, so most tiles need no shuffle or rescaling.
constexpr float kWeightTarget = 8, kWeightCeiling = 15;
// Rounding would garble an offset from a score this large.
constexpr float kHugeScore = 0x1p22f;

// The reference for a score whose weight gets multiplied by 2^size, which itself fits f16.
DEVICE float reference_for(float score, float size = 0) {
  return fabsf(score) < kHugeScore ? score + (size - kWeightTarget) : score;
}

// A run of weighted sums over some keys, with its softmax state. Lanes hold kCount each, and take turns at
// kAdjacent.
template <int kCount, int kAdjacent = kCount>
struct Partial {
  Softmax softmax;
  float values[kCount] = {};
};

// Merges `count` partial results in shared memory, given the state of each and this lane's quads of it.
template <int kCount, int kUnrolled, class StateAt, class QuadAt>
DEVICE Partial<kCount> merge_partials(int count, StateAt state_at, QuadAt quad_at) {
  Partial<kCount> merged;
#pragma unroll 1
  for (int first = 0; first < count; first += 4) {
    UNROLL for (int part = first; part < first + 4; ++part) {
      merged.softmax.reference = fmaxf(merged.softmax.reference, state_at(min(part, count - 1)).reference);
    }
  }
#pragma unroll kUnrolled
  for (int part = 0; part < count; ++part) {
    const Softmax state = state_at(part);
    const float weight = merged.softmax.weight(state.reference);
    float values[kCount];
    set_quads(values, [&](Quad& quad, int first) { copy_quad(quad, quad_at(part, first)); });
    merged.softmax.sum += weight * state.sum;
    UNROLL for (int i = 0; i < kCount; ++i) merged.values[i] += weight * values[i];
  }
  return merged;
}

// The largest magnitude among the values, ignoring NaN.
template <int kCount>
DEVICE float largest_magnitude(const float (&x)[kCount]) {
  float largest[4] = {};
  UNROLL for (int i = 0; i < kCount; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(x[i]));
  return fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
}

// A power of two that brings a row's largest magnitude near 2^12, so that the row keeps its precision in f16.
struct HalfRange {
  float gain, unit;

  DEVICE explicit HalfRange(float largest_magnitude) {
    const uint32_t exponent = max(__float_as_uint(largest_magnitude) >> 23, 40u) - 12;
    gain = __uint_as_float((254 - exponent) << 23);
    unit = __uint_as_float(exponent << 23);
  }
};

}  // namespace turbo_fattn
