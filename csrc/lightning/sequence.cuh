// What device memory says about one head of one sequence, bounded so that no value causes a stray access.
#pragma once

#include "kv/addressing.cuh"
#include "lightning/params.h"
#include "spec.cuh"

namespace turbo_fattn::lightning {

struct BlockIndex {
  int slice, head, item;

  explicit DEVICE BlockIndex(const LightningParams& call) : item(blockIdx.x) {
    slice = take_coordinate(item, call.slices);
    head = take_coordinate(item, call.heads);
  }
};

struct Sequence {
  int head, batch, first_token, length, slot;
  float rate;
  uint32_t faults = 0;

  // The previous kernel must have ended.
  DEVICE Sequence(const LightningParams& call, int index, int head)
      : head(head), batch(index), first_token(0), length(call.tokens.value) {
    // Nothing is left of a state after one such step, and larger rates would overflow their products.
    constexpr float kLargestRate = 128;
    const int tokens = length;
    const int start = call.starts ? call.starts[index] : 0,
              end = call.starts ? call.starts[index + 1] : tokens;
    slot = call.slots ? call.slots[index] : index;
    const float given_rate = call.rates[head];

    if (call.starts) batch = 0;
    first_token = min(max(start, 0), tokens);
    length = min(max(end, first_token), tokens) - first_token;
    rate = fminf(given_rate, kLargestRate);
    if (start < 0 || end < start || end > tokens) faults |= kStatusLengthOutOfRange;
    if (slot < 0 || (length == 0 && !call.moves_states)) {
      slot = -1;
    } else {
      if (slot >= call.slot_count) faults |= kStatusRowOutOfRange;
      if (!(given_rate >= 0)) faults |= kStatusRateOutOfRange;
    }
  }

  DEVICE bool runs() const { return slot >= 0 && !faults; }

  DEVICE char* row(const RowTensor& tensor, int token) const {
    return row_at(tensor, batch, first_token + token, head);
  }

  DEVICE float* state(const RowTensor& pool) const {
    return pool.data ? reinterpret_cast<float*>(row_at(pool, slot, head, 0)) : nullptr;
  }

  // The block's part of a sequence that does not run: zeros, or NaN after a fault.
  DEVICE void decline(const LightningParams& call, int first_value, int values) const {
    const uint32_t pair = faults ? 0x7fff7fff : 0, words = values / 8;
    for (int token = threadIdx.x / words; token < length; token += blockDim.x / words) {
      reinterpret_cast<uint4*>(row(call.out, token) + 2 * first_value)[threadIdx.x % words] = {pair, pair,
                                                                                               pair, pair};
    }
    if (faults && call.status && threadIdx.x == 0) atomicOr(call.status, faults);
  }
};

}  // namespace turbo_fattn::lightning
