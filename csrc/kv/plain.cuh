// Four adjacent values of an f32, f16 or bf16 row whose format, length and alignment are known only at
// run time.
#pragma once

#include "kv/addressing.cuh"
#include "ptx/half.cuh"
#include "spec.cuh"

namespace turbo_fattn {

using Quad = float[4];

DEVICE void copy_quad(Quad& x, const float4& from) {
  x[0] = from.x;
  x[1] = from.y;
  x[2] = from.z;
  x[3] = from.w;
}

DEVICE float4 as_float4(const Quad& x) { return {x[0], x[1], x[2], x[3]}; }

DEVICE int value_bytes(int format) { return format == kF32 ? 4 : 2; }

// The bits of values `first` to `first + 3`, which are at `quad`, with zeros past the row's end. Widening
// them is a step of its own so that several loads can be in flight.
DEVICE uint4 load_plain_bits(const RowTensor& tensor, const char* quad, int first) {
  uint4 bits{};
  if (tensor.aligned_quads) {
    if (first < tensor.dim && tensor.format == kF32) bits = *reinterpret_cast<const uint4*>(quad);
    if (first < tensor.dim && tensor.format != kF32) {
      const uint2 pairs = *reinterpret_cast<const uint2*>(quad);
      bits = {pairs.x, pairs.y, 0, 0};
    }
    return bits;
  }
#pragma unroll 1
  for (int offset = min(tensor.dim - first, 4) * value_bytes(tensor.format) - 2; offset >= 0; offset -= 2) {
    bits = {bits.x << 16 | load_halfword(quad + offset), __funnelshift_l(bits.x, bits.y, 16),
            __funnelshift_l(bits.y, bits.z, 16), __funnelshift_l(bits.z, bits.w, 16)};
  }
  return bits;
}

DEVICE void widen_plain(Quad& x, int format, const uint4& bits) {
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  if (format == kF32) {
    UNROLL for (int i = 0; i < 4; ++i) x[i] = __uint_as_float(words[i]);
  } else if (format == kF16) {
    UNROLL for (int i = 0; i < 4; ++i) x[i] = from_half(words[i / 2] >> 16 * (i % 2));
  } else {
    UNROLL for (int i = 0; i < 4; ++i) x[i] = from_bfloat(words[i / 2] >> 16 * (i % 2));
  }
}

DEVICE uint4 narrow_plain(const Quad& x, int format) {
  uint4 bits = {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])};
  if (format == kF16) bits.x = to_half_pair(x[0], x[1]), bits.y = to_half_pair(x[2], x[3]);
  if (format == kBf16) bits.x = to_bfloat_pair(x[0], x[1]), bits.y = to_bfloat_pair(x[2], x[3]);
  return bits;
}

DEVICE void store_aligned(char* quad, int format, const uint4& bits) {
  if (format == kF32) {
    *reinterpret_cast<uint4*>(quad) = bits;
  } else {
    *reinterpret_cast<uint2*>(quad) = {bits.x, bits.y};
  }
}

// Stores those of values `first` to `first + 3`, which go to `quad`, that the row has room for.
DEVICE void store_plain(const RowTensor& tensor, char* quad, int first, const Quad& x) {
  uint4 bits = narrow_plain(x, tensor.format);
  if (tensor.aligned_quads) {
    if (first < tensor.dim) store_aligned(quad, tensor.format, bits);
    return;
  }
#pragma unroll 1
  for (int offset = 0; offset < min(tensor.dim - first, 4) * value_bytes(tensor.format); offset += 2) {
    store_halfword(quad + offset, bits.x);
    bits = {__funnelshift_r(bits.x, bits.y, 16), __funnelshift_r(bits.y, bits.z, 16),
            __funnelshift_r(bits.z, bits.w, 16), bits.w >> 16};
  }
}

}  // namespace turbo_fattn
