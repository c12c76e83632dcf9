// Copies bytes that may be only 2-byte aligned.
#pragma once

#include "ptx/warp.cuh"

namespace turbo_fattn {

// Lanes take turns, so that their stores fill whole sectors. With 8 of them, a batch covers a turbo4 block.
template <class Word, int kLanes>
DEVICE void copy_words(char* destination, const char* source, int bytes) {
  constexpr int kStep = kLanes * sizeof(Word), kBatch = 5;
#pragma unroll 1
  for (int first = threadIdx.x % kLanes * sizeof(Word); first < bytes; first += kBatch * kStep) {
    Word words[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStep < bytes) words[i] = *reinterpret_cast<const Word*>(source + first + i * kStep);
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStep < bytes) *reinterpret_cast<Word*>(destination + first + i * kStep) = words[i];
    }
  }
}

// The addresses and the size are multiples of 16 if `aligned_words`, and else of 2.
template <int kLanes>
DEVICE void copy_bytes(char* destination, const char* source, int bytes, bool aligned_words) {
  if (aligned_words) return copy_words<uint4, kLanes>(destination, source, bytes);
  copy_words<uint16_t, kLanes>(destination, source, bytes);
}

}  // namespace turbo_fattn
