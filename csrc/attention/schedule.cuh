// Which of a block's key tiles need reading, and which need masking.
#pragma once

#include "attention/faults.cuh"
#include "attention/mask.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

// Teams take the block's tiles in turn. Given a mask tensor, the block first reads its part of it and notes
// for each tile whether any key is visible and whether any entry is not zero. If some tiles are hidden, each
// team then packs the notes of its other tiles together.
//
// The order is `prepare`, `summarise`, `conclude`, with the block synchronised between the first two.
template <int kKeys>
class TileSchedule {
 public:
  DEVICE TileSchedule(const AttentionParams& attention, const TileLists& lists, const BlockWork& work,
                      int team)
      : attention_(attention), lists_(lists), work_(work), team_(team) {
    count_turns();
  }

  // Must be repeated if the block's keys change.
  DEVICE void count_turns() {
    const bool distance_bias = attention_.slope_step != 0 && !attention_.mask.data;
    unmasked_ = {work_.visible_keys(attention_, work_.last_query).start,
                 distance_bias ? 0 : work_.visible_keys(attention_, work_.first_query).end};
    turns_ = divide(work_.tiles - team_ + lists_.teams.value - 1, lists_.teams);
    listed_ = noted_turns_ = min(turns_, lists_.noted_turns);
  }

