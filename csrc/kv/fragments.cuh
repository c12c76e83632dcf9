// Decodes a tile of 16 cache rows in shared memory straight into tensor-core A fragments.
//
// A span is the values of a row that share a scale. Its codes become exact or nearly exact f16 values; the
// scale is applied elsewhere, to the score or the weight. For each step of 16 values a decoder calls
// `use(step, fragment)`:
//
//   keys()    fragment rows are tokens, and a register holds two values of one token
//   values()  fragment rows are values, and a register holds one value of two tokens
//
// The order of values within a span is free, as long as Q and the output are permuted to match. So lanes
// take turns at runs that are cheap to load: the 4 lanes of a key row at kKeyRun values each, and the 8
// lanes of a value column at kValueRun.
#pragma once

#include <type_traits>

#include "kv/decode.cuh"
#include "ptx/async.cuh"
#include "ptx/mma.cuh"

namespace turbo_fattn {

// One head's rows of a tile, as addresses in shared memory.
struct TileRows {
  // From fragment row r to r + 1, and from r to r + 8.
  int near, far;
  int start, scored, summed;

  DEVICE TileRows(int start, int near, int far)
      : near(near),
        far(far),
        start(start),
        scored(start + fragment_g() * near),
        summed(start + 2 * fragment_t() * near) {}

  DEVICE TileRows moved(int bytes) const {
    TileRows rows = *this;
    rows.start += bytes, rows.scored += bytes, rows.summed += bytes;
    return rows;
  }

  DEVICE const char* row(int low, int high) const { return shared_pointer(start + low * near + high * far); }
  // Rows g and g + 8, whose scores this lane holds.
  DEVICE const char* scored_row(int half) const { return shared_pointer(scored + half * far); }
  // Rows 2t and 2t + 1, or those plus 8, which this lane's value fragments pair up.
  DEVICE const char* summed_row(int half, int second) const {
    return shared_pointer(summed + second * near + half * far);
  }
};

// How many of a lane's consecutive key pairs are adjacent in the row, up to the widest access.
template <class Decoder>
constexpr int kAdjacentPairs = Decoder::kKeyRun < 8 ? Decoder::kKeyRun / 2 : 4;

// What most decoders have.
struct DecoderDefaults {
  using Product = HalfProduct;
  static constexpr bool kScaled = true;
  // What a 1 in a fragment stands for.
  static constexpr float kUnit = 1;
  // No code's value in a fragment is larger.
  static constexpr float kLargest = 1;

  static DEVICE void fill_table(int) {}
  // Where a lane's value number `turn` goes: twice the step, plus one for the fragment's lower rows.
  static DEVICE constexpr int place_of(int turn) { return turn; }
};

// kOther is the format of the cache's other side.
template <Format kFormat, Format kOther, bool = kIsPlain<kFormat>, bool = kIsTurbo<kFormat>>
struct FragmentDecoder;

// f16 and bf16. Rows are aligned to 16 bytes.
template <Format kFormat, Format kOther>
struct FragmentDecoder<kFormat, kOther, true, false> : DecoderDefaults {
  using Product = std::conditional_t<kFormat == kBf16, BfloatProduct, HalfProduct>;
  static constexpr int kSpan = 16, kSpanBytes = 32, kKeyRun = 2, kValueRun = 1;
  static constexpr bool kScaled = false;

  DEVICE explicit FragmentDecoder(int) {}

  template <class Use>
  DEVICE void keys(const TileRows& rows, int span, Use use) const {
    const int lane = lane_index();
    FragmentA fragment;
    load_matrices<false>(fragment, rows.row(lane % 8, lane / 8 % 2) + lane / 16 * 16 + span * kSpanBytes);
    use(0, fragment);
  }

  template <class Use>
  DEVICE void values(const TileRows& rows, int span, Use use) const {
    const int lane = lane_index();
    FragmentA fragment;
    load_matrices<true>(fragment, rows.row(lane % 8, lane / 16) + lane / 8 % 2 * 16 + span * kSpanBytes);
    use(0, fragment);
  }
};

// q8_0 and q4_0. An integer n in the mantissa of 0x5800 is the f16 value 128 + n / 8. Eighths leave room for
// a product with a large scale.
template <Format kFormat, Format kOther>
struct FragmentDecoder<kFormat, kOther, false, false> : DecoderDefaults {
  static constexpr int kSpan = 32, kSpanBytes = FormatSpec<kFormat>::kBlockBytes, kKeyRun = 4, kValueRun = 4;
  static constexpr float kUnit = 8, kLargest = kFormat == kQ8_0 ? 16 : 1;

  DEVICE explicit FragmentDecoder(int) {}

  template <class Use>
  DEVICE void keys(const TileRows& rows, int span, Use use) const {
    UNROLL for (int step = 0; step < 2; ++step) {
      FragmentA fragment;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int byte = (kWide ? 16 * step : 0) + 4 * fragment_t() + i / 2 * 2;
        const uint32_t codes =
            load_halfword(rows.scored_row(i % 2) + span * kSpanBytes + kCodesOffset + byte);
        fragment[i] = to_values(__byte_perm(codes, 0, 0x4140) >> (kWide ? 0 : 4 * step));
      }
      use(step, fragment);
    }
  }

  template <class Use>
  DEVICE void values(const TileRows& rows, int span, Use use) const {
    const int g = fragment_g(), shift = kWide ? 0 : g / 4 * 4;
    UNROLL for (int step = 0; step < 2; ++step) {
      const int offset = span * kSpanBytes + kCodesOffset + 4 * (kWide ? g : g % 4) + 2 * step;
      FragmentA fragment;
      UNROLL for (int half = 0; half < 2; ++half) {
        const uint32_t codes = join_halves(load_halfword(rows.summed_row(half, 0) + offset),
                                           load_halfword(rows.summed_row(half, 1) + offset));
        fragment[2 * half] = to_values(codes >> shift);
        fragment[2 * half + 1] = to_values(codes >> (shift + 8));
      }
      use(step, fragment);
    }
  }

 private:
  static constexpr bool kWide = kFormat == kQ8_0;

  // Takes the code at the bottom of each half of `codes`.
  static DEVICE uint32_t to_values(uint32_t codes) {
    if constexpr (kWide) return subtract_half_pairs((codes & 0x00ff00ff) ^ 0x58805880, 0x58805880);
    return subtract_half_pairs(select_bits(0x000f000f, codes, 0x58005800), 0x58085808);
  }
};

}  // namespace turbo_fattn
