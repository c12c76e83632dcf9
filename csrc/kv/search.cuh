// Finds turbo codes for a rotated unit vector: the nearest ones, or those that fit best among a few scales.
//
// src/cpu/search.rs makes the same choices, so every step is rounded on its own and in its order.
#pragma once

#include "kv/decode.cuh"

namespace turbo_fattn {

// Finds the number of thresholds that are at most a value.
//
// The line is cut into a cell for each of them, all but the outer two of one width. A larger value never has
// a lower cell, however that rounds, so comparing with the threshold of its cell settles the count exactly.
template <Format kFormat>
class NearestCode {
 public:
  DEVICE NearestCode()
      : thresholds_([](auto spec, int cell) { return spec.threshold(cell % kThresholds); }) {}

  // The code is the low half of the result.
  DEVICE uint32_t operator()(float value) const { return count_from<0>(value); }

  DEVICE uint32_t of_magnitude(float magnitude) const { return count_from<kMiddle + 1>(magnitude); }

 private:
  using Spec = FormatSpec<kFormat>;
  static constexpr int kThresholds = (1 << Spec::kBits) - 1, kMiddle = kThresholds / 2;
  // Comparing with this many takes no longer than a look-up.
  static constexpr int kFewThresholds = 3;
  // Counts go in its mantissa, because the float pipe is twice as wide as the integer one.
  static constexpr float kCounter = 0x1p23f;

  // From 0 in the middle of the first cell to 1 in that of the last. The last threshold but one is central.
  static constexpr DEVICE float place_of(float value) {
    return value * ((kMiddle - 1) / (2 * kMiddle * Spec::threshold(kThresholds - 2))) + 0.5f;
  }
  static constexpr DEVICE bool cells_hold_their_thresholds() {
    for (int i = 0; i < kThresholds; ++i) {
      const float offset = place_of(Spec::threshold(i)) * 2 * kMiddle - i;
      if ((i > 0 && offset < -0.49f) || (i < kThresholds - 1 && offset > 0.49f)) return false;
    }
    return true;
  }

  // The value is known to pass the thresholds before kFirst.
  template <int kFirst>
  DEVICE uint32_t count_from(float value) const {
    float code = kCounter + kFirst;
    if constexpr (kThresholds - kFirst <= kFewThresholds) {
      UNROLL for (int i = kFirst; i < kThresholds; ++i) code += one_if_at_least(value, Spec::threshold(i));
    } else {
      static_assert(cells_hold_their_thresholds());
      code = fmaf(__saturatef(place_of(value)), 2 * kMiddle, kCounter);
      code += one_if_at_least(value, thresholds_[__float_as_uint(code)]);
    }
    return __float_as_uint(code);
  }

  const LaneTable<kFormat> thresholds_;
};

// Sums over a block and a candidate for it: of their products, and of the candidate's squares.
struct Fit {
  float dot = 0, squares = 0;

  DEVICE void add(float magnitude, float level) {
    dot = __fadd_rn(dot, __fmul_rn(magnitude, level));
    squares = __fadd_rn(squares, __fmul_rn(level, level));
  }

  // `weight` is 0, 1 or -1, so fusing does not change the result.
  DEVICE void add(const Fit& other, float weight) {
    dot = fmaf(weight, other.dot, dot);
    squares = fmaf(weight, other.squares, squares);
  }

  DEVICE Fit total() const { return {sum_lanes<1, kRunLanes>(dot), sum_lanes<1, kRunLanes>(squares)}; }
};

// The scale with the largest cosine so far.
struct BestScale {
  Fit fit;
  float scale;
  // With a smaller sum of squares, the norm could saturate.
  float least_squares;

  DEVICE BestScale(const Fit& fit, float scale, float source_length) : fit(fit), scale(scale) {
    const float least_length = source_length * (1 / kLargestSearchedNorm);
    least_squares = least_length * least_length;
  }

