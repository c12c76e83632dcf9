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

// Merges `count` partial results, given the state and this lane's values of each. The loads of kBatch
// parts are in flight together.
template <int kBatch, class StateAt, class ValuesAt>
DEVICE Partial merge_partials(int count, StateAt state_at, ValuesAt values_at) {
  constexpr int kLanes = kBatch <= 2 ? 2 : kBatch <= 4 ? 4 : kBatch <= 8 ? 8 : 16;
  const int mine = lane_index() % kLanes;
  Partial merged;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    Softmax state;
    if (mine < kBatch && first + mine < count) state = state_at(first + mine);
    Quad values[kBatch] = {};
    UNROLL for (int part = 0; part < kBatch; ++part) {
      if (first + part < count) copy_quad(values[part], values_at(first + part));
    }
    const float factor = merged.softmax.raise_to(max_lanes<1, kLanes>(state.reference));
    const float weight = merged.softmax.weight(state.reference);
    merged.softmax.sum += sum_lanes<1, kLanes>(weight * state.sum);
    UNROLL for (float& value : merged.values) value *= factor;
    UNROLL for (int part = 0; part < kBatch; ++part) {
      const float part_weight = __shfl_sync(kAllLanes, weight, part);
      UNROLL for (int i = 0; i < 4; ++i) merged.values[i] += part_weight * values[part][i];
    }
  }
  return merged;
}

}  // namespace turbo_fattn
