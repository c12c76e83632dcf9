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

// A weighted sum of 128 values over some keys, four values in each lane, with its softmax state.
struct Partial {
  Softmax softmax;
  Quad values = {};
};

// Merges `count` partial results in shared memory, given the state and this lane's values of each.
template <int kUnrolled, class StateAt, class ValuesAt>
DEVICE Partial merge_partials(int count, StateAt state_at, ValuesAt values_at) {
  Partial merged;
#pragma unroll kUnrolled
  for (int part = 0; part < count; ++part) {
    merged.softmax.reference = fmaxf(merged.softmax.reference, state_at(part).reference);
  }
#pragma unroll kUnrolled
  for (int part = 0; part < count; ++part) {
    const Softmax state = state_at(part);
    const float weight = merged.softmax.weight(state.reference);
    Quad values;
    copy_quad(values, values_at(part));
    merged.softmax.sum += weight * state.sum;
    UNROLL for (int i = 0; i < 4; ++i) merged.values[i] += weight * values[i];
  }
  return merged;
}

// A power of two that brings a row's largest magnitude near 2^12, so that the row keeps its precision in f16.
struct HalfRange {
  float gain, unit;

  DEVICE explicit HalfRange(uint32_t largest_magnitude_bits) {
    const uint32_t exponent = max(largest_magnitude_bits >> 23, 40u) - 12;
    gain = __uint_as_float((254 - exponent) << 23);
    unit = __uint_as_float(exponent << 23);
  }
};

DEVICE uint32_t largest_magnitude_bits(const Quad& x) {
  return magnitude_bits(fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3]))));
}

}  // namespace turbo_fattn
