// G, the gradient of the logits: making it from them, and summing its columns for the bias.
#include "cross_entropy/logits.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

// A block takes one token, and writes its row of G over its logits.
__global__ void differentiate(const __grid_constant__ LossTileParams params) {
  const LossCall& call = params.call;
  const int token = params.first_token + blockIdx.x, end = params.logits.dim,
            format = params.gradients.format;
  char* const row = row_at(params.gradients, 0, blockIdx.x, 0);
  await_previous_kernel();
  allow_next_kernel();
  const int target = target_of(call, token);
  if (target < 0) return clear_columns(row, format, 0, end);

  const TokenState state = call.states[token];
  Segment next;
  next.load(params.logits, 0);
  for (int start = 0; start < end; start += Segment::length()) {
    Segment segment = next;
    next.load(params.logits, start + Segment::length());
    segment.add_bias_and_cap(params);
    // Narrower values land on logits that other threads have loaded, but never past this segment.
    __syncthreads();
    segment.for_each_quad(end, [&](Quad& logits, int column) {
      const int first = params.first_class + column;
      Quad weights, values;
      load_weights(weights, call, first);
      UNROLL for (int i = 0; i < 4; ++i) {
        const float value = state.slope * exp_above(logits[i], state.reference) - state.offset * weights[i];
        values[i] = first + i == target ? state.target_gradient : value * cap_derivative(call, logits[i]);
      }
      store_aligned(row + int64_t{column} * value_bytes(format), format, narrow_quad(values, format));
    });
  }
}

// A block takes a run of columns, and its warps take turns at the tokens.
__global__ void sum_columns(const __grid_constant__ LossTileParams params) {
  constexpr int kBatch = 8;
  __shared__ float4 of_warp[32][32];
  const RowTensor& gradients = params.gradients;
  const int column = blockIdx.x * kRun + 4 * lane_index(), warp = warp_index();
  const bool is_live = column < gradients.dim;
  await_previous_kernel();
  allow_next_kernel();

  Quad sums = {};
  for (int first = warp * kBatch; is_live && first < params.tokens; first += warp_count() * kBatch) {
    PlainBits<4> bits[kBatch];
    float scales[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const int token = min(first + i, params.tokens - 1);
      const char* row = row_at(gradients, 0, token, 0);
      bits[i].load(gradients, row + int64_t{column} * value_bytes(gradients.format), column);
      scales[i] = first + i == token ? params.call.states[params.first_token + token].scale : 0;
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      Quad values;
      bits[i].widen(values, gradients.format);
      UNROLL for (int j = 0; j < 4; ++j) sums[j] += scales[i] * values[j];
    }
  }
  of_warp[warp][lane_index()] = as_float4(sums);
  __syncthreads();
  if (warp != 0 || !is_live) return;
  float4& result = *reinterpret_cast<float4*>(params.column_sums + column);
  copy_quad(sums, params.accumulates ? result : float4{});
  for (int other = 0; other < warp_count(); ++other) {
    Quad part;
    copy_quad(part, of_warp[other][lane_index()]);
    UNROLL for (int j = 0; j < 4; ++j) sums[j] += part[j];
  }
  result = as_float4(sums);
}

}  // namespace turbo_fattn

const void* turbo_fattn_differentiate_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::differentiate);
}
const void* turbo_fattn_sum_columns_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::sum_columns);
}
