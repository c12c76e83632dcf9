// Adjacent values of an f32, f16 or bf16 row whose format, length and alignment are known only at
// run time.
#pragma once

#include <type_traits>

#include "kv/addressing.cuh"
#include "ptx/half.cuh"
#include "spec.cuh"

namespace turbo_fattn {

using Quad = float[4];

// Words that move as one access.
template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t of[kCount];
};

// Where a warp handles four runs at once, each lane holds a share of one: 16 adjacent values.
constexpr int kShare = 16;
constexpr int kRunLanes = kRun / kShare;
using Share = float[kShare];

DEVICE int share_start() { return lane_index() % kRunLanes * kShare; }

// Calls `make(quad, first)` for each four values.
template <int kCount, class Make>
DEVICE void set_quads(float (&x)[kCount], Make make) {
  UNROLL for (int first = 0; first < kCount; first += 4) {
    Quad quad;
    make(quad, first);
    UNROLL for (int i = 0; i < 4; ++i) x[first + i] = quad[i];
  }
}

DEVICE void copy_quad(Quad& x, const float4& from) {
  x[0] = from.x;
  x[1] = from.y;
  x[2] = from.z;
  x[3] = from.w;
}

DEVICE float4 as_float4(const Quad& x) { return {x[0], x[1], x[2], x[3]}; }

DEVICE int value_bytes(int format) { return format == kF32 ? 4 : 2; }

template <Format kFormat>
DEVICE uint4 load_quad(const char* address) {
  if constexpr (kFormat == kF32) return *reinterpret_cast<const uint4*>(address);
  const uint2 pairs = *reinterpret_cast<const uint2*>(address);
  return {pairs.x, pairs.y, 0, 0};
}

template <Format kFormat>
DEVICE void widen_quad(Quad& x, const uint4& bits) {
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  UNROLL for (int i = 0; i < 4; ++i) {
    const uint16_t narrow = words[i / 2] >> 16 * (i % 2);
    x[i] = kFormat == kF32   ? __uint_as_float(words[i])
           : kFormat == kF16 ? from_half(narrow)
                             : from_bfloat(narrow);
  }
}

// kCount values of a row, from value `first` on, which are at `address`. Those past the row's end are zero.
// Loading and widening are separate steps, so that other work can go between them.
template <int kCount>
class PlainBits {
 public:
  DEVICE void load(const RowTensor& tensor, const char* address, int first) {
    const int count = tensor.dim - first;
    UNROLL for (int quad = 0; quad < kCount / 4; ++quad) quads_[quad] = {};
    if (!tensor.aligned_quads) {
      load_halfwords(address, count, value_bytes(tensor.format));
    } else if (tensor.format == kF32) {
      UNROLL for (int quad = 0; quad < kCount / 4; ++quad) {
        if (4 * quad < count) quads_[quad] = load_quad<kF32>(address + 16 * quad);
      }
    } else {
      UNROLL for (int quad = 0; quad < kCount / 4; ++quad) {
        if (4 * quad < count) quads_[quad] = load_quad<kF16>(address + 8 * quad);
      }
    }
  }

  DEVICE void widen(float (&x)[kCount], int format) const {
    if (format == kF32) {
      set_quads(x, [&](Quad& quad, int first) { widen_quad<kF32>(quad, quads_[first / 4]); });
    } else if (format == kF16) {
      set_quads(x, [&](Quad& quad, int first) { widen_quad<kF16>(quad, quads_[first / 4]); });
    } else {
      set_quads(x, [&](Quad& quad, int first) { widen_quad<kBf16>(quad, quads_[first / 4]); });
    }
  }

 private:
  DEVICE void load_halfwords(const char* address, int count, int bytes) {
    UNROLL for (int quad = 0; quad < kCount / 4; ++quad) {
      uint4& bits = quads_[quad];
#pragma unroll 1
      for (int offset = min(count, 4 * quad + 4) * bytes - 2; offset >= 4 * quad * bytes; offset -= 2) {
        bits = {bits.x << 16 | load_halfword(address + offset), __funnelshift_l(bits.x, bits.y, 16),
                __funnelshift_l(bits.y, bits.z, 16), __funnelshift_l(bits.z, bits.w, 16)};
      }
    }
  }

  uint4 quads_[kCount / 4];
};

DEVICE uint4 narrow_quad(const float* x, int format) {
  uint4 bits = {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])};
  if (format == kF16) bits.x = to_half_pair(x[0], x[1]), bits.y = to_half_pair(x[2], x[3]);
  if (format == kBf16) bits.x = to_bfloat_pair(x[0], x[1]), bits.y = to_bfloat_pair(x[2], x[3]);
  return bits;
}

DEVICE void store_aligned(char* address, int format, const uint4& bits) {
  if (format == kF32) {
    *reinterpret_cast<uint4*>(address) = bits;
  } else {
    *reinterpret_cast<uint2*>(address) = {bits.x, bits.y};
  }
}

// Lanes take turns at kAdjacent of a run's values, and each holds kCount. This is where a lane's value i is,
// counted from its first.
template <int kAdjacent, int kCount>
DEVICE constexpr int place_in_run(int i) {
  return i / kAdjacent * (kRun / kCount * kAdjacent) + i % kAdjacent;
}

// Stores kBytes for each of a lane's values that comes before `end`. `word_at(i)` starts with value i.
template <int kBytes, int kAdjacent, int kCount, int kMostWidth = 4, class WordAt>
DEVICE void store_words(char* address, int end, bool aligned, WordAt word_at) {
  constexpr int kWidth = kAdjacent < kMostWidth ? kAdjacent : kMostWidth, kWords = kWidth * kBytes / 4;
  const auto for_each_store = [&](auto store) {
    UNROLL for (int i = 0; i < kCount; i += kWidth) {
      Words<kWords> words;
      UNROLL for (int word = 0; word < kWords; ++word) words.of[word] = word_at(i + word * 4 / kBytes);
      const int place = place_in_run<kAdjacent, kCount>(i);
      if (place < end) store(address + place * kBytes, words);
    }
  };
  if (aligned)
    return for_each_store(
        [](char* place, const auto& words) { *reinterpret_cast<Words<kWords>*>(place) = words; });
  for_each_store([](char* place, const auto& words) {
    using Value = std::conditional_t<kBytes == 4, uint32_t, uint16_t>;
    UNROLL for (int i = 0; i < kWidth; ++i) reinterpret_cast<Value*>(place)[i] =
        words.of[i * kBytes / 4] >> i * kBytes % 4 * 8;
  });
}

// Stores those of a lane's values that the row has room for. The first is value `first`, and goes to
// `address`. The row is a multiple of 4 long.
template <int kAdjacent, int kCount>
DEVICE void store_plain(const RowTensor& tensor, char* address, int first, const float (&x)[kCount]) {
  const int end = tensor.dim - first;
  if (tensor.format == kF32) {
    store_words<4, kAdjacent, kCount>(address, end, tensor.aligned_quads,
                                      [&](int i) { return __float_as_uint(x[i]); });
  } else {
    store_words<2, kAdjacent, kCount>(address, end, tensor.aligned_quads, [&](int i) {
      return tensor.format == kF16 ? to_half_pair(x[i], x[i + 1]) : to_bfloat_pair(x[i], x[i + 1]);
    });
  }
}

}  // namespace turbo_fattn
