// Cuts long sequences into segments, without a list of them.
//
// Count the call's tokens straight through, in cells as long as a segment. A segment other than a sequence's
// first starts in a cell whose first token belongs to that sequence too. So a cell has at most one cut, and a
// search for that token finds it.
//
//   cells      |    0    |    1    |    2    |    3    |
//   sequences  [ a ][ b       :         :     ][ c    ]
//   cuts                      0         1
#pragma once

#include "lightning/sequence.cuh"

namespace turbo_fattn::lightning {

DEVICE int sequence_with_token(const LightningParams& call, int token) {
  if (!call.starts) return divide(token, call.tokens);
  int low = 0;
  for (int high = call.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (call.starts[middle] <= token ? low : high) = middle;
  }
  return low;
}

// That search needs starts that ascend, so with any others nothing is cut. Every lane must call it.
DEVICE bool starts_ascend(const LightningParams& call) {
  if (!call.starts) return true;
  bool ascend = true;
#pragma unroll 1
  for (int index = lane_index(); index < call.sequences; index += 32) {
    ascend &= call.starts[index] <= call.starts[index + 1];
  }
  return __all_sync(kAllLanes, ascend);
}

class CutSequence : public Sequence {
 public:
  DEVICE CutSequence(const LightningParams& call, const LightningCuts& cuts, int index, int head)
      : Sequence(call, index, head),
        first_cut_(divide(batch * call.tokens.value + first_token, cuts.tokens)),
        segments_(runs() && length > cuts.longest_whole && starts_ascend(call)
                      ? divide(length - 1, cuts.tokens) + 1
                      : 1) {}

  static DEVICE int index_at_cut(const LightningParams& call, const LightningCuts& cuts, int cut) {
    return sequence_with_token(call, (cut + 1) * cuts.tokens.value);
  }

  DEVICE int segments() const { return segments_; }

  // The segment that starts at this cut, or zero if none does.
  DEVICE int segment_after(int cut) const {
    const int segment = cut - first_cut_ + 1;
    return segment > 0 && segment < segments_ ? segment : 0;
  }

  // The entry of a workspace array for the cut before this segment.
  DEVICE float* state_before(const LightningParams& call, float* states, int segment) const {
    const int64_t entry = int64_t{first_cut_ + segment - 1} * call.heads.value + head;
    return states + entry * (call.v.dim * call.k.dim);
  }

 private:
  int first_cut_, segments_;
};

// The work of a block of a chunked kernel. Blocks for each sequence's first segment come before those for the
// cuts, which are the only ones in a launch that summarises.
struct Segment {
  int head, batch, first_token, tokens, first_value;
  float rate;
  // The block's first rows of the states before and after it. Either may be null.
  const float* entry;
  float* exit;

  // Returns whether there is anything to compute. The previous kernel must have ended.
  DEVICE bool find(const LightningChunkParams& params) {
    const LightningParams& call = params.call;
    const LightningCuts& cuts = params.cuts;
    const BlockIndex block(call);
    const int cut = block.item - (params.summarises ? 0 : call.sequences), values = 64 * params.panels;
    const CutSequence sequence(call, cuts, cut < 0 ? block.item : CutSequence::index_at_cut(call, cuts, cut),
                               block.head);
    int segment = cut < 0 ? 0 : sequence.segment_after(cut);
    first_value = block.slice * values;
    if (cut >= 0 && segment == 0) return false;
    if (!sequence.runs()) return sequence.decline(call, first_value, values), false;

    const bool is_last = segment + 1 == sequence.segments();
    if (params.summarises) {
      entry = nullptr;
      exit = sequence.state_before(call, cuts.states, segment--);
    } else {
      entry = segment > 0 ? sequence.state_before(call, cuts.states, segment)
                          : sequence.state(call.initial_state);
      // The last segment may overwrite the pool's state before the first has read it.
      if (entry && segment == 0 && !is_last) entry = sequence.state_before(call, cuts.initial_states, 1);
      exit = is_last ? sequence.state(call.final_state) : nullptr;
    }
    if (entry) entry += first_value * call.k.dim;
    if (exit) exit += first_value * call.k.dim;
    const int earlier_tokens = segment * cuts.tokens.value;
    head = sequence.head, batch = sequence.batch, rate = sequence.rate;
    first_token = sequence.first_token + earlier_tokens;
    tokens = is_last && !params.summarises ? sequence.length - earlier_tokens : cuts.tokens.value;
    return true;
  }

  DEVICE char* row(const RowTensor& tensor, int token) const {
    return row_at(tensor, batch, first_token + token, head);
  }
};

}  // namespace turbo_fattn::lightning
