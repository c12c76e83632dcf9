// A block's query rows in shared memory, in the order of the key decoder's fragments.
#pragma once

#include "attention/narrow/team.cuh"
#include "attention/queries.cuh"
#include "kv/turbo_fragments.cuh"

namespace turbo_fattn {

// Rounding Q to bf16 can cost a real model several percent, so with bf16 keys each staged row is followed by
// what the rounding left out. That stays in shared memory.
template <class Keys>
constexpr bool kHasRemainders = std::is_same_v<typename Keys::Product, BfloatProduct>;

template <class Keys>
struct QueryStore {
  const NarrowParams& params;

  DEVICE void operator()(int row, int first, const Share& x, float scale) const {
    uint32_t* words = shared_at<uint32_t>(params.query_rows + row * params.query_pitch) + word_of(first / 2);
    UNROLL for (int pair = 0; pair < kShare / 2; pair += kAdjacentPairs<Keys>) {
      Words<kAdjacentPairs<Keys>> adjacent;
      UNROLL for (int i = 0; i < kAdjacentPairs<Keys>; ++i) {
        adjacent.of[i] = Keys::Product::pack(x[2 * (pair + i)], x[2 * (pair + i) + 1]);
      }
      *reinterpret_cast<decltype(adjacent)*>(words + word_of(pair)) = adjacent;
      if constexpr (kHasRemainders<Keys>) {
        words[8 * Keys::kSteps + word_of(pair)] = to_bfloat_pair(
            x[2 * pair] - from_bfloat(adjacent.of[0]), x[2 * pair + 1] - from_bfloat(adjacent.of[0] >> 16));
      }
    }
    if (first == 0) shared_at<float>(params.query_scales)[row] = scale * Keys::kUnit;
  }

  // The word of a staged row that holds a pair of values. A lane reads its next four pairs as one load.
  static DEVICE uint32_t word_of(uint32_t pair) {
    constexpr uint32_t kRunPairs = Keys::kKeyRun / 2;
    const uint32_t t = pair / kRunPairs % 4, turn = pair / (4 * kRunPairs) * kRunPairs + pair % kRunPairs;
    return turn / 4 * 16 + 4 * t + turn % 4;
  }
};

// One warp's queries as B fragments: a tile of 8 columns by each step of 16 values. Unless they are kHeld in
// registers, they are read again for every key tile.
template <int kKeyDim, int kTiles, bool kHeld>
struct QueryFragments {
  uint4 step_pairs[kTiles][kKeyDim / 32];
  // From a dot product to a score, for columns 2t and 2t + 1.
  float scales[kTiles][2];
  const uint4* rows[kTiles];

  DEVICE uint2 at(int tile, int step) const {
    const uint4 pair = kHeld ? step_pairs[tile][step / 2] : rows[tile][step / 2 * 4];
    return step % 2 ? uint2{pair.z, pair.w} : uint2{pair.x, pair.y};
  }

  DEVICE uint2 remainder(int tile, int step) const {
    return reinterpret_cast<const uint2*>(rows[tile] + kKeyDim / 8 + step / 2 * 4)[step % 2];
  }

  // Columns past the block's last repeat it.
  DEVICE QueryFragments(const NarrowParams& params, const BlockWork& work, const WarpRole& role) {
    const auto row_of = [&](int column) {
      return role.head * params.block_columns.value + min(role.first_column + column, work.columns - 1);
    };
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      rows[tile] = fragment_t() +
                   shared_at<uint4>(params.query_rows + row_of(8 * tile + fragment_g()) * params.query_pitch);
      UNROLL for (int pair = 0; kHeld && pair < kKeyDim / 32; ++pair) step_pairs[tile][pair] =
          rows[tile][4 * pair];
      UNROLL for (int i = 0; i < 2; ++i) {
        scales[tile][i] = shared_at<float>(params.query_scales)[row_of(8 * tile + 2 * fragment_t() + i)];
      }
    }
  }
};

}  // namespace turbo_fattn
