// Targets, and a block's walk along one token's logits.
#pragma once

#include "cross_entropy/params.h"
#include "kv/plain.cuh"

namespace turbo_fattn {

constexpr int kIgnored = -1, kOutOfRange = -2;

// The token's class, or one of the two above.
DEVICE int target_of(const LossCall& call, int token) {
  const int64_t target = call.targets[token];
  if (target == call.ignore_index) return kIgnored;
  return target >= 0 && target < call.classes ? target : kOutOfRange;
}

DEVICE float weight_of(const LossCall& call, int of_class) {
  return call.class_weights ? call.class_weights[of_class] : 1;
}

DEVICE void load_weights(Quad& weights, const LossCall& call, int first_class) {
  copy_quad(weights, call.class_weights ? *reinterpret_cast<const float4*>(call.class_weights + first_class)
                                        : float4{1, 1, 1, 1});
}

// The derivative of the soft cap, from its result.
DEVICE float cap_derivative(const LossCall& call, float logit) {
  if (call.softcap == 0) return 1;
  const float ratio = logit / call.softcap;
  return fmaf(-ratio, ratio, 1);
}

// Subtracting first keeps the precision of large logits.
DEVICE float exp_above(float logit, float reference) { return fast_exp2((logit - reference) * 1.44269504f); }

// The logits of a row that a block holds at a time. Threads take turns at quads.
struct Segment {
  static constexpr int kQuads = 4;
  Quad quads[kQuads];
  int start;

  static DEVICE int length() { return 4 * kQuads * blockDim.x; }

  // The place of a quad's first value in the tile's row.
  DEVICE int column(int quad) const { return start + 4 * (quad * blockDim.x + threadIdx.x); }

  DEVICE void load(const RowTensor& logits, int first) {
    const float4* row = reinterpret_cast<const float4*>(row_at(logits, 0, blockIdx.x, 0));
    start = first;
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      copy_quad(quads[quad], column(quad) < logits.dim ? __ldcs(row + column(quad) / 4) : float4{});
    }
  }

  // Calls `visit(values, column)` for each quad that starts before `end`.
  template <class Visit>
  DEVICE void for_each_quad(int end, Visit visit) {
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      if (column(quad) < end) visit(quads[quad], column(quad));
    }
  }

  // Turns products into logits. The padding of the last quad becomes minus infinity.
  DEVICE void add_bias_and_cap(const LossTileParams& params) {
    const LossCall& call = params.call;
    const int end = params.logits.dim;
    for_each_quad(end, [&](Quad& logits, int column) {
      if (call.bias) {
        Quad bias;
        copy_quad(bias, *reinterpret_cast<const float4*>(call.bias + params.first_class + column));
        UNROLL for (int i = 0; i < 4; ++i) logits[i] += bias[i];
      }
      if (call.softcap != 0) {
        UNROLL for (float& logit : logits) logit = call.softcap * tanhf(logit / call.softcap);
      }
      if (column + 4 > end) {
        UNROLL for (int i = 1; i < 4; ++i) logits[i] = column + i < end ? logits[i] : -INFINITY;
      }
    });
  }
};

// Writes zeros from column `first` to `end`, with the whole block.
DEVICE void clear_columns(char* row, int format, int first, int end) {
  for (int column = first + 4 * threadIdx.x; column < end; column += 4 * blockDim.x) {
    store_aligned(row + int64_t{column} * value_bytes(format), format, {});
  }
}

}  // namespace turbo_fattn
