// Encodes a run of 128 values, of which each of 8 adjacent lanes holds 16.
//
// Every step is rounded on its own and in the CPU back end's order, so that both give the same bytes.
#pragma once

#include "kv/decode.cuh"
#include "kv/rotation.cuh"

namespace turbo_fattn {

constexpr int kShare = 16;
constexpr int kRunLanes = kRun / kShare;
using Share = float[kShare];

// The encoders take where the run goes, and return status bits.
DEVICE int share_start() { return lane_index() % kRunLanes * kShare; }

constexpr uint32_t kInfinityBits = 0x7f800000;

template <int kLanes>
DEVICE uint32_t largest_magnitude_bits(const Share& x) {
  uint32_t largest = 0;
  UNROLL for (int i = 0; i < kShare; ++i) largest = max(largest, magnitude_bits(x[i]));
  return max_lanes<1, kLanes>(largest);
}

DEVICE float run_length(const Share& x) {
  float squares = 0;
  UNROLL for (int i = 0; i < kShare; ++i) squares = __fadd_rn(squares, __fmul_rn(x[i], x[i]));
  return __fsqrt_rn(sum_lanes<1, kRunLanes>(squares));
}

// Stores a block's scale from the lane that holds its first value, and returns the status bits.
DEVICE uint32_t store_scale(char* block, bool stores, float scale, bool finite) {
  const uint16_t bits = finite ? to_half(fminf(fmaxf(scale, -kLargestHalf), kLargestHalf)) : 0x7fff;
  if (stores) store_halfword(block, bits);
  return !finite ? kStatusNonFinite : fabsf(scale) > kLargestHalf ? kStatusSaturated : 0;
}

// Packs bits kLowest to kLowest + kBits - 1 of each code, the first code lowest.
template <int kBits, int kLowest = 0>
DEVICE void store_codes(char* address, const uint32_t (&codes)[kShare], bool finite) {
  constexpr int kPerHalfword = 16 / kBits;
  UNROLL for (int halfword = 0; halfword < kBits; ++halfword) {
    uint32_t bits = 0;
    UNROLL for (int i = 0; i < kPerHalfword; ++i) {
      bits += (codes[halfword * kPerHalfword + i] >> kLowest & ((1 << kBits) - 1)) << kBits * i;
    }
    store_halfword(address + 2 * halfword, finite ? bits : 0);
  }
}

// The number of thresholds that are at most `value`, by bisection.
template <Format kFormat>
DEVICE uint32_t nearest_code(float value, const LaneTable<kFormat>& least_values) {
  using Spec = FormatSpec<kFormat>;
  constexpr int kHalf = 1 << (Spec::kBits - 1);
  const float low_middle = Spec::threshold(kHalf / 2 - 1), high_middle = Spec::threshold(3 * kHalf / 2 - 1);
  uint32_t code = value >= 0 ? kHalf : 0;
  if (value >= (value >= 0 ? high_middle : low_middle)) code += kHalf / 2;
  UNROLL for (int step = kHalf / 4; step > 0; step /= 2) {
    if (value >= least_values[code + step]) code += step;
  }
  return code;
}

template <Format kFormat>
DEVICE uint32_t encode_turbo(Share& x, char* block) {
  float length = run_length(x);
  bool finite = true;
  if (__any_sync(kAllLanes, !(length < 0x1p39f))) {
    const uint32_t largest = largest_magnitude_bits<kRunLanes>(x);
    finite = largest < kInfinityBits;
    // The squares may have overflowed. The norm saturates either way, so only the direction matters.
    const float shrink =
        __uint_as_float(largest) > 0x1p40f ? __fdiv_rn(0x1p30f, __uint_as_float(largest)) : 1;
    UNROLL for (int i = 0; i < kShare; ++i) x[i] = __fmul_rn(x[i], shrink);
    length = run_length(x);
  }
  const float inverse = length > kZeroLength ? __frcp_rn(length) : 0;
  UNROLL for (int i = 0; i < kShare; ++i) x[i] = __fmul_rn(x[i], inverse);
  rotate(x);

  const LaneCentroids<kFormat> centroids;
  const LaneTable<kFormat> least_values([](auto spec, int code) { return spec.threshold(max(code - 1, 0)); });
  uint32_t codes[kShare];
  UNROLL for (int i = 0; i < kShare; ++i) {
    codes[i] = nearest_code(x[i], least_values);
    x[i] = centroids[codes[i]];
  }
  constexpr int kFieldBits = kFormat == kTurbo4 ? 4 : 2;
  store_codes<kFieldBits>(block + kCodesOffset + share_start() * kFieldBits / 8, codes, finite);
  if constexpr (kFormat == kTurbo3)
    store_codes<1, 2>(block + kThirdBitsOffset + share_start() / 8, codes, finite);
  return store_scale(block, share_start() == 0, __fdiv_rn(length, run_length(x)), finite);
}

// q8_0 and q4_0, where two lanes share a block.
template <Format kFormat>
DEVICE uint32_t encode_ggml(const Share& x, char* run) {
  const uint32_t largest = largest_magnitude_bits<2>(x);
  const bool finite = largest < kInfinityBits, leads = lane_index() % 2 == 0;
  float scale = __fdiv_rn(__uint_as_float(largest), 127);
  if constexpr (kFormat == kQ4_0) {
    float mine = 0;
    UNROLL for (int i = 0; i < kShare; ++i) mine = fabsf(x[i]) > fabsf(mine) ? x[i] : mine;
    const float other = __shfl_xor_sync(kAllLanes, mine, 1);
    const float earlier = leads ? mine : other, later = leads ? other : mine;
    scale = __fdiv_rn(fabsf(later) > fabsf(earlier) ? later : earlier, -8);
  }
  const float reciprocal = __frcp_rn(scale), inverse = isinf(reciprocal) ? 0 : reciprocal;

  uint32_t codes[kShare];
  UNROLL for (int i = 0; i < kShare; ++i) {
    const float scaled = __fmul_rn(x[i], inverse);
    if constexpr (kFormat == kQ8_0) {
      codes[i] = static_cast<int>(roundf(scaled));
    } else {
      const uint32_t nibble = min(15, static_cast<int>(__fadd_rn(scaled, 8.5f)));
      codes[i] = nibble | __shfl_xor_sync(kAllLanes, nibble, 1) << 4;
    }
  }

  using Spec = FormatSpec<kFormat>;
  char* block = run + share_start() / Spec::kBlockValues * Spec::kBlockBytes;
  if (leads || kFormat == kQ8_0) store_codes<8>(block + kCodesOffset + (leads ? 0 : kShare), codes, finite);
  return store_scale(block, leads, scale, finite);
}

DEVICE uint32_t encode_plain(const Share& x, char* run, int format, bool saturate) {
  const float limit = !saturate || format == kF32 ? INFINITY : format == kF16 ? kLargestHalf : kLargestBfloat;
  uint32_t status = 0;
  UNROLL for (int first = 0; first < kShare; first += 4) {
    Quad quad;
    UNROLL for (int i = 0; i < 4; ++i) {
      const float value = x[first + i];
      const bool clamps = isfinite(value) && fabsf(value) > limit;
      status |= clamps ? kStatusSaturated : isfinite(value) ? 0 : kStatusNonFinite;
      quad[i] = clamps ? copysignf(limit, value) : value;
    }
    store_aligned(run + (share_start() + first) * value_bytes(format), format, narrow_plain(quad, format));
  }
  return status;
}

}  // namespace turbo_fattn
