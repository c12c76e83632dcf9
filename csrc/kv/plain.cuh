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

// The bits of values `first` to `first + 3`, with zeros past the row's end. Widening them is a step of its
// own so that several loads can be in flight.
DEVICE uint4 load_plain_bits(const RowTensor& tensor, const char* row, int first) {
  const bool wide = tensor.format == kF32;
  const int bytes = wide ? 4 : 2, count = min(tensor.dim - first, 4);
  const char* address = row + first * bytes;
  uint4 bits{};
  if (count == 4 && is_aligned(address, 4 * bytes)) {
    if (wide) return *reinterpret_cast<const uint4*>(address);
    const uint2 pairs = *reinterpret_cast<const uint2*>(address);
    return {pairs.x, pairs.y, 0, 0};
  }
#pragma unroll 1
  for (int offset = count * bytes - 2; offset >= 0; offset -= 2) {
    bits = {bits.x << 16 | load_halfword(address + offset), __funnelshift_l(bits.x, bits.y, 16),
            __funnelshift_l(bits.y, bits.z, 16), __funnelshift_l(bits.z, bits.w, 16)};
  }
  return bits;
}

DEVICE void widen_plain(Quad& x, int format, const uint4& bits) {
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  UNROLL for (int i = 0; i < 4; ++i) {
    const uint16_t narrow = words[i / 2] >> 16 * (i % 2);
    x[i] = format == kF32   ? __uint_as_float(words[i])
           : format == kF16 ? from_half(narrow)
                            : from_bfloat(narrow);
  }
}

// Stores those of values `first` to `first + 3` that the row has room for.
DEVICE void store_plain(const RowTensor& tensor, char* row, int first, const Quad& x) {
  const bool wide = tensor.format == kF32;
  const int bytes = wide ? 4 : 2, count = min(tensor.dim - first, 4);
  char* address = row + first * bytes;
  const auto narrow = [&](float low, float high) {
    return tensor.format == kF16 ? to_half_pair(low, high) : to_bfloat_pair(low, high);
  };
  uint4 bits = {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])};
  if (!wide) bits = {narrow(x[0], x[1]), narrow(x[2], x[3]), 0, 0};
  if (count == 4 && is_aligned(address, 4 * bytes)) {
    if (wide) {
      *reinterpret_cast<uint4*>(address) = bits;
    } else {
      *reinterpret_cast<uint2*>(address) = {bits.x, bits.y};
    }
    return;
  }
#pragma unroll 1
  for (int offset = 0; offset < count * bytes; offset += 2) {
    store_halfword(address + offset, bits.x);
    bits = {__funnelshift_r(bits.x, bits.y, 16), __funnelshift_r(bits.y, bits.z, 16),
            __funnelshift_r(bits.z, bits.w, 16), bits.w >> 16};
  }
}

}  // namespace turbo_fattn
