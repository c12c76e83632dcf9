/* What Rust passes to the cross-entropy kernels. bindgen adds it to src/cuda/ffi.rs. */
#pragma once

#include "abi.h"

#ifdef __cplusplus
extern "C" {
#endif

/** What the workspace holds for the whole call. cuBLAS reads the first three as factors. */
typedef struct {
  /** The largest `scale` of any token so far. */
  float common_scale __attribute__((aligned(16)));
  float zero __attribute__((aligned(16)));
  float one __attribute__((aligned(16)));
  /** 1 / Dw and 1 / Dn. */
  float per_weight, per_token;
  float weight_sum, largest_weight;
  int32_t scored_tokens;
} LossTotals;

/** What it holds for each token. */
typedef struct {
  /** A logit near the largest, and the sum of exp(logit - reference) over the classes but the target. */
  float reference, others;
  float target_logit, weighted_logits;
  float best_logit;
  int32_t best_class;
  float loss;
  /** The token's row of G is `scale` times what is stored. That is `target_gradient` for the target, and for
   * other classes (slope * exp(logit - reference) - offset * class weight) * the cap's derivative. */
  float scale, slope, offset, target_gradient;
} TokenState;

/** What every kernel of a call is given. The vectors over classes are null, or f32 and padded to quads. */
typedef struct {
  LossTotals* totals;
  TokenState* states;
  const int64_t* targets;
  const float *bias, *class_weights, *upstream;
  float *loss, *accuracy;
  int64_t* predictions;
  uint32_t* status;
  int64_t ignore_index;
  int32_t tokens, classes;
  /** 1 if each token has its own upstream gradient, else 0. */
  int32_t upstream_step;
  int32_t is_mean, is_reduced, scales_by_probability;
  float smoothing, softcap, z_loss, gradient_scale;
} LossCall;

/** A row for each token from `first_token` on, with the classes from `first_class` on. Rows are aligned and
 * padded to quads. */
typedef struct {
  LossCall call;
  RowTensor logits;
  /** Rows of G, or of the exponentials that stand for it. Exponentials start with class 0. */
  RowTensor gradients;
  float* column_sums;
  int32_t first_token, tokens, first_class;
  /** Whether the column sums start from what they hold. */
  int32_t accumulates;
} LossTileParams;

/** A tensor's rows from `first` on, counted over its batch entries, tokens and heads. */
typedef struct {
  RowTensor tensor;
  Divisor tokens, heads;
  int32_t first;
} RowRange;

typedef struct {
  /** Without a source, the destination gets zeros. */
  RowRange source, destination;
  /** If not null, the first row's. Each row is multiplied by its `scale`. */
  const TokenState* states;
  /** If not null, that is divided by `common_scale`. */
  const LossTotals* totals;
} ScaleRowsParams;

const void* turbo_fattn_count_targets_kernel(void);
const void* turbo_fattn_score_kernel(void);
const void* turbo_fattn_finish_tokens_kernel(void);
const void* turbo_fattn_reduce_loss_kernel(void);
const void* turbo_fattn_differentiate_kernel(void);
const void* turbo_fattn_sum_columns_kernel(void);
const void* turbo_fattn_scale_rows_kernel(void);

#ifdef __cplusplus
}
#endif
