// The ring of tiles in a Hopper block, and the warps that fill it.
//
// Tiles go round in the order that they are used: K0, K1, V0, K2, V1, ... Each warp of a filling warpgroup
// has a quarter of a tile's rows, and needs no other. With two such warpgroups, they take tiles in turn.
#pragma once

#include "attention/copies.cuh"
#include "attention/schedule.cuh"
#include "attention/wide/expand.cuh"

namespace turbo_fattn {

constexpr int kGroupWarps = 4;

// A place in the ring. A slot has one barrier for full and one for empty.
template <class Keys>
struct RingCursor {
  const WideParams& params;
  int slot = 0;
  uint32_t parity = 0;

  DEVICE int tile() const { return params.tiles + slot * Keys::kBytes; }
  DEVICE int full() const { return params.barriers + 16 * slot; }
  DEVICE int empty() const { return full() + 8; }
  DEVICE uint32_t* bad_rows() const { return shared_at<uint32_t>(params.bad_rows) + kGroupWarps * slot; }
  DEVICE void advance(int steps) {
    slot += steps;
    if (slot >= params.slots) slot -= params.slots, parity ^= 1;
  }
};

template <Format kKey, Format kValue, int kDim, int kKeys>
class TileFiller {
 public:
  using Keys = Tile<kKeys, kDim>;

  DEVICE TileFiller(const WideParams& params, const BlockWork& work, int filler)
      : params_(params), work_(work), filler_(filler) {}

  // For the whole block, which must then synchronise. It reads no input.
  DEVICE void prepare() const {
    if (filler_ == 0 && lane_index() < params_.slots) {
      const RingCursor<Keys> cursor{params_, lane_index()};
      init_barrier(cursor.full(), kGroupWarps);
      init_barrier(cursor.empty(), params_.row_warps);
    }
    if (filler_ >= 0 && lane_index() == 0) init_barrier(landed(), 1);
    if (filler_ >= 0) fence_before_async_access();
    if (!decodes()) return;
    if (filler_ == 0)
      patterns()[lane_index()] = source(lane_index() >= kTileKeys).pattern(lane_index() % kTileKeys);
#pragma unroll 1
    for (int values = 0; values < (tensor(0).format == tensor(1).format ? 1 : 2); ++values) {
      const int table = params_.sides[values].table;
      with_decoder(tensor(values).format, table, [&](auto decoder) { decoder.fill_table(table); });
    }
  }

  DEVICE void run(const TileSchedule<kKeys>& schedule, int tiles) {
    const int groups = (warp_count() - params_.row_warps) / kGroupWarps, items = 2 * tiles;
    const auto is_values = [&](int item) { return item == items - 1 || (item > 0 && item % 2 == 0); };
    const auto tile_of = [&](int item) {
      return schedule[is_values(item) ? (item - 1) / 2 : (item + 1) / 2];
    };
    RingCursor<Keys> cursor{params_, filler_ / kGroupWarps};
    // Packed rows are fetched some turns before they are decoded.
    const int lead = decodes() ? params_.packed_slots - 1 : 0;
    int packed_slot = 0;
    for (int item = cursor.slot - lead * groups; item < items; item += groups) {
      if (decodes()) {
        const int ahead = item + lead * groups;
        __syncwarp();
        if (ahead < items) stage(is_values(ahead), tile_of(ahead).first_key, packed_slot);
        commit_copies();
        if (++packed_slot == params_.packed_slots) packed_slot = 0;
        if (item < 0) continue;
        await_copies(lead);
        __syncwarp();
      }
      const bool values = is_values(item);
      const auto [first_key, masked] = tile_of(item);
      await_phase(cursor.empty(), cursor.parity ^ 1);
      fill(cursor, values, first_key, values && masked, packed_slot);
      cursor.advance(groups);
    }
  }

 private:
  static constexpr int kRows = kKeys / kGroupWarps, kPackedGroups = kRows / kTileKeys;
  static constexpr bool kMayDecode = kKey == kF16;

  DEVICE bool is_plain(bool values) const { return tensor(values).format == (values ? kValue : kKey); }

  DEVICE bool decodes() const { return kMayDecode && params_.packed_slots > 0; }
  DEVICE const RowTensor& tensor(bool values) const {
    return values ? params_.attention.v : params_.attention.k;
  }
  DEVICE TileSource source(bool values) const {
    return {tensor(values), params_.sides[values].packed, work_};
  }
  DEVICE CopyPattern* patterns() const { return shared_at<CopyPattern>(params_.copy_table); }
  DEVICE int first_row() const { return filler_ % kGroupWarps * kRows; }
  // This warp's own barrier, for rows that it must look at before it hands them on.
  DEVICE int landed() const { return params_.barriers + 16 * params_.slots + 8 * filler_; }
  DEVICE int packed_at(int slot, int group) const {
    return params_.packed +
           ((filler_ * params_.packed_slots + slot) * kPackedGroups + group) * params_.packed_bytes;
  }

  DEVICE void stage(bool values, int first_key, int slot) const {
    if (is_plain(values)) return;
    const int sharers = params_.sides[values].packed.copies == 1 ? 32 : 32 / kTileKeys;
    const CopyPattern pattern =
        patterns()[values * kTileKeys + (sharers == 32 ? 0 : lane_index() / (32 / kTileKeys))];
    UNROLL for (int group = 0; group < kPackedGroups; ++group) {
      const int key = first_key + first_row() + group * kTileKeys;
      pattern.segment(packed_at(slot, group), key, min(kTileKeys, params_.attention.keys - key))
          .copy_share(lane_index() & (sharers - 1), sharers);
    }
  }

  DEVICE void fill(const RingCursor<Keys>& cursor, bool values, int first_key, bool checks, int packed_slot) {
    const RowTensor& rows = tensor(values);
    if (kMayDecode && !is_plain(values)) {
      const TileRows packed = source(values).rows(0, false);
      with_decoder(rows.format, params_.sides[values].table, [&](auto decoder) {
        if constexpr (kDim >= decoder.kSpan) {
#pragma unroll 1
          for (int group = 0; group < kPackedGroups; ++group) {
            expand_rows<Keys>(decoder, packed.moved(packed_at(packed_slot, group)), rows.dim, cursor.tile(),
                              first_row() + group * kTileKeys);
          }
        }
      });
      __syncwarp();
    } else {
      const int barrier = checks ? landed() : cursor.full();
      if (lane_index() == 0) {
        arrive_expecting(barrier, Keys::kBytes / kGroupWarps);
        UNROLL for (int panel = 0; panel < Keys::kPanels; ++panel) {
          // An axis that is broadcast has one entry in the map.
          copy_box(cursor.tile() + Keys::offset(first_row(), panel * kPanelValues),
                   &params_.sides[values].map, panel * kPanelValues, first_key + first_row(),
                   rows.head_stride ? work_.first_head : 0, rows.batch_stride ? work_.batch : 0, barrier);
        }
      }
      __syncwarp();
      if (!checks) return;
      await_phase(barrier, landed_parity_);
      landed_parity_ ^= 1;
    }
    if (checks) {
      const uint32_t bits = Keys::template make_finite<kValue>(cursor.tile(), first_row(), kRows);
      if (lane_index() == 0) cursor.bad_rows()[filler_ % kGroupWarps] = bits;
    }
    fence_before_async_access();
    __syncwarp();
    if (lane_index() == 0) arrive(cursor.full());
  }

  const WideParams& params_;
  const BlockWork& work_;
  // Negative for the warps that hold query rows.
  const int filler_;
  uint32_t landed_parity_ = 0;
};

}  // namespace turbo_fattn
