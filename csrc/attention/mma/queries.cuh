// Brings a block's query rows into shared memory: rotated, scaled into f16's range, and in the order of
// the key decoder's fragments.
#pragma once

#include "attention/mma/team.cuh"
#include "attention/softmax.cuh"
#include "kv/fragments.cuh"
#include "kv/rotation.cuh"

namespace turbo_fattn {

// Each warp stages whole rows, kRows at a time so that their loads and shuffles overlap.
template <Format kKey, int kKeyDim, int kRows>
class QueryStager {
 public:
  using Keys = FragmentDecoder<kKey>;

  DEVICE QueryStager(const MmaParams& params, const BlockWork& work, int warp)
      : params_(params), work_(work), rows_(work.heads * work.columns), first_row_(warp * kRows) {
    locate();
  }

  // Starts the first loads.
  DEVICE void load() {
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int run = 0; run < kRuns; ++run) {
        if (first_row_ < rows_) bits_[i][run] = load_plain_bits(params_.attention.q, sources_[i], first(run));
      }
    }
  }

  DEVICE void finish() {
    while (first_row_ < rows_) {
      Quad x[kRows][kRuns];
      UNROLL for (int i = 0; i < kRows; ++i) {
        UNROLL for (int run = 0; run < kRuns; ++run) {
          widen_plain(x[i][run], params_.attention.q.format, bits_[i][run]);
        }
      }
      const int staged = first_row_;
      first_row_ += warp_count() * kRows;
      if (first_row_ < rows_) {
        locate();
        load();
      }
      if (kIsTurbo<kKey> && params_.attention.rotate_query) {
        UNROLL for (auto& row : x) { UNROLL for (Quad& run : row) rotate(run); }
      }
      UNROLL for (int i = 0; i < kRows; ++i) store(staged + i, x[i]);
    }
  }

 private:
  static constexpr int kRuns = kKeyDim / kRun;

  static DEVICE int first(int run) { return run * kRun + 4 * lane_index(); }

  // Staged rows count columns first, then KV heads.
  DEVICE void locate() {
    int head = first_row_ / work_.columns, column = first_row_ % work_.columns;
    UNROLL for (int i = 0; i < kRows; ++i) {
      const int kv_head = work_.first_head + min(head, work_.heads - 1);
      const QueryRow row = query_row(params_.attention, work_.batch, kv_head, work_.first_column + column);
      sources_[i] = row_at(params_.attention.q, row.batch, row.query, row.head);
      if (++column == work_.columns) column = 0, ++head;
    }
  }

  // The word of a staged row that holds a pair of values. A lane reads its next four pairs as one load.
  static DEVICE int word_of(int pair) {
    constexpr int kRunPairs = Keys::kKeyRun / 2;
    const int t = pair / kRunPairs % 4, turn = pair / (4 * kRunPairs) * kRunPairs + pair % kRunPairs;
    return turn / 4 * 16 + 4 * t + turn % 4;
  }

  // A power of two brings the row's largest value near 2^12. The score's scale undoes it.
  DEVICE void store(int row, const Quad (&x)[kRuns]) const {
    uint32_t largest = 0;
    UNROLL for (const Quad& run : x) {
      UNROLL for (const float value : run) largest = max(largest, magnitude_bits(value));
    }
    const uint32_t exponent = max(max_lanes<1, 32>(largest) >> 23, 40u) - 12;
    const float gain = __uint_as_float((254 - exponent) << 23);
    if (row >= rows_) return;
    uint32_t* words = shared_at<uint32_t>(params_.query_rows + row * params_.query_pitch);
    UNROLL for (int run = 0; run < kRuns; ++run) {
      if (run > 0 && run * kRun >= params_.attention.k.dim) continue;
      UNROLL for (int pair = 0; pair < 2; ++pair) {
        words[run * kRun / 2 + word_of(2 * lane_index() + pair)] =
            Keys::Product::pack(x[run][2 * pair] * gain, x[run][2 * pair + 1] * gain);
      }
    }
    if (lane_index() == 0) {
      const float scale = params_.attention.scale * (kLog2E * Keys::kUnit);
      shared_at<float>(params_.query_scales)[row] = __uint_as_float(exponent << 23) * scale;
    }
  }

  const MmaParams& params_;
  const BlockWork& work_;
  const int rows_;
  int first_row_;
  const char* sources_[kRows];
  uint4 bits_[kRows][kRuns];
};

// One warp's queries as B fragments: a tile of 8 columns by each step of 16 values.
template <int kKeyDim, int kTiles>
struct QueryFragments {
  FragmentB steps[kTiles][kKeyDim / 16];
  // From a dot product to a score, for columns 2t and 2t + 1.
  float scales[kTiles][2];

  // Columns past the warp's last repeat it, and are never written out.
  DEVICE QueryFragments(const MmaParams& params, const BlockWork& work, const WarpRole& role) {
    const auto row_of = [&](int column) {
      return role.columns > 0 ? role.head * work.columns + role.first_column + min(column, role.columns - 1)
                              : 0;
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
