// Loads and encodes runs whose format is known only at run time.
#pragma once

#include "kv/encode.cuh"

namespace turbo_fattn {

// Room for a run in any format, with padding that keeps a warp's runs in different banks.
constexpr int kEncodedRunBytes = kRun * sizeof(float) + 16;

DEVICE bool is_turbo(int format) { return format == kTurbo2 || format == kTurbo3 || format == kTurbo4; }

DEVICE void clear_from(Share& x, int count) {
  UNROLL for (int i = 0; i < kShare; ++i) x[i] = i < count ? x[i] : 0;
}

template <Format kFormat>
DEVICE void load_quantised(Share& x, const RowTensor& source, const char* row, int first) {
  const LaneCentroids<kFormat> centroids;
  // Lanes past the row's end decode its start, so that the warp stays together.
  const bool is_stored = kIsTurbo<kFormat> || first < source.dim;
  const int start = is_stored ? first : 0;
  set_quads(x, [&](Quad& quad, int offset) { decode_quad<kFormat>(quad, row, start + offset, centroids); });
  if (!is_stored) clear_from(x, 0);
}

DEVICE void load_share(Share& x, const RowTensor& source, const char* row, int first) {
  switch (source.format) {
    case kQ8_0:
      return load_quantised<kQ8_0>(x, source, row, first);
    case kQ4_0:
      return load_quantised<kQ4_0>(x, source, row, first);
    case kTurbo2:
      return load_quantised<kTurbo2>(x, source, row, first);
    case kTurbo3:
      return load_quantised<kTurbo3>(x, source, row, first);
    case kTurbo4:
      return load_quantised<kTurbo4>(x, source, row, first);
    default:
      PlainBits<kShare> bits;
      bits.load(source, row + first * value_bytes(source.format), first);
      bits.widen(x, source.format);
  }
}

// The whole warp must call, with the same `format` and `search`. Returns the status bits.
DEVICE uint32_t encode_share(Share& x, char* run, int format, bool saturate, CodeSearch search) {
  switch (format) {
    case kQ8_0:
      return encode_ggml<kQ8_0>(x, run);
    case kQ4_0:
      return encode_ggml<kQ4_0>(x, run);
    case kTurbo2:
      return encode_turbo<kTurbo2>(x, run, search);
    case kTurbo3:
      return encode_turbo<kTurbo3>(x, run, search);
    case kTurbo4:
      return encode_turbo<kTurbo4>(x, run, search);
    default:
      return encode_plain(x, run, format, saturate);
  }
}

}  // namespace turbo_fattn
