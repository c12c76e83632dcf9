// What happens to a score between the dot product and the softmax: mean keys, soft cap, mask and ALiBi.
#pragma once

#include "attention/softmax.cuh"
#include "attention/work.cuh"

namespace turbo_fattn {

// The fast form is within 1e-7 of the cap, which is not enough for f32 accuracy under a large cap.
template <bool kExact>
DEVICE float cap_score(const AttentionParams& params, float score) {
  const float cap = fminf(params.softcap * kLog2E, 0x1p100f);
  if constexpr (kExact) return cap * tanhf(score / cap);
  const float x = __fdividef(score, cap), square = x * x;
  const float series = score * fmaf(square, fmaf(square, 2.0f / 15, -1.0f / 3), 1);
  return square < 0x1p-8f ? series : cap - __fdividef(2 * cap, fast_exp2(2 * kLog2E * x) + 1);
}

// What a cache's mean key adds to a row's scores with the run that `key` is in. No key tile spans two runs.
DEVICE float run_score(const AttentionParams& params, const QueryRow& row, uint32_t key) {
  return reinterpret_cast<const float*>(row.in(params.run_scores, 0))[key / kRunTokens];
}

// Minus infinity in f16.
constexpr uint16_t kHiddenEntry = 0xfc00;

// ALiBi counts distances from the key nearest to the query, so that a distant query keeps its precision.
DEVICE int nearest_position(const AttentionParams& params, const Sequence& sequence, int query) {
  const int first_key = -params.sequences.earlier_keys;
  return min(max(sequence.first_position + query, first_key), first_key + sequence.length - 1);
}

DEVICE float alibi_slope(const AttentionParams& params, int launch_head) {
  const int head = params.earlier_heads + launch_head, power = params.slope_heads;
  return kLog2E * fast_exp2(params.slope_step * (head < power ? 2 * (head + 1) : 2 * (head - power) + 1));
}

// What that raises each of the row's scores by.
DEVICE float spared_bias(const AttentionParams& params, const Sequence& sequence, const QueryRow& row) {
  if (params.mask.data || params.slope_step == 0) return 0;
  const int position = sequence.first_position + row.query;
  return alibi_slope(params, row.head) * __sad(position, nearest_position(params, sequence, row.query), 0);
}

// What one query row adds to its scores.
class RowMask {
 public:
  DEVICE RowMask(const AttentionParams& params, const Sequence& sequence, const QueryRow& row)
      : visible_(sequence.visible_keys(params, row.query)),
        entries_(params.mask.data ? row_at(params.mask, row.batch, row.query, row.head) : nullptr),
        position_(nearest_position(params, sequence, row.query)) {
    slope_ = entries_ || params.slope_step != 0 ? alibi_slope(params, row.head) : 0;
  }

  DEVICE KeyRange visible() const { return visible_; }

  // The mask tensor's entry for key `first + offset`, if that may be read.
  DEVICE float stored_entry(int first, int offset, bool readable) const {
    return from_half(readable ? load_halfword(entries_ + 2 * int64_t{first} + 2 * offset) : kHiddenEntry);
  }

  // The entry in its place for ALiBi.
  DEVICE float distance_entry(int first, int offset) const {
    return -fabsf(static_cast<float>(int64_t{first} - position_) + offset);
  }

  // The key's entry of either kind; minus infinity if it is hidden.
  DEVICE float entry(int key) const {
    const bool in_range = key >= visible_.start && key < visible_.end;
    const float stored = stored_entry(key, 0, in_range && entries_);
    return in_range && !entries_ ? distance_entry(key, 0) : stored;
  }

  DEVICE float add(float score, float entry) const { return fmaf(slope_, entry, score); }

  // A hidden key's score may be NaN, so it is replaced and not added to.
  DEVICE float apply(float score, float entry) const {
    return entry == -INFINITY ? -INFINITY : add(score, entry);
  }

 private:
  KeyRange visible_;
  const char* entries_;
  int position_;
  float slope_;
};

}  // namespace turbo_fattn
