// Brings a block's query rows into shared memory: rotated, scaled into f16's range, and in the order of
// the key decoder's fragments.
#pragma once

#include "attention/mma/team.cuh"
#include "attention/softmax.cuh"
#include "kv/fragments.cuh"
#include "kv/rotation.cuh"

namespace turbo_fattn {

// The warps that have the same role in different teams take turns at its columns.
template <Format kKey, int kKeyDim>
class QueryStager {
 public:
  using Keys = FragmentDecoder<kKey>;

  DEVICE QueryStager(const MmaParams& params, const BlockWork& work, const WarpRole& role)
      : params_(params), work_(work), role_(role), column_(role.team), quad_(locate()) {
    pin(quad_);
  }

  // Starts the loads of the next row.
  DEVICE void load() {
    const RowTensor& q = params_.attention.q;
    UNROLL for (int run = 0; run < kRuns; ++run) {
      if (column_ >= role_.columns) continue;
      bits_[run] =
          load_plain_bits(q, quad_ + run * kRun * value_bytes(q.format), run * kRun + 4 * lane_index());
    }
  }

  DEVICE void finish() {
#pragma unroll 1
    while (column_ < role_.columns) {
      const int row = role_.member * params_.warp_columns + column_;
      column_ += params_.teams.value;
      if (column_ < role_.columns) quad_ = locate();
      Quad x[kRuns];
      UNROLL for (int run = 0; run < kRuns; ++run)
          widen_plain(x[run], params_.attention.q.format, bits_[run]);
      load();
      if (kIsTurbo<kKey> && params_.attention.rotate_query) {
        UNROLL for (int run = 0; run < kRuns; ++run) rotate(x[run]);
      }
      store(row, x);
    }
  }

 private:
  static constexpr int kRuns = kKeyDim / kRun;

  DEVICE const char* locate() const {
    return role_.column(work_, column_).row(params_.attention).in(params_.attention.q, 4 * lane_index());
  }

  // The word of a staged row that holds a pair of values. A lane reads its next four pairs as one load.
  static DEVICE int word_of(int pair) {
    constexpr int kRunPairs = Keys::kKeyRun / 2;
    const int t = pair / kRunPairs % 4, turn = pair / (4 * kRunPairs) * kRunPairs + pair % kRunPairs;
    return turn / 4 * 16 + 4 * t + turn % 4;
  }

  DEVICE void store(int row, const Quad (&x)[kRuns]) const {
    uint32_t largest = 0;
    UNROLL for (int run = 0; run < kRuns; ++run) largest = max(largest, largest_magnitude_bits(x[run]));
    const HalfRange range(max_lanes<1, 32>(largest));
    uint32_t* words = shared_at<uint32_t>(params_.query_rows + row * params_.query_pitch);
    UNROLL for (int run = 0; run < kRuns; ++run) {
      if (run > 0 && run * kRun >= params_.attention.k.dim) continue;
      UNROLL for (int pair = 0; pair < 2; ++pair) {
        words[run * kRun / 2 + word_of(2 * lane_index() + pair)] =
            Keys::Product::pack(x[run][2 * pair] * range.gain, x[run][2 * pair + 1] * range.gain);
      }
    }
    if (lane_index() == 0) {
      const float scale = params_.attention.scale * (kLog2E * Keys::kUnit);
      shared_at<float>(params_.query_scales)[row] = range.unit * scale;
    }
  }

  const MmaParams& params_;
  const BlockWork& work_;
  const WarpRole& role_;
  int column_;
  const char* quad_;
  uint4 bits_[kRuns];
};

// One warp's queries as B fragments: a tile of 8 columns by each step of 16 values.
template <int kKeyDim, int kTiles>
struct QueryFragments {
  FragmentB steps[kTiles][kKeyDim / 16];
  // From a dot product to a score, for columns 2t and 2t + 1.
  float scales[kTiles][2];

  // Columns past the warp's last repeat it, and a warp with none reads the block's first.
  DEVICE QueryFragments(const MmaParams& params, const WarpRole& role) {
    const auto row_of = [&](int column) {
      return role.columns ? role.member * params.warp_columns + min(column, role.columns - 1) : 0;
    };
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      const uint4* row =
          shared_at<uint4>(params.query_rows + row_of(8 * tile + fragment_g()) * params.query_pitch);
      UNROLL for (int step = 0; step < kKeyDim / 16; step += 2) {
        const int run_start = 16 * step / kRun * kRun;
        const bool staged = run_start == 0 || run_start < params.attention.k.dim;
        const uint4 pairs = staged ? row[2 * step + fragment_t()] : uint4{};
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
