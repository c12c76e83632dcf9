// Attention on tensor cores, read straight from the cache's bytes.
#pragma once

#include "attention/mma/results.cuh"
#include "attention/mma/ring.cuh"
#include "attention/mma/schedule.cuh"

namespace turbo_fattn {

// Serves heads of up to kKeyDim and kValueDim values, with kTiles tiles of 8 columns in each warp.
template <Format kKey, Format kValue, int kKeyDim, int kValueDim, int kTiles, int kRegisters>
__global__ void __maxnreg__(kRegisters) attend_mma(const __grid_constant__ MmaParams params) {
  const AttentionParams& attention = params.attention;
  const int warp = warp_index();
  const BlockWork work(attention, params.heads, params.column_groups.value * 8 * kTiles, kTileKeys);
  const WarpRole role(params, work, 8 * kTiles, warp);
  TileSchedule schedule(params, work, role);
  Ring ring(params, work, role);
  QueryStager<kKey, kKeyDim, kKeyDim <= 256 ? 2 : 1> stager(params, work, warp);

  // What needs no input overlaps the previous kernel.
  ring.prefetch();
  ring.init();
  schedule.clear();
  FragmentDecoder<kKey>::fill_table(params.k_table);
  if constexpr (kValue != kKey) FragmentDecoder<kValue>::fill_table(params.v_table);
  __syncthreads();
  await_previous_kernel();
  allow_next_kernel();

  // Q goes first, and only one tile a team follows it, since loads wait behind those queued before them.
  stager.load();
  ring.fill(0, role.team < work.tiles, [&] { return work.first_key_of(role.team); });
  schedule.summarise();
  stager.finish();
  __syncthreads();
  const QueryFragments<kKeyDim, kTiles> queries(params, work, role);
  schedule.list();
  Ring::hand_over();
  __syncthreads();
  const int tiles = schedule.start();
#pragma unroll 1
  for (int slot = 1; slot < params.lead; ++slot) {
    ring.fill(slot, slot < tiles, [&] { return schedule[slot].first_key; });
  }

  const TileOperand<kKey, kKeyDim> keys(
      params.k_table, ring.source(false).rows(role.head, params.paired_tokens), attention.k.dim);
  const TileOperand<kValue, kValueDim> values(
      params.v_table, ring.source(true).rows(role.head, params.paired_tokens), attention.v.dim);
  Accumulator<kValue, kValueDim, kTiles> accumulator;
  for (int index = 0; index < tiles; ++index) {
    const int ahead = index + params.lead;
    const int slot = ring.acquire(ahead < tiles, [&] { return schedule[ahead].first_key; });
    const auto [first_key, masked] = schedule[index];
    if (role.columns > 0) {
      FragmentC scores[kTiles] = {};
      const ValueSurvey survey(values, slot, masked);
      dot_keys(scores, keys, slot, queries);
      UNROLL for (int column_tile = 0; column_tile < kTiles; ++column_tile) {
        UNROLL for (int i = 0; i < 4; ++i) {
          float& score = scores[column_tile][i];
          score = fmaf(score, queries.scales[column_tile][i % 2], survey.poison.of[i / 2]);
        }
      }
      if (attention.softcap != 0) {
        UNROLL for (FragmentC& fragment : scores) {
          UNROLL for (float& score : fragment) score = cap_score<false>(attention, score);
        }
      }
      if (masked) mask_scores(scores, params, work, role, first_key);
      accumulator.weigh(scores, survey);
      accumulator.add(scores, values, slot, survey, masked);
    }
    ring.release();
  }
  write_results(params, work, role, warp, accumulator);
}

}  // namespace turbo_fattn
