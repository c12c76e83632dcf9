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
    if (params.sequences.pages) first_page_ = *work.pages(params).entry(key_of(threadIdx.x) & INT32_MAX);
  }

  // What the sums of weights start from: zero, or NaN after a fault. The whole block must call.
  DEVICE float starting_sum() const {
    const SequenceTables& tables = params_.sequences;
    if (!tables.lengths) return 0;
    bool is_bad = work_.length == kBadLength;
    if (tables.pages) {
      const KeyRange span = work_.visible_span(params_);
      const auto is_seen = [&](int key) { return max(key, span.start) < min(key + (1 << step_bits()), span.end); };
      const uint32_t entries = (work_.tiles * kKeys) >> step_bits();
      is_bad |= threadIdx.x < entries && is_seen(key_of(threadIdx.x)) && first_page_ > tables.last_page;
#pragma unroll 2
      for (uint32_t index = threadIdx.x + blockDim.x; index < entries; index += blockDim.x) {
        const int key = key_of(index);
        is_bad |= is_seen(key) & (uint32_t(*work_.pages(params_).entry(key)) > tables.last_page);
      }
    }
    if (!__syncthreads_or(is_bad)) return 0;
    if (threadIdx.x == 0 && tables.status) {
      atomicOr(tables.status, work_.length == kBadLength ? kStatusLengthOutOfRange : kStatusPageOutOfRange);
    }
    return NAN;
  }

 private:
  static constexpr int kTileBits = kKeys == 8 ? 3 : kKeys == 16 ? 4 : kKeys == 32 ? 5 : kKeys == 64 ? 6 : 7;
  static_assert(kKeys == 1 << kTileBits);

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
