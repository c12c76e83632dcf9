// Decodes four adjacent values of a cache row to f32, in the basis that they are stored in.
#pragma once

#include "kv/plain.cuh"

namespace turbo_fattn {

// A block starts with its f16 scale. Turbo3's third bits follow its 32 bytes of two-bit fields.
constexpr int kCodesOffset = 2;
constexpr int kThirdBitsOffset = kCodesOffset + kRun / 4;

template <Format kFormat>
constexpr bool kIsPlain = FormatSpec<kFormat>::kBlockValues == 1;

template <Format kFormat>
constexpr bool kIsTurbo = FormatSpec<kFormat>::kBlockValues == kRun;

// A value for each code of a turbo format, one in each lane, so that a shuffle looks one up.
template <Format kFormat>
class LaneTable {
 public:
  template <class ValueOf>
  DEVICE explicit LaneTable(ValueOf value_of) {
    if constexpr (kIsTurbo<kFormat>) mine_ = select<0, 1 << FormatSpec<kFormat>::kBits>(value_of);
  }

  // The whole warp must call. Bits above the code's are ignored.
  DEVICE float operator[](uint32_t code) const { return __shfl_sync(kAllLanes, mine_, code); }

 private:
  template <int kFirst, int kCount, class ValueOf>
  static DEVICE float select(ValueOf value_of) {
    if constexpr (kCount == 1) {
      return value_of(FormatSpec<kFormat>{}, kFirst);
    } else {
      const float low = select<kFirst, kCount / 2>(value_of),
                  high = select<kFirst + kCount / 2, kCount / 2>(value_of);
      return lane_index() & kCount / 2 ? high : low;
    }
  }

  float mine_ = 0;
};

template <Format kFormat>
struct LaneCentroids : LaneTable<kFormat> {
  DEVICE LaneCentroids() : LaneTable<kFormat>([](auto spec, int code) { return spec.centroid(code); }) {}
};

// The whole warp must call. `first` is a multiple of 4 within the stored row, and plain rows are aligned
// to 16 bytes.
template <Format kFormat>
DEVICE void decode_quad(Quad& x, const char* row, uint32_t first, const LaneCentroids<kFormat>& centroids) {
  using Spec = FormatSpec<kFormat>;
  const char* block = row + first / Spec::kBlockValues * Spec::kBlockBytes;
  if constexpr (kIsPlain<kFormat>) {
    widen_quad<kFormat>(x, load_quad<kFormat>(block));
  } else {
    const uint32_t index = first % Spec::kBlockValues;
    const char* codes = block + kCodesOffset;
    const auto byte = [](const char* address) -> uint32_t { return static_cast<uint8_t>(*address); };
    const float scale = from_half(load_halfword(block));
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (kFormat == kQ8_0) {
        x[i] = static_cast<int8_t>(load_word(codes + index) >> 8 * i);
      } else if constexpr (kFormat == kQ4_0) {
        x[i] = static_cast<int>(load_word(codes + index % 16) >> index / 16 * 4 >> 8 * i & 15) - 8;
      } else if constexpr (kFormat == kTurbo2) {
        x[i] = centroids[byte(codes + index / 4) >> 2 * i];
      } else if constexpr (kFormat == kTurbo3) {
        const uint32_t third_bits = byte(block + kThirdBitsOffset + index / 8) << 2 >> index % 8;
        x[i] = centroids[select_bits(3, byte(codes + index / 4) >> 2 * i, third_bits >> i)];
      } else {
        x[i] = centroids[load_halfword(codes + index / 2) >> 4 * i];
      }
      x[i] *= scale;
    }
  }
}

}  // namespace turbo_fattn
