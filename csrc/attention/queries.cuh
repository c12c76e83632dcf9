// Loads query rows for the tensor cores: rotated, and scaled into f16's range.
#pragma once

#include "attention/softmax.cuh"
#include "attention/work.cuh"
#include "kv/rotation.cuh"

namespace turbo_fattn {

// A warp takes kWarpRows rows from `first_row` on, then moves on by `step` until `end_row`. `column_at` says
// which query a row is.
template <int kKeyDim, bool kMayRotate, class ColumnAt>
class QueryStager {
 public:
  static constexpr int kRowLanes = kKeyDim < 32 * kShare ? kKeyDim / kShare : 32, kWarpRows = 32 / kRowLanes;

  DEVICE QueryStager(const AttentionParams& params, ColumnAt column_at, int first_row, int end_row, int step)
      : params_(params), column_at_(column_at), end_row_(end_row), step_(step), first_row_(first_row) {
    locate();
    pin(address_);
  }

  // Starts the loads of the warp's next rows.
  DEVICE void load() {
    if (first_row_ >= end_row_) return;
    UNROLL for (int i = 0; i < kShares; ++i) {
      bits_[i].load(params_.q, address_ + (first(i) - first(0)) * value_bytes(params_.q.format), first(i));
    }
  }

  // Calls `store(row, first, values, scale)` for each share. `scale` is positive or zero, and turns the row's
  // dot products into scores.
  template <class Store>
  DEVICE void finish(Store store) {
#pragma unroll 1
    while (first_row_ < end_row_) {
      const int staged = row();
      Share x[kShares];
      UNROLL for (int i = 0; i < kShares; ++i) bits_[i].widen(x[i], params_.q.format);
      first_row_ += step_;
      if (first_row_ < end_row_) locate(), load();

      float largest = 0;
      UNROLL for (int i = 0; i < kShares; ++i) {
        if (kMayRotate && params_.rotate_query) rotate(x[i]);
        largest = fmaxf(largest, largest_magnitude(x[i]));
      }
      const HalfRange range(max_lanes<1, kRowLanes>(largest));
      const float gain = copysignf(range.gain, params_.scale),
                  scale = range.unit * fabsf(params_.scale) * kLog2E;
      UNROLL for (int i = 0; i < kShares; ++i) {
        UNROLL for (int j = 0; j < kShare; ++j) x[i][j] *= gain;
        if (staged < end_row_ && first(i) < kKeyDim) store(staged, first(i), x[i], scale);
      }
    }
  }

 private:
  static constexpr int kShares = (kKeyDim / kShare + 31) / 32;

  static DEVICE int first(int share) { return (share * kRowLanes + lane_index() % kRowLanes) * kShare; }
  DEVICE int row() const { return first_row_ + lane_index() / kRowLanes; }
  DEVICE void locate() { address_ = column_at_(row()).row(params_).in(params_.q, first(0)); }

  const AttentionParams& params_;
  const ColumnAt column_at_;
  const int end_row_, step_;
  int first_row_;
  const char* address_;
  PlainBits<kShare> bits_[kShares];
};

}  // namespace turbo_fattn
