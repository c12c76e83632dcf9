// Finds out whether a block's length or any of its pages is out of range.
#pragma once

#include "attention/work.cuh"

namespace turbo_fattn {

// The loaders stay inside the pool whatever the table holds, so this only has to keep a wrong result from
// passing for a right one. It also brings the block's part of the table into the L1 cache.
template <int kKeys>
class FaultCheck {
 public:
  // Starts this thread's first load, so the previous kernel must have ended.
  DEVICE FaultCheck(const AttentionParams& params, const BlockWork& work) : params_(params), work_(work) {
    if (params.sequences.pages) first_page_ = *work.pages(params).entry(key_of(first_index()));
  }

  // Whether this thread's share has one.
  DEVICE bool saw_fault() const {
    const SequenceTables& tables = params_.sequences;
    bool is_bad = work_.length == kBadLength;
    if (!tables.pages) return is_bad;
    const uint32_t entries = (work_.tiles * kKeys) >> step_bits();
    uint32_t page = first_page_;
#pragma unroll 1
    for (uint32_t index = first_index(); index < entries;) {
      if (page > tables.last_page) is_bad |= is_seen(key_of(index));
      index += blockDim.x;
      if (index < entries) page = *work_.pages(params_).entry(key_of(index));
    }
    return is_bad;
  }

  // Returns what the sums of weights start from: zero, or NaN after a fault. It synchronises the block.
  DEVICE float report(bool saw_fault) const {
    if (!uniform(__syncthreads_or(saw_fault))) return 0;
    if (threadIdx.x == 0 && params_.sequences.status) {
      atomicOr(params_.sequences.status,
               work_.length == kBadLength ? kStatusLengthOutOfRange : kStatusPageOutOfRange);
    }
    return NAN;
  }

 private:
  static constexpr int kTileBits = kKeys == 8 ? 3 : kKeys == 16 ? 4 : kKeys == 32 ? 5 : kKeys == 64 ? 6 : 7;
  static_assert(kKeys == 1 << kTileBits);

  // The last warps have least else to do.
  static DEVICE uint32_t first_index() { return blockDim.x - 1 - threadIdx.x; }
  DEVICE bool is_seen(int key) const {
    const KeyRange span = work_.visible_span(params_);
    return max(key, span.start) < min(key + (1 << step_bits()), span.end);
  }
  // From one of a tile's entries to the next.
  DEVICE int step_bits() const { return min(params_.sequences.page_shift, kTileBits); }
  DEVICE uint32_t key_of(uint32_t index) const {
    const uint32_t place = index << step_bits();
    return work_.first_key + place / kKeys * work_.key_stride + place % kKeys;
  }

  const AttentionParams& params_;
  const BlockWork& work_;
  uint32_t first_page_ = 0;
};

}  // namespace turbo_fattn
