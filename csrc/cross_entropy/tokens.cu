// The work that is done once for each token: counting the targets, finishing a softmax, and the reduction.
#include <cfloat>

#include "cross_entropy/block.cuh"
#include "cross_entropy/logits.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

// One block.
__global__ void count_targets(const __grid_constant__ LossCall call) {
  await_previous_kernel();
  allow_next_kernel();
  double target_weights = 0, weight_sum = 0;
  int scored = 0;
  bool has_fault = false;
#pragma unroll 4
  for (int token = threadIdx.x; token < call.tokens; token += blockDim.x) {
    const int target = target_of(call, token);
    has_fault |= target == kOutOfRange;
    if (target >= 0) ++scored, target_weights += weight_of(call, target);
  }
  if (has_fault && call.status) atomicOr(call.status, kStatusRowOutOfRange);
  float largest_weight = 1;
  if (call.class_weights && call.smoothing != 0) {
    largest_weight = 0;
#pragma unroll 4
    for (int index = threadIdx.x; index < call.classes; index += blockDim.x) {
      weight_sum += call.class_weights[index];
      largest_weight = fmaxf(largest_weight, fabsf(call.class_weights[index]));
    }
    weight_sum = sum_block(weight_sum);
    largest_weight = max_block(largest_weight);
  } else {
    weight_sum = call.classes;
  }
  target_weights = sum_block(target_weights);
  scored = sum_block(scored);
  if (threadIdx.x != 0) return;
  const auto share = [&](double total) -> float { return !call.is_mean ? 1 : total == 0 ? 0 : 1 / total; };
  *call.totals = {FLT_MIN,        0,     1, share(target_weights), share(scored), float(weight_sum),
                  largest_weight, scored};
}

// A power of two that brings `bound` to between 2^14 and 2^15, so that f16 loses nothing that matters.
DEVICE float scale_for(float bound) {
  return __uint_as_float(__float_as_uint(fmaxf(bound * 0x1p-14f, FLT_MIN)) & 0x7f800000);
}

// Sets the loss and the factors of the gradient.
DEVICE void finish_token(TokenState& state, const LossTileParams& params, int token, int target) {
  const LossCall& call = params.call;
  const LossTotals& totals = *call.totals;
  const float own = expf(state.target_logit - state.reference), total = state.others + own;
  const float hit = own / total, miss = state.others / total, log_sum_exp = state.reference + logf(total);
  const float surprise = hit > 0.5f ? -log1pf(-miss) : state.reference - state.target_logit + logf(total);

  const float weight = weight_of(call, target), hard = (1 - call.smoothing) * weight * totals.per_weight;
  const float soft = call.smoothing / call.classes * totals.per_weight;
  const float z_term = call.z_loss * log_sum_exp * totals.per_token;
  const float detached = call.scales_by_probability ? hit : 1;
  float loss = hard * surprise + z_term * log_sum_exp;
  if (call.smoothing != 0) loss += soft * (log_sum_exp * totals.weight_sum - state.weighted_logits);
  state.loss = detached * loss;

  const float upstream = call.upstream ? call.upstream[token * call.upstream_step] : 1;
  const float factor = call.gradient_scale * upstream * detached;
  const float spread = soft * totals.weight_sum + 2 * z_term, pull = hard + spread;
  const float of_target =
      (spread * hit - hard * miss - soft * weight) * cap_derivative(call, state.target_logit);
  if (params.gradients.data) {
    // The exponentials stay as they are. Where the z-loss cancels their factor, the target still needs one.
    const float divisor = fabsf(pull) < 1e-10f * fabsf(hard) ? 1e-10f * hard : pull;
    state.scale = factor * divisor / total;
    char* row = row_at(params.gradients, 0, token - params.first_token, 0);
    store_halfword(row + 2 * int64_t{target},
                   to_bfloat_pair(divisor == 0 ? 0 : of_target / divisor * total, 0));
  } else {
    const float of_others = fabsf(pull) * fmaxf(miss, 0x1p-60f) + fabsf(soft) * totals.largest_weight;
    state.scale = scale_for(fabsf(factor) * fmaxf(fabsf(of_target), of_others));
    state.slope = factor * pull / state.scale / total;
    state.offset = factor * soft / state.scale;
    state.target_gradient = factor * of_target / state.scale;
  }
}

// A thread takes one token. Running it again without exponentials prepares the token for `differentiate`.
__global__ void finish_tokens(const __grid_constant__ LossTileParams params) {
  const LossCall& call = params.call;
  const int index = blockIdx.x * blockDim.x + threadIdx.x, token = params.first_token + index;
  await_previous_kernel();
  allow_next_kernel();
  uint32_t scale_bits = 0;
  if (index < params.tokens) {
    TokenState& state = call.states[token];
    const int target = target_of(call, token);
    if (target >= 0) {
      finish_token(state, params, token, target);
    } else {
      state.loss = target == kIgnored ? 0 : NAN;
      state.scale = 0;
      state.best_class = -1;
    }
    scale_bits = magnitude_bits(state.scale);
    if (call.predictions) call.predictions[token] = state.best_class;
    if (!call.is_reduced) {
      call.loss[token] = state.loss;
      if (call.accuracy) call.accuracy[token] = target >= 0 && state.best_class == target;
    }
  }
  scale_bits = max_lanes<1, 32>(scale_bits);
  if (lane_index() == 0) atomicMax(reinterpret_cast<uint32_t*>(&call.totals->common_scale), scale_bits);
}

// One block.
__global__ void reduce_loss(const __grid_constant__ LossCall call) {
  await_previous_kernel();
  allow_next_kernel();
  double loss = 0;
  int correct = 0;
#pragma unroll 4
  for (int token = threadIdx.x; token < call.tokens; token += blockDim.x) {
    const TokenState& state = call.states[token];
    loss += state.loss;
    if (call.accuracy) correct += state.best_class >= 0 && state.best_class == call.targets[token];
  }
  loss = sum_block(loss);
  correct = sum_block(correct);
  if (threadIdx.x != 0) return;
  *call.loss = loss;
  if (call.accuracy) *call.accuracy = double(correct) / max(call.totals->scored_tokens, 1);
}

}  // namespace turbo_fattn

const void* turbo_fattn_count_targets_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::count_targets);
}
const void* turbo_fattn_finish_tokens_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::finish_tokens);
}
const void* turbo_fattn_reduce_loss_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::reduce_loss);
}
