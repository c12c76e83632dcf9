// Brings a block's query rows into shared memory: rotated, scaled into f16's range, and in the order of
// the key decoder's fragments.
#pragma once

#include "attention/mma/team.cuh"
#include "attention/softmax.cuh"
#include "kv/rotation.cuh"
#include "kv/turbo_fragments.cuh"

namespace turbo_fattn {

template <class Keys, int kKeyDim>
class QueryStager {
 public:
  DEVICE QueryStager(const MmaParams& params, const BlockWork& work, int warp)
      : params_(params),
        work_(work),
        rows_(work.heads * params.block_columns.value),
        first_row_(warp * kWarpRows) {
    locate();
    pin(address_);
  }

  // Starts the loads of the warp's next rows.
  DEVICE void load() {
    if (first_row_ >= rows_) return;
    const RowTensor& q = params_.attention.q;
    UNROLL for (int i = 0; i < kShares; ++i) {
      bits_[i].load(q, address_ + (first(i) - first(0)) * value_bytes(q.format), first(i));
    }
  }

  DEVICE void finish() {
#pragma unroll 1
    while (first_row_ < rows_) {
      Share x[kShares];
      float largest = 0;
      UNROLL for (int i = 0; i < kShares; ++i) {
        bits_[i].widen(x[i], params_.attention.q.format);
        if (Keys::kSpan == kRun && params_.attention.rotate_query) rotate(x[i]);
        largest = fmaxf(largest, largest_magnitude(x[i]));
      }
      const HalfRange range(max_lanes<1, kRowLanes>(largest));
      if (row() < rows_) store(x, range);
      first_row_ += warp_count() * kWarpRows;
      if (first_row_ >= rows_) return;
      locate();
      load();
    }
  }

 private:
  static constexpr int kRowLanes = kKeyDim < 32 * kShare ? kKeyDim / kShare : 32, kWarpRows = 32 / kRowLanes;
  static constexpr int kShares = (kKeyDim / kShare + 31) / 32;

  static DEVICE int first(int share) { return (share * kRowLanes + lane_index() % kRowLanes) * kShare; }
  DEVICE int row() const { return first_row_ + lane_index() / kRowLanes; }

  DEVICE void locate() {
    const Column column = BlockRow(params_, work_, 1, row()).column;
    address_ = column.row(params_.attention).in(params_.attention.q, first(0));
  }

  // The word of a staged row that holds a pair of values. A lane reads its next four pairs as one load.
  static DEVICE uint32_t word_of(uint32_t pair) {
    constexpr uint32_t kRunPairs = Keys::kKeyRun / 2;
    const uint32_t t = pair / kRunPairs % 4, turn = pair / (4 * kRunPairs) * kRunPairs + pair % kRunPairs;
    return turn / 4 * 16 + 4 * t + turn % 4;
  }

  DEVICE void store(const Share (&x)[kShares], const HalfRange& range) const {
    constexpr int kWidth = Keys::kKeyRun < 8 ? Keys::kKeyRun / 2 : 4;
    struct alignas(4 * kWidth) Words {
      uint32_t pairs[kWidth];
    };
    uint32_t* words = shared_at<uint32_t>(params_.query_rows + row() * params_.query_pitch);
    UNROLL for (int i = 0; i < kShares; ++i) {
      if (first(i) >= kKeyDim) continue;
      UNROLL for (int pair = 0; pair < kShare / 2; pair += kWidth) {
        Words adjacent;
        UNROLL for (int j = 0; j < kWidth; ++j) {
          adjacent.pairs[j] =
              Keys::Product::pack(x[i][2 * (pair + j)] * range.gain, x[i][2 * (pair + j) + 1] * range.gain);
        }
        *reinterpret_cast<Words*>(words + word_of(first(i) / 2) + word_of(pair)) = adjacent;
      }
    }
    if (first(0) == 0) {
      shared_at<float>(params_.query_scales)[row()] =
          range.unit * params_.attention.scale * (kLog2E * Keys::kUnit);
    }
  }

  const MmaParams& params_;
  const BlockWork& work_;
  const int rows_;
  int first_row_;
  const char* address_;
  PlainBits<kShare> bits_[kShares];
};

// One warp's queries as B fragments: a tile of 8 columns by each step of 16 values.
template <int kKeyDim, int kTiles>
struct QueryFragments {
  FragmentB steps[kTiles][kKeyDim / 16];
  // From a dot product to a score, for columns 2t and 2t + 1.
  float scales[kTiles][2];

  // Columns past the block's last repeat it.
  DEVICE QueryFragments(const MmaParams& params, const BlockWork& work, const WarpRole& role) {
    const auto row_of = [&](int column) {
      return role.head * params.block_columns.value + min(role.first_column + column, work.columns - 1);
    };
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      const uint4* row =
          shared_at<uint4>(params.query_rows + row_of(8 * tile + fragment_g()) * params.query_pitch);
      UNROLL for (int step = 0; step < kKeyDim / 16; step += 2) {
        const uint4 pairs = row[2 * step + fragment_t()];
        steps[tile][step][0] = pairs.x;
        steps[tile][step][1] = pairs.y;
        steps[tile][step + 1][0] = pairs.z;
        steps[tile][step + 1][1] = pairs.w;
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        scales[tile][i] = shared_at<float>(params.query_scales)[row_of(8 * tile + 2 * fragment_t() + i)];
      }
    }
  }
};

}  // namespace turbo_fattn
