// Merges the sums of a block's teams through shared memory, one tile of 8 columns at a time.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/mma/tile.cuh"

namespace turbo_fattn {

// Each warp has 8 rows of f32 sums and 8 softmax states.
struct ResultMemory {
  const MmaParams& params;

  DEVICE Softmax& state(int warp, int column) const {
    return shared_at<Softmax>(params.result_states)[8 * warp + column];
  }

  // Some adjacent quads swap places, which keeps the fragments' stores out of each other's banks.
  DEVICE float* sum(int warp, int column, int value) const {
    const int place = value ^ ((value >> 1 ^ value >> 2) & 4);
    return shared_at<float>(params.result_rows + (8 * warp + column) * params.result_pitch) + place;
  }
};

template <class Values, int kSteps>
DEVICE void store_sums(const ResultMemory& memory, int warp, const FragmentC (&sums)[kSteps],
                       const Softmax (&softmax)[2], int columns) {
  constexpr int kRunLength = Values::kValueRun, kWidth = kRunLength < 4 ? 1 : 4;
  UNROLL for (int i = 0; i < 2; ++i) {
    const int column = 2 * fragment_t() + i;
    const float total = sum_lanes<4, 32>(softmax[i].sum);
    if (column >= columns) continue;
    if (fragment_g() == 0) memory.state(warp, column) = {softmax[i].reference, total};
    // This lane's values, in its decoder's order.
    const auto held = [&](int turn) { return sums[turn / 2][i + turn % 2 * 2]; };
    UNROLL for (int turn = 0; turn < 2 * kSteps; turn += kWidth) {
      const int round = turn / kRunLength * 8 * kRunLength;
      if (round >= kRun && round / kRun * kRun >= memory.params.attention.v.dim) continue;
      float* place = memory.sum(warp, column, round + fragment_g() * kRunLength + turn % kRunLength);
      if constexpr (kWidth == 1) {
        *place = held(turn);
      } else {
        *reinterpret_cast<float4*>(place) = {held(turn), held(turn + 1), held(turn + 2), held(turn + 3)};
      }
    }
  }
}

template <Format kValue, int kValueDim, int kTiles>
DEVICE void write_results(const MmaParams& params, const BlockWork& work, const WarpRole& role, int warp,
                          const Accumulator<kValue, kValueDim, kTiles>& accumulator) {
  using Values = FragmentDecoder<kValue>;
  const ResultMemory memory{params};
  const int members = params.team_warps.value;
#pragma unroll 1
  for (int tile = 0; tile < kTiles && 8 * tile < work.columns; ++tile) {
    __syncthreads();
    UNROLL for (int held = 0; held < kTiles; ++held) {
      if (held != tile) continue;
      store_sums<Values>(memory, warp, accumulator.sums[held], accumulator.softmax[held],
                         role.columns - 8 * tile);
    }
    __syncthreads();
    // The warps that have the same role in different teams take turns at its columns.
#pragma unroll 1
    for (int column = role.team; column < min(8, role.columns - 8 * tile); column += params.teams.value) {
#pragma unroll 1
      for (int run = 0; run < (kValueDim == kRun ? 1 : params.attention.value_runs); ++run) {
        Partial result = merge_partials<2>(
            params.teams.value, [&](int team) { return memory.state(team * members + role.member, column); },
            [&](int team) {
              const float* sums = memory.sum(team * members + role.member, column, 4 * lane_index());
              return *reinterpret_cast<const float4*>(sums + run * kRun);
            });
        UNROLL for (float& value : result.values) value *= Values::kUnit;
        write_result<kF16>(params.attention, role.column(work, 8 * tile + column), run, work.split, result);
      }
    }
  }
}

}  // namespace turbo_fattn
