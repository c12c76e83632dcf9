// Merges the splits of an attention call. A block takes one run of 128 values of one query row.
#include "attention/epilogue.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

// Few registers, so that these blocks can wait on a multiprocessor that the main kernel still occupies.
__global__ void __maxnreg__(64) merge(const __grid_constant__ AttentionParams params) {
  __shared__ Softmax warp_states[kMergeWarps];
  __shared__ float4 warp_values[kMergeWarps][32];

  int index = blockIdx.x;
  QueryRow row;
  row.head = take_coordinate(index, params.q_heads);
  row.query = take_coordinate(index, params.queries);
  row.batch = index;
  const int warp = warp_index(), warps = warp_count(), lane = lane_index();
  const int first = blockIdx.y * kRun + 4 * lane, first_stored = min(first, params.partial_dim - 4);
  const int count = (params.splits.value - warp + warps - 1) / warps;
  const RowPartials partials(params, row);

  allow_next_kernel();
  await_previous_kernel();
  Partial result = merge_partials<kMergeBatch>(
      count, [&](int part) { return partials.state(warp + part * warps); },
      [&](int part) { return partials.values(warp + part * warps, first_stored); });
  if (warps > 1) {
    if (lane == 0) warp_states[warp] = result.softmax;
    warp_values[warp][lane] = as_float4(result.values);
    __syncthreads();
    if (warp != 0) return;
    result = merge_partials<kMergeWarps>(
        warps, [&](int part) { return warp_states[part]; },
        [&](int part) { return warp_values[part][lane]; });
  }
  write_output(params, row, first, result);
}

}  // namespace turbo_fattn

const void* turbo_fattn_merge_kernel() { return reinterpret_cast<const void*>(turbo_fattn::merge); }