  // Also finds this thread's first piece of the mask, and has it brought near.
  DEVICE void prepare() {
    const int tiles = min(work_.tiles, lists_.noted_turns * int(lists_.teams.value));
#pragma unroll 1
    for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x) {
      shared_at<uint16_t>(lists_.notes)[tile] = tile << kFlagBits;
    }
    // Few pieces leave threads to spare, which then take other queries. The last warps have least else to do.
    pieces_ = tiles * kPieces;
    piece_bits_ = min(32 - __clz(max(pieces_, 1) - 1), 4 + __ffs(warp_count()));
    const int thread = blockDim.x - 1 - threadIdx.x;
    piece_ = thread & ((1 << piece_bits_) - 1);
    query_ = work_.first_query + (thread >> piece_bits_);
    if (query_ > work_.last_query) piece_ = pieces_;
    entries_ = row_at(attention_.mask, work_.batch, query_, work_.first_head * attention_.group.value);
    if (piece_ < pieces_ && first_key_of(piece_) < work_.keys)
      prefetch(entries_ + 2 * int64_t{first_key_of(piece_)});
    pin(piece_), pin(entries_);
  }

  // Returns whether this thread saw a tile that may be hidden.
  DEVICE bool summarise() const {
    const RowTensor& mask = attention_.mask;
    const int heads = mask.head_stride ? work_.heads * attention_.group.value : 1;
    const int query_step = blockDim.x >> piece_bits_;
    bool hidden = false;
#pragma unroll 1
    for (int piece = piece_; piece < pieces_; piece += 1 << piece_bits_) {
      const int key = first_key_of(piece), keys = min(kTileKeys, work_.keys - key), tile = piece / kPieces;
      if (kPieces > 1 && keys <= 0) continue;
      uint32_t summary = 0;
      const char* entries = entries_ + 2 * int64_t{key};
#pragma unroll 1
      for (int query = query_; query <= work_.last_query; query += kQueries * query_step) {
#pragma unroll 1
        for (int head = 0; head < heads; ++head) {
          const char* rows[kQueries];
          UNROLL for (int i = 0; i < kQueries; ++i) {
            const int later = i == 0 ? 0 : min(i * query_step, work_.last_query - query);
            rows[i] = entries + head * mask.head_stride + later * mask.token_stride;
          }
          summary |= summary_of(rows, keys);
        }
        entries += kQueries * query_step * mask.token_stride;
      }
      if (summary) atomicOr(shared_at<uint32_t>(lists_.notes) + tile / 2, summary << 16 * (tile % 2));
      hidden |= !(summary & kVisible);
    }
    return hidden;
  }

  // Synchronises the block, and returns what its sums of weights start from. One warp of each team `leads`.
  DEVICE float conclude(bool saw_hidden, const FaultCheck<kKeys>& faults, bool leads) {
    const bool saw_fault = faults.saw_fault();
    if (!uniform(__syncthreads_or(saw_hidden | saw_fault))) return 0;
    drop_hidden(leads);
    return faults.report(saw_fault);
  }

  // How many tiles the team reads.
  DEVICE int size() const { return listed_ + turns_ - noted_turns_; }

  struct Tile {
    int first_key;
    bool needs_mask;
  };

  DEVICE Tile operator[](int index) const {
    const int unlisted = team_ + (index - listed_ + noted_turns_) * lists_.teams.value;
    uint32_t entry = unlisted << kFlagBits | (lists_.noted_turns ? kNonZero : 0);
    if (index < listed_) entry = note(index);
    const int key = work_.first_key_of(entry >> kFlagBits);
    return {key, bool((key < unmasked_.start) | (key + kKeys > unmasked_.end) | (entry & kNonZero))};
  }

 private:
  static constexpr uint32_t kNonZero = 1, kVisible = 2, kFlagBits = 2;
  // A thread reads pieces of 16 entries, and in a wide block those of several queries at once.
  static constexpr int kPieces = kKeys / kTileKeys, kQueries = kPieces > 1 ? 4 : 1;

  DEVICE void drop_hidden(bool leads) {
    int* lengths = shared_at<int>(lists_.lengths);
    if (leads) {
      int listed = 0;
#pragma unroll 1
      for (int first = 0; first < noted_turns_; first += 32) {
        const int turn = first + lane_index();
        const uint32_t summary = turn < noted_turns_ ? note(turn) : 0;
        // The first tile is fetched before the mask is known, so it stays even if it is hidden.
        const bool wanted = turn == 0 || (summary & kVisible);
        const uint32_t lanes = __ballot_sync(kAllLanes, wanted);
        __syncwarp();
        if (wanted) note(listed + __popc(lanes & ((1u << lane_index()) - 1))) = summary;
        listed += __popc(lanes);
      }
      if (lane_index() == 0) lengths[team_] = listed;
    }
    __syncthreads();
    listed_ = lengths[team_];
  }

  DEVICE int first_key_of(uint32_t piece) const {
    return work_.first_key_of(piece / kPieces) + piece % kPieces * kTileKeys;
  }

  DEVICE uint16_t& note(int turn) const {
    return shared_at<uint16_t>(lists_.notes)[team_ + turn * int(lists_.teams.value)];
  }

  DEVICE uint32_t summary_of(const char* (&rows)[kQueries], int keys) const {
    constexpr uint32_t kHiddenPair = kHiddenEntry * 0x10001u, kMagnitudes = 0x7fff7fff;
    uint32_t visible = 0, bits = 0;
    const auto add = [&](uint32_t pair) { visible |= pair ^ kHiddenPair, bits |= pair; };
    if (keys == kTileKeys && is_aligned(rows[0], 16) &&
        (kQueries == 1 || attention_.mask.token_stride % 16 == 0)) {
      UNROLL for (int half = 0; half < 2 * kQueries; ++half) {
        const uint4 pairs = reinterpret_cast<const uint4*>(rows[half / 2])[half % 2];
        add(pairs.x), add(pairs.y), add(pairs.z), add(pairs.w);
      }
    } else {
#pragma unroll(kTileKeys / kQueries)
      for (int key = 0; key < kTileKeys; ++key) {
        UNROLL for (int i = 0; i < kQueries; ++i)
            add(load_halfword(rows[i] + 2 * min(key, keys - 1)) * 0x10001);
      }
    }
    return (visible ? kVisible : 0) | (bits & kMagnitudes ? kNonZero : 0);
  }

  const AttentionParams& attention_;
  const TileLists& lists_;
  const BlockWork& work_;
  const int team_;
  // The keys that every query of the block sees with no bias but the mask tensor's.
  KeyRange unmasked_;
  int turns_, noted_turns_, listed_;
  // This thread's share of the mask.
  int pieces_, piece_bits_, piece_, query_;
  const char* entries_;
};

}  // namespace turbo_fattn