  DEVICE void consider(const Fit& other, float other_scale) {
    const bool is_closer = other.dot * other.dot * fit.squares > fit.dot * fit.dot * other.squares;
    if (is_closer && other.squares >= least_squares) fit = other, scale = other_scale;
  }
};

// A value for the step from each positive centroid up to the next, and zero for the other codes.
template <Format kFormat, class ValueOf>
DEVICE LaneTable<kFormat> step_table(ValueOf value_of) {
  return LaneTable<kFormat>([&](auto spec, int code) {
    constexpr int kCodes = 1 << FormatSpec<kFormat>::kBits;
    const bool has_step = code >= kCodes / 2 && code + 1 < kCodes;
    return has_step ? value_of(spec.centroid(code), spec.centroid((code + 1) % kCodes)) : 0;
  });
}

// The gain under which the nearest codes fit best. No gain moves a code by more than one, so each one's sums
// are those of a gain of 1 plus the changes from the values that cross a threshold.
template <Format kFormat>
DEVICE float best_gain(const Share& unit, float source_length, const NearestCode<kFormat>& nearest_code) {
  const LaneCentroids<kFormat> centroids;
  const auto inverse_sums = step_table<kFormat>([](float low, float high) { return 1 / (high + low); });
  const auto steps = step_table<kFormat>([](float low, float high) { return (high - low) * (high + low); });
  Fit plain, falls[2], rises[2];
  UNROLL for (int i = 0; i < kShare; ++i) {
    const float magnitude = fabsf(unit[i]);
    const uint32_t code = nearest_code.of_magnitude(magnitude);
    plain.add(magnitude, centroids[code]);
    // A ratio of one half is on the threshold.
    const float below = magnitude * inverse_sums[code - 1], above = magnitude * inverse_sums[code];
    const float fall = steps[code - 1], rise = steps[code];
    UNROLL for (int index = 0; index < 2; ++index) {
      falls[index].add(Fit{below * fall, fall}, one_if_at_least(0.5f / lower_gain(index), below));
      rises[index].add(Fit{above * rise, rise}, one_if_at_least(above, 0.5f / higher_gain(index)));
    }
  }
  plain = plain.total();
  BestScale best(plain, 1, source_length);
  UNROLL for (int index = 0; index < 2; ++index) {
    Fit lower = plain, higher = plain;
    lower.add(falls[index].total(), -1);
    higher.add(rises[index].total(), 1);
    best.consider(lower, lower_gain(index));
    best.consider(higher, higher_gain(index));
  }
  return best.scale;
}

// The entry of a pair table for a magnitude that, times `scale`, is in units of the largest centroid. The sum
// rounds it to a whole number of bins, which are counted in the mantissa.
DEVICE int pair_bin(float magnitude, float scale) {
  static_assert(((kPairBins - 1) & (kPairBins - 2)) == 0);
  constexpr float kRounder = 0x1p23f / (kPairBins - 1);
  return __float_as_int(__saturatef(magnitude * scale) + kRounder) - __float_as_int(kRounder);
}

// For a block whose halves are equal but for their signs. If codes chosen in pairs fit better than the
// nearest, it sets them and returns the length of the vector of their means. Otherwise it returns zero, and
// `codes` is junk.
template <Format kFormat>
DEVICE float choose_pairs(const Share& unit, float source_length, const NearestCode<kFormat>& nearest_code,
                          uint32_t (&codes)[kShare]) {
  using Spec = FormatSpec<kFormat>;
  // Two lanes have the same magnitudes, and each takes half of them.
  const bool is_upper = share_start() >= kRun / 2;
  float magnitudes[kShare / 2], largest = 0;
  UNROLL for (int i = 0; i < kShare / 2; ++i) {
    magnitudes[i] = fabsf(is_upper ? unit[i + kShare / 2] : unit[i]);
    largest = fmaxf(largest, magnitudes[i]);
  }
  const auto fit = [&](auto level_of) {
    Fit sums;
    UNROLL for (int i = 0; i < kShare / 2; ++i) sums.add(magnitudes[i], level_of(magnitudes[i]));
    const Fit half = sums.total();
    return Fit{2 * half.dot, 2 * half.squares};
  };
  const LaneCentroids<kFormat> centroids;
  BestScale best(fit([&](float magnitude) { return centroids[nearest_code.of_magnitude(magnitude)]; }), 0,
                 source_length);
  const float full_scale = __frcp_rn(max_lanes<1, kRunLanes>(largest));
  UNROLL for (int index = 0; index < kPairReaches; ++index) {
    const float scale = full_scale * Spec::pair_reach(index);
    best.consider(fit([&](float magnitude) { return Spec::pair_mean(pair_bin(magnitude, scale)); }), scale);
  }

  const uint32_t flips = (is_upper ? kSignsAfterHigh : kSignsAfterLow) >> share_start() % 64;
  UNROLL for (int i = 0; i < kShare; ++i) {
    // The halves are equal before the rotation's last signs, and must agree on the sign of a zero.
    const bool is_flipped = flips >> i & 1;
    const float value = is_flipped ? -unit[i] : unit[i];
    const uint32_t code = Spec::pair_code(is_upper * kPairBins + pair_bin(fabsf(value), best.scale));
    codes[i] = (value < 0) != is_flipped ? code ^ ((1 << Spec::kBits) - 1) : code;
  }
  return best.scale == 0 ? 0 : __fsqrt_rn(best.fit.squares);
}

}  // namespace turbo_fattn
