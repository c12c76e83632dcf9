// Encodes a run of 128 values, a share in each of 8 lanes.
//
// Every step is rounded on its own and in the CPU back end's order, so that both give the same bytes.
#pragma once

#include "kv/rotation.cuh"
#include "kv/search.cuh"

namespace turbo_fattn {

// The encoders take where the run goes, and return status bits.

constexpr uint32_t kInfinityBits = 0x7f800000;

template <int kLanes>
DEVICE uint32_t largest_magnitude_bits(const Share& x) {
  uint32_t largest = 0;
  UNROLL for (int i = 0; i < kShare; ++i) largest = max(largest, magnitude_bits(x[i]));
  return max_lanes<1, kLanes>(largest);
}

template <class SquareAt>
DEVICE float root_of_sum(SquareAt square_at) {
  float sum = square_at(0);
  UNROLL for (int i = 1; i < kShare; ++i) sum = __fadd_rn(sum, square_at(i));
  return __fsqrt_rn(sum_lanes<1, kRunLanes>(sum));
}

DEVICE float run_length(const Share& x) {
  return root_of_sum([&](int i) { return __fmul_rn(x[i], x[i]); });
}

// Stores a block's scale from the lane that holds its first value, and returns the status bits.
DEVICE uint32_t store_scale(char* block, bool stores, float scale, bool finite) {
  const uint16_t bits = finite ? to_half(fminf(fmaxf(scale, -kLargestHalf), kLargestHalf)) : 0x7fff;
  if (stores) store_halfword(block, bits);
  return !finite ? kStatusNonFinite : fabsf(scale) > kLargestHalf ? kStatusSaturated : 0;
}

// Packs 16 fields of kBits, the first one lowest. Bits above a field's low half are ignored.
template <int kBits, class FieldAt>
DEVICE void store_fields(char* address, bool finite, FieldAt field_at) {
  constexpr int kPerHalfword = 16 / kBits;
  UNROLL for (int halfword = 0; halfword < kBits; ++halfword) {
    uint32_t bits = 0;
    UNROLL for (int i = 0; i < kPerHalfword; ++i) bits += field_at(halfword * kPerHalfword + i) << kBits * i;
    store_halfword(address + 2 * halfword, finite ? bits : 0);
  }
}

template <Format kFormat>
DEVICE uint32_t encode_turbo(Share& x, char* block, CodeSearch search) {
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

  const NearestCode<kFormat> nearest_code;
  if (search == kSearchGains) {
    const float gain = best_gain(x, length, nearest_code);
    UNROLL for (int i = 0; i < kShare; ++i) x[i] = __fmul_rn(x[i], gain);
  }
  uint32_t codes[kShare] = {};
  float coded_length = search == kSearchPairs ? choose_pairs(x, length, nearest_code, codes) : 0;
  const bool takes_nearest = coded_length == 0;
  if (search != kSearchPairs || __any_sync(kAllLanes, takes_nearest)) {
    const LaneTable<kFormat> squares(
        [](auto spec, int code) { return spec.centroid(code) * spec.centroid(code); });
    uint32_t nearest[kShare];
    UNROLL for (int i = 0; i < kShare; ++i) nearest[i] = nearest_code(x[i]);
    const float nearest_length = root_of_sum([&](int i) { return squares[nearest[i]]; });
    UNROLL for (int i = 0; i < kShare; ++i) codes[i] = takes_nearest ? nearest[i] : codes[i];
    coded_length = takes_nearest ? nearest_length : coded_length;
  }
  const float norm = __fdiv_rn(length, coded_length);
  constexpr int kFieldBits = kFormat == kTurbo4 ? 4 : 2;
  store_fields<kFieldBits>(block + kCodesOffset + share_start() * kFieldBits / 8, finite,
                           [&](int i) { return kFormat == kTurbo3 ? codes[i] & 3 : codes[i]; });
  if constexpr (kFormat == kTurbo3) {
    store_fields<1>(block + kThirdBitsOffset + share_start() / 8, finite,
                    [&](int i) { return codes[i] >> 2 & 1; });
  }
  return store_scale(block, share_start() == 0, norm, finite);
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
  if (leads || kFormat == kQ8_0) {
    store_fields<8>(block + kCodesOffset + (leads ? 0 : kShare), finite,
                    [&](int i) { return codes[i] & 0xff; });
  }
  return store_scale(block, leads, scale, finite);
}

DEVICE uint32_t encode_plain(Share& x, char* run, int format, bool saturate) {
  const float limit = !saturate || format == kF32 ? INFINITY : format == kF16 ? kLargestHalf : kLargestBfloat;
  uint32_t status = 0;
  if (largest_magnitude_bits<1>(x) > __float_as_uint(kLargestHalf)) {
    UNROLL for (int i = 0; i < kShare; ++i) {
      const bool clamps = isfinite(x[i]) && fabsf(x[i]) > limit;
      status |= clamps ? kStatusSaturated : isfinite(x[i]) ? 0 : kStatusNonFinite;
      x[i] = clamps ? copysignf(limit, x[i]) : x[i];
    }
  }
  UNROLL for (int first = 0; first < kShare; first += 4) {
    store_aligned(run + (share_start() + first) * value_bytes(format), format,
                  narrow_quad(x + first, format));
  }
  return status;
}

}  // namespace turbo_fattn
