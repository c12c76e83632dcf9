// From indices to rows.
#pragma once

#include "abi.h"
#include "ptx/warp.cuh"

namespace turbo_fattn {

DEVICE int divide(int number, const Divisor& divisor) {
  return (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
}

// Takes the fastest-moving coordinate off a flat index, and leaves the rest in it.
DEVICE int take_coordinate(int& index, const Divisor& extent) {
  const int rest = divide(index, extent);
  const int coordinate = index - rest * extent.value;
  index = rest;
  return coordinate;
}

DEVICE char* row_at(const RowTensor& tensor, uint32_t batch, uint32_t token, uint32_t head) {
  return tensor.data + batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
}

DEVICE int64_t index_at(const IndexList& list, int place) {
  return list.index_bytes == 8 ? static_cast<const int64_t*>(list.data)[place]
                               : static_cast<const int32_t*>(list.data)[place];
}

DEVICE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Quantised blocks are only 2-byte aligned, so they are read and written in halfwords.
DEVICE uint32_t load_halfword(const char* address) { return *reinterpret_cast<const uint16_t*>(address); }

DEVICE void store_halfword(char* address, uint32_t bits) { *reinterpret_cast<uint16_t*>(address) = bits; }

DEVICE uint32_t load_word(const char* address) {
  return __byte_perm(load_halfword(address), load_halfword(address + 2), 0x5410);
}

}  // namespace turbo_fattn
