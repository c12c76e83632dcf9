// Adds a tile of logits to each token's running softmax, and may overwrite them with bf16 exponentials. A
// block takes one token.
#include <cfloat>

#include "cross_entropy/block.cuh"
#include "cross_entropy/logits.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

// Exponentials may reach 2^32 before the reference moves. bf16 has the range, and moving is then rare.
constexpr float kHeadroom = 22;

DEVICE void rescale_exponentials(char* row, int end, float factor) {
  for (int column = 4 * threadIdx.x; column < end; column += 4 * blockDim.x) {
    char* address = row + 2 * int64_t{column};
    Quad values;
    widen_quad<kBf16>(values, load_quad<kBf16>(address));
    UNROLL for (float& value : values) value *= factor;
    store_aligned(address, kBf16, narrow_quad(values, kBf16));
  }
}

// Of equal logits, the first class wins.
struct BestClass {
  float logit = -INFINITY;
  int index = 0;

  DEVICE void offer(float other_logit, int other_index) {
    if (other_logit > logit) logit = other_logit, index = other_index;
  }

  DEVICE BestClass of_block() const {
    const float best = max_block(logit);
    return {best, reduce_block(logit == best ? index : INT32_MAX, [](int a, int b) { return min(a, b); })};
  }
};

__global__ void __launch_bounds__(512, 2) score(const __grid_constant__ LossTileParams params) {
  const LossCall& call = params.call;
  const int token = params.first_token + blockIdx.x, first_class = params.first_class,
            end = params.logits.dim;
  const bool is_first = first_class == 0, predicts = call.predictions || call.accuracy;
  const bool smooths = call.smoothing != 0;
  char* const kept = params.gradients.data ? row_at(params.gradients, 0, blockIdx.x, 0) : nullptr;
  TokenState& state = call.states[token];
  await_previous_kernel();
  allow_next_kernel();

  Segment next;
  next.load(params.logits, 0);
  float reference = is_first ? -FLT_MAX : state.reference;
  float others = is_first || threadIdx.x != 0 ? 0 : state.others;
  const int target = target_of(call, token);
  if (target < 0) {
    if (kept) clear_columns(kept, kBf16, first_class, first_class + end);
    return;
  }

  float weighted_logits = 0;
  BestClass best;
  for (int start = 0; start < end; start += Segment::length()) {
    Segment segment = next;
    next.load(params.logits, start + Segment::length());
    segment.add_bias_and_cap(params);

    float largest = -INFINITY;
    segment.for_each_quad(
        end, [&](Quad& logits, int) { UNROLL for (float logit : logits) largest = fmaxf(largest, logit); });
    // This barrier also lets exponentials land on logits that other threads have loaded.
    if (__syncthreads_or(largest - reference > kHeadroom)) {
      largest = max_block(largest);
      const float factor = exp_above(reference, largest);
      reference = largest;
      others *= factor;
      if (kept) rescale_exponentials(kept, first_class + start, factor);
    }

    segment.for_each_quad(end, [&](Quad& logits, int column) {
      const int first = first_class + column;
      if (predicts) {
        UNROLL for (int i = 0; i < 4; ++i) best.offer(logits[i], first + i);
      }
      if (smooths) {
        Quad weights;
        load_weights(weights, call, first);
        UNROLL for (int i = 0; i < 4; ++i) weighted_logits += column + i < end ? weights[i] * logits[i] : 0;
      }
      Quad values;
      UNROLL for (int i = 0; i < 4; ++i) values[i] = exp_above(logits[i], reference);
      // Left out of the sum, which then gives 1 - p in full precision however near p is to 1.
      if (target / 4 == first / 4) {
        UNROLL for (int i = 0; i < 4; ++i) {
          if (first + i == target) state.target_logit = logits[i], values[i] = 0;
        }
      }
      others += (values[0] + values[1]) + (values[2] + values[3]);
      if (!kept) return;
      if (call.softcap != 0) {
        UNROLL for (int i = 0; i < 4; ++i) values[i] *= cap_derivative(call, logits[i]);
      }
      const uint4 bits = narrow_quad(values, kBf16);
      __stcs(reinterpret_cast<uint2*>(kept) + first / 4, uint2{bits.x, bits.y});
    });
  }

  others = sum_block(others);
  if (smooths) weighted_logits = sum_block(weighted_logits);
  if (predicts) best = best.of_block();
  if (threadIdx.x != 0) return;
  state.reference = reference;
  state.others = others;
  if (smooths) state.weighted_logits = weighted_logits + (is_first ? 0 : state.weighted_logits);
  if (predicts && (is_first || best.logit > state.best_logit)) {
    state.best_logit = best.logit;
    state.best_class = best.index;
  }
}

}  // namespace turbo_fattn

const void* turbo_fattn_score_kernel() { return reinterpret_cast<const void*>(turbo_fattn::score); }
