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

template <Format kFormat, bool = kIsPlain<kFormat>, bool = kIsTurbo<kFormat>>
struct FragmentDecoder;

// f16 and bf16. Rows are aligned to 16 bytes.
template <Format kFormat>
struct FragmentDecoder<kFormat, true, false> {
  using Product = std::conditional_t<kFormat == kBf16, BfloatProduct, HalfProduct>;
  static constexpr int kSpan = 16, kSpanBytes = 32, kKeyRun = 2, kValueRun = 1;
  static constexpr bool kScaled = false;
  static constexpr float kUnit = 1;

  DEVICE explicit FragmentDecoder(int) {}
  static DEVICE void fill_table(int) {}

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

// q8_0 and q4_0. An integer n below 1024 in the mantissa of 0x6400 is the f16 value 1024 + n.
template <Format kFormat>
struct FragmentDecoder<kFormat, false, false> {
  using Product = HalfProduct;
  static constexpr int kSpan = 32, kSpanBytes = FormatSpec<kFormat>::kBlockBytes, kKeyRun = 4, kValueRun = 4;
  static constexpr bool kScaled = true;
  static constexpr float kUnit = 1;

  DEVICE explicit FragmentDecoder(int) {}
  static DEVICE void fill_table(int) {}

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
    if constexpr (kWide) return subtract_half_pairs((codes & 0x00ff00ff) ^ 0x64806480, 0x64806480);
    return subtract_half_pairs(select_bits(0x000f000f, codes, 0x64006400), 0x64086408);
  }
};

// turbo2, turbo3 and turbo4. One table read turns two codes into two f16 centroids. Each entry is repeated
// for every lane, so no two lanes share a bank.
template <Format kFormat>
struct FragmentDecoder<kFormat, false, true> {
  using Spec = FormatSpec<kFormat>;
  using Product = HalfProduct;
  // Turbo3 keeps two bits of a code where turbo2 does, and the third bit apart.
  static constexpr int kFieldBits = kFormat == kTurbo4 ? 4 : 2, kWordValues = 32 / kFieldBits;
  static constexpr int kSpan = kRun, kSpanBytes = Spec::kBlockBytes;
  static constexpr int kKeyRun = kWordValues, kValueRun = kWordValues;
  static constexpr bool kScaled = true;
  // What a 1 in a fragment stands for.
  static constexpr float kUnit = 1 / Spec::kHalfGain;

  DEVICE explicit FragmentDecoder(int table) : lane_entry_(shared_address(table) + 4 * lane_index()) {
    pin(lane_entry_);
  }

  // An index has the fields of both codes, and above them turbo3's two third bits.
  static DEVICE void fill_table(int table) {
    constexpr uint32_t kField = (1 << kFieldBits) - 1, kStores = kTableEntryBytes / 16;
    const LaneCentroids<kFormat> centroids;
    for (uint32_t store = threadIdx.x; store < kStores << 2 * Spec::kBits; store += blockDim.x) {
      const uint32_t index = store / kStores, third_bits = index >> 2 * kFieldBits;
      const float first = centroids[(index & kField) | third_bits << kFieldBits];
      const float second = centroids[(index >> kFieldBits & kField) | third_bits >> 1 << kFieldBits];
      const uint32_t pair = to_half_pair(first * Spec::kHalfGain, second * Spec::kHalfGain);
      shared_at<uint4>(table)[store] = {pair, pair, pair, pair};
    }
  }

  template <class Use>
  DEVICE void keys(const TileRows& rows, int span, Use use) const {
    UNROLL for (int turn = 0; turn < kWords / 4; ++turn) {
      const Codes low = load(rows.scored_row(0) + span * kSpanBytes, fragment_t() + 4 * turn);
      const Codes high = load(rows.scored_row(1) + span * kSpanBytes, fragment_t() + 4 * turn);
      UNROLL for (int pair = 0; pair < kWordPairs; pair += 2) {
        use((turn * kWordPairs + pair) / 2,
            {look_up(low, pair), look_up(high, pair), look_up(low, pair + 1), look_up(high, pair + 1)});
      }
    }
  }

  template <class Use>
  DEVICE void values(const TileRows& rows, int span, Use use) const {
    UNROLL for (int turn = 0; turn < kWords / 8; ++turn) {
      Codes even[2], odd[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        even[half] = load(rows.summed_row(half, 0) + span * kSpanBytes, fragment_g() + 8 * turn);
        odd[half] = load(rows.summed_row(half, 1) + span * kSpanBytes, fragment_g() + 8 * turn);
        interleave<kFieldBits>(even[half].fields, odd[half].fields);
        interleave<1>(even[half].third_bits, odd[half].third_bits);
      }
      UNROLL for (int pair = 0; pair < kWordPairs; ++pair) {
        use(turn * kWordPairs + pair,
            {look_up(even[0], pair), look_up(odd[0], pair), look_up(even[1], pair), look_up(odd[1], pair)});
      }
    }
  }

 private:
  static constexpr int kWords = kRun / kWordValues, kWordPairs = kWordValues / 2;

  struct Codes {
    uint32_t fields, third_bits;
  };

  static DEVICE Codes load(const char* block, int word) {
    return {load_word(block + kCodesOffset + 4 * word),
            kFormat == kTurbo3 ? load_halfword(block + kThirdBitsOffset + 2 * word) : 0};
  }

  // From the fields of two tokens, makes words whose pairs are their even values, and their odd values.
  template <int kBits>
  static DEVICE void interleave(uint32_t& first, uint32_t& second) {
    constexpr uint32_t kEven = 0xffffffff / ((1 << kBits) + 1);
    const uint32_t evens = select_bits(kEven, first, second << kBits);
    second = select_bits(kEven, first >> kBits, second);
    first = evens;
  }

  DEVICE uint32_t look_up(const Codes& codes, int pair) const {
    // Each byte of `indices` is a table index, shifted left by `shift`.
    uint32_t indices = codes.fields;
    int byte = pair, shift = 0;
    if constexpr (kFormat == kTurbo2) {
      byte = pair / 2, shift = pair % 2 * 4;
      indices &= 0x0f0f0f0f << shift;
    } else if constexpr (kFormat == kTurbo3) {
      byte = pair / 2, shift = pair % 2 * 2;
      // The top half of each byte has the third bits of that byte's four fields.
      const uint32_t third_bits = __byte_perm(codes.third_bits << 4, codes.third_bits, 0x5140);
      indices = select_bits(0x0f0f0f0f << shift, indices >> shift, third_bits) & 0x3f3f3f3f << shift;
    }
    // The dot product picks a byte, scales it and adds the lane's offset, all in one instruction.
    const uint32_t entry =
        __dp4a(indices, uint32_t{kTableEntryBytes} >> shift << 8 * byte, uint32_t(lane_entry_));
    return *reinterpret_cast<const uint32_t*>(shared_pointer(entry));
  }

  int lane_entry_;
};

}  // namespace turbo_fattn
