// Which of a block's key tiles need reading, and which need masking.
#pragma once

#include "attention/mask.cuh"
#include "attention/mma/team.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

// Teams take the block's tiles in turn. Given a mask tensor, the block first reads its part of it and notes
// for each tile whether any key is visible and whether any entry is not zero. If some tiles are hidden, each
// team then packs the notes of its other tiles together.
//
// The order is `prepare`, `summarise`, `drop_hidden`, with the block synchronised between each and the next.
class TileSchedule {
 public:
  DEVICE TileSchedule(const MmaParams& params, const BlockWork& work, const WarpRole& role)
      : params_(params), work_(work), role_(role) {
    const AttentionParams& attention = params.attention;
    const bool distance_bias = attention.slope_step != 0 && !attention.mask.data;
    unmasked_ = {visible_keys(attention, work.last_query).start,
                 distance_bias ? 0 : visible_keys(attention, work.first_query).end};
    turns_ = divide(work.tiles - role.team + params.teams.value - 1, params.teams);
    listed_ = summarised_turns_ = min(turns_, params.summarised_turns);
  }

  // Also finds this thread's first piece of the mask, and has it brought near.
  DEVICE void prepare() {
    tiles_ = min(work_.tiles, params_.summarised_turns * int(params_.teams.value));
#pragma unroll 1
    for (int tile = threadIdx.x; tile < tiles_; tile += blockDim.x) {
      shared_at<uint16_t>(params_.summaries)[tile] = tile << kFlagBits;
    }
    // Few tiles leave threads to spare, which then take other queries. The last warps have least else to do.
    tile_bits_ = min(32 - __clz(max(tiles_, 1) - 1), 4 + __ffs(warp_count()));
    const int thread = blockDim.x - 1 - threadIdx.x;
    tile_ = thread & ((1 << tile_bits_) - 1);
    query_ = work_.first_query + (thread >> tile_bits_);
    if (query_ > work_.last_query) tile_ = tiles_;
    entries_ =
        row_at(params_.attention.mask, work_.batch, query_, work_.first_head * params_.attention.group.value);
    if (tile_ < tiles_) prefetch(entries_ + 2 * int64_t{work_.first_key_of(tile_)});
    pin(tile_), pin(entries_);
  }

  // Returns whether this thread saw a tile that may be hidden.
  DEVICE bool summarise() const {
    bool hidden = false;
    const AttentionParams& attention = params_.attention;
    const int heads = attention.mask.head_stride ? work_.heads * attention.group.value : 1;
    const int query_step = blockDim.x >> tile_bits_;
#pragma unroll 1
    for (int tile = tile_; tile < tiles_; tile += 1 << tile_bits_) {
      const int key = work_.first_key_of(tile), keys = min(kTileKeys, attention.keys - key);
      const char* entries = entries_ + 2 * int64_t{key};
      uint32_t summary = 0;
#pragma unroll 1
      for (int query = query_; query <= work_.last_query; query += query_step) {
#pragma unroll 1
        for (int head = 0; head < heads; ++head)
          summary |= summary_of(entries + head * attention.mask.head_stride, keys);
        entries += query_step * attention.mask.token_stride;
      }
      if (summary) atomicOr(shared_at<uint32_t>(params_.summaries) + tile / 2, summary << 16 * (tile % 2));
      hidden |= !(summary & kVisible);
    }
    return hidden;
  }

  // Synchronises the block.
  DEVICE void drop_hidden() {
    int* lengths = shared_at<int>(params_.list_lengths);
    if (role_.member == 0) {
      int listed = 0;
#pragma unroll 1
      for (int first = 0; first < summarised_turns_; first += 32) {
        const int turn = first + lane_index();
        const uint32_t summary = turn < summarised_turns_ ? note(turn) : 0;
        // The first tile is fetched before the mask is known, so it stays even if it is hidden.
        const bool wanted = turn == 0 || (summary & kVisible);
        const uint32_t lanes = __ballot_sync(kAllLanes, wanted);
        __syncwarp();
        if (wanted) note(listed + __popc(lanes & ((1u << lane_index()) - 1))) = summary;
        listed += __popc(lanes);
      }
      if (lane_index() == 0) lengths[role_.team] = listed;
    }
    __syncthreads();
    listed_ = lengths[role_.team];
  }

  // How many tiles the team reads.
  DEVICE int size() const { return listed_ + turns_ - summarised_turns_; }

  struct Tile {
    int first_key;
    bool needs_mask;
  };

  DEVICE Tile operator[](int index) const {
    const int unlisted = role_.team + (index - listed_ + summarised_turns_) * params_.teams.value;
    uint32_t entry = unlisted << kFlagBits | (params_.summarised_turns ? kNonZero : 0);
    if (index < listed_) entry = note(index);
    const int key = work_.first_key_of(entry >> kFlagBits);
    return {key, bool((key < unmasked_.start) | (key + kTileKeys > unmasked_.end) | (entry & kNonZero))};
  }

 private:
  static constexpr uint32_t kNonZero = 1, kVisible = 2, kFlagBits = 2;

  DEVICE uint16_t& note(int turn) const {
    return shared_at<uint16_t>(params_.summaries)[role_.team + turn * int(params_.teams.value)];
  }

  static DEVICE uint32_t summary_of(const char* entries, int keys) {
    constexpr uint32_t kHiddenPair = kHiddenEntry * 0x10001u, kMagnitudes = 0x7fff7fff;
    uint32_t visible = 0, bits = 0;
    const auto add = [&](uint32_t pair) { visible |= pair ^ kHiddenPair, bits |= pair; };
    if (keys == kTileKeys && is_aligned(entries, 16)) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const uint4 pairs = reinterpret_cast<const uint4*>(entries)[half];
        add(pairs.x), add(pairs.y), add(pairs.z), add(pairs.w);
      }
    } else {
      UNROLL for (int key = 0; key < kTileKeys; ++key) {
        add(load_halfword(entries + 2 * min(key, keys - 1)) * 0x10001);
      }
    }
    return (visible ? kVisible : 0) | (bits & kMagnitudes ? kNonZero : 0);
  }

  const MmaParams& params_;
  const BlockWork& work_;
  const WarpRole& role_;
  // The keys that every query of the block sees with no bias but the mask tensor's.
  KeyRange unmasked_;
  int turns_, summarised_turns_, listed_;
  // This thread's share of the mask.
  int tiles_, tile_bits_, tile_, query_;
  const char* entries_;
};

}  // namespace turbo_fattn
